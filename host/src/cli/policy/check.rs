//! `pointsman policy check`: runs a policy in the gateway's sandbox, on made-up traffic in virtual time.
//!
//! A tour of fleets, with every kind of request, looks for faults. Then a long run on one fleet looks
//! for leaks. Chance is seeded, so a fault comes back on the next run.

mod fleets;
mod report;
mod requests;
mod trial;

use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::Settings;
use super::output::Page;
use crate::cli::logging::{LogLevel, LogOptions};
use crate::cli::options::SandboxOptions;
use crate::cli::values::{pair, seconds};
use crate::fleet::Pool;
use crate::policy::Source;
use crate::routing::Deployment;
use fleets::Shape;
use report::{Memory, Report, Row};
use requests::Requests;
use trial::Trial;

const REQUESTS_PER_FLEET: usize = 400;
/// The long run ends once memory has stood still for its latter half, within these bounds.
const SOAK_REQUESTS: std::ops::Range<usize> = 20_000..200_000;
const SOAK_FLEET: Shape = Shape { workers: 8, pool: Pool::Regular, uneven: false };

#[derive(Args)]
pub struct CheckArgs {
    /// A .wasm file or a built-in
    #[arg(value_name = "FILE|NAME")]
    policy: Source,
    #[command(flatten)]
    settings: Settings,
    /// A header to send with every request; repeatable
    #[arg(long, value_parser = header, value_name = "NAME=VALUE")]
    header: Vec<(HeaderName, HeaderValue)>,
    /// The longest that the check runs, once the policy is compiled
    #[arg(long, value_parser = seconds, default_value = "30", value_name = "SECS")]
    max_secs: Duration,
    /// Show what the policy prints and logs
    #[arg(long)]
    verbose: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), String> {
    let (name, value) = pair(text)?;
    name.parse().ok().zip(value.parse().ok()).ok_or_else(|| "expected a header, such as x-tenant-id=blue".to_owned())
}

pub fn run(args: &CheckArgs) -> anyhow::Result<()> {
    if args.verbose {
        LogOptions { log_level: LogLevel::Debug, log_json: false }.init();
    }
    let runtime = args.sandbox.runtime()?;
    let policy = Deployment::open(&runtime, &args.policy, args.settings.object())?;
    let requests = Requests::new(args.header.iter().cloned().collect::<HeaderMap>())?;
    let mut trial = Trial::start(&policy, requests)?;

    let started = Instant::now();
    let mut fleets = tour(&mut trial, started, args.max_secs / 3)?;
    let (long_run, memory) = soak(&mut trial, started + args.max_secs, runtime.limits().memory_bytes)?;
    fleets.push(long_run);

    let report = Report { policy: policy.name.clone(), fleets, memory, findings: trial.findings };
    if args.json { Page::json(&serde_json::to_value(&report)?) } else { report.page() }.print()?;
    let faults: usize = report.fleets.iter().map(|fleet| fleet.counts.faults).sum();
    ensure!(faults == 0, "the policy faulted in {faults} of its calls");
    Ok(())
}

fn tour(trial: &mut Trial, started: Instant, time: Duration) -> anyhow::Result<Vec<Row>> {
    let visit = |(turn, shape): (u32, &Shape)| {
        let deadline = started + time * turn / fleets::TOUR.len() as u32;
        trial.run(*shape, requests::KINDS, deadline, |sent, _| sent < REQUESTS_PER_FLEET)
    };
    (1..).zip(fleets::TOUR).map(visit).collect()
}

fn soak(trial: &mut Trial, deadline: Instant, limit_bytes: usize) -> anyhow::Result<(Row, Memory)> {
    // Memory never shrinks, so a leak could hide in the room that the tour's huge prompts left.
    trial.restart()?;
    let mut sizes = Vec::new();
    let row = trial.run(SOAK_FLEET, requests::EVERYDAY_KINDS, deadline, |sent, bytes| {
        sizes.push(bytes);
        sent < SOAK_REQUESTS.start || (sent < SOAK_REQUESTS.end && bytes > sizes[sent / 2])
    })?;
    Ok((row, Memory::of(&sizes, trial.peak_bytes, limit_bytes)))
}
