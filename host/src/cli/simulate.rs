//! `pointsman simulate`: compares policies on a trace or a workload.

mod lineup;

use std::io::{ErrorKind, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use rayon::prelude::*;

use crate::app::logging;
use crate::config::options::{LogOptions, SandboxOptions};
use crate::control::open;
use lineup::Lineup;
use pointsman_core::fleet::MAX_WORKERS;
use pointsman_core::types::Clock;
use pointsman_sim::trace::{self, MAX_REQUESTS, Row};
use pointsman_sim::{self as sim, EngineModel, Report, Setup, Traffic, Workload};

const REQUESTS_PER_WORKER: usize = 500;

#[derive(Args)]
#[command(mut_arg("log_level", |level| level.default_value("error")))]
pub struct SimulateArgs {
    #[command(flatten)]
    lineup: Lineup,
    /// A trace in Mooncake's JSONL format, such as --record-trace writes
    #[arg(long, value_name = "FILE", conflicts_with = "workload")]
    trace: Option<PathBuf>,
    /// Made-up traffic, for when there is no trace
    #[arg(long, value_enum, ignore_case = true, default_value = "chat", value_name = "NAME")]
    workload: Workload,
    /// Stop after this many requests [default: all of a trace; of a workload, 500 for each worker]
    #[arg(long, value_parser = value_parser!(u32).range(1..=i64::from(MAX_REQUESTS)), value_name = "N")]
    requests: Option<u32>,
    /// Multiplies the rate of arrivals. For the workloads, 0.5 is light and 1.5 is heavy
    #[arg(long, default_value_t = 1.0, value_parser = within(0.01..=1e4), value_name = "X")]
    load: f64,
    /// Ask for whole replies, so that the gateway sees no first token
    #[arg(long)]
    no_stream: bool,
    /// For the workload and the policies' random numbers
    #[arg(long, default_value_t = 1, value_name = "N")]
    seed: u64,
    /// Write the results as JSON; with -, in place of the table
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a self-contained page with plots; with -, in place of the table
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    fleet: FleetOptions,
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Modelled engines")]
struct FleetOptions {
    /// How many there are
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(1..=MAX_WORKERS as i64), value_name = "N")]
    workers: u32,
    /// The prefix cache of each
    #[arg(long, default_value_t = 1_024_000, value_name = "N")]
    cache_tokens: u64,
    /// Prompt tokens that each computes in a second
    #[arg(long, default_value_t = 8_000.0, value_parser = within(1.0..=1e9), value_name = "N")]
    prefill_rate: f64,
    /// The time of a step with an empty batch, and so the least time per output token
    #[arg(long, default_value_t = 15.0, value_parser = within(0.01..=1e4), value_name = "MS")]
    step_ms: f64,
    /// Prompt tokens in one step
    #[arg(long, default_value_t = 2_048, value_parser = value_parser!(u32).range(16..), value_name = "N")]
    chunk_tokens: u32,
    /// Requests that each runs at once
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    max_batch: u32,
}

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

pub fn run(args: SimulateArgs) -> Result<()> {
    let _log = logging::start_lossless(&args.log);
    args.check_outputs()?;
    let (rows, traffic) = args.traffic()?;
    let runtime = args.sandbox.runtime()?;
    let mut policies = Vec::new();
    for entry in args.lineup.entries() {
        let label = entry.label();
        // Started once here, so that a bad setting is refused before any policy has run.
        let policy = open(&runtime, &entry.source, entry.settings).and_then(|policy| {
            policy.start(&Clock::stopped(), args.seed).map(|_| policy).map_err(anyhow::Error::from_boxed)
        });
        policies.push((policy.with_context(|| format!("the policy {label}"))?, label));
    }

    let setup = args.setup();
    let style = ProgressStyle::with_template("simulating {wide_bar} {percent}%, {eta} left")?;
    let progress = ProgressBar::new((rows.len() * policies.len()) as u64).with_style(style);
    let results =
        policies.into_par_iter().map(|(policy, label)| sim::run(setup, &rows, &label, policy, || progress.inc(1)));
    let results: Result<_> = results.collect();
    progress.finish_and_clear();
    args.publish(&Report { traffic, setup, limit: sim::limit(setup.engine, &rows), policies: results? })
}

impl SimulateArgs {
    fn setup(&self) -> Setup {
        let FleetOptions { workers, cache_tokens, prefill_rate, step_ms, chunk_tokens, max_batch } = self.fleet;
        let engine = EngineModel { cache_tokens, prefill_rate, step_ms, chunk_tokens, max_batch };
        Setup { workers: workers as usize, streamed: !self.no_stream, seed: self.seed, engine }
    }

    fn traffic(&self) -> Result<(Vec<Row>, Traffic)> {
        let (requests, workers) = (self.requests.map(|count| count as usize), self.fleet.workers as usize);
        let (rows, source, caveats) = if let Some(path) = &self.trace {
            let mut trace = trace::read(path)?;
            trace.rows.truncate(requests.unwrap_or(usize::MAX));
            trace.rows.iter_mut().for_each(|row| row.at_ms /= self.load);
            (trace.rows, format!("trace {}", path.display()), trace.caveats)
        } else {
            let rows =
                self.workload.rows(requests.unwrap_or(REQUESTS_PER_WORKER * workers), workers, self.load, self.seed);
            let name = self.workload.to_possible_value().unwrap_or_default();
            (rows, format!("workload {}", name.get_name()), Vec::new())
        };
        let duration_ms = rows.last().map_or(0.0, |row| row.at_ms);
        let traffic = Traffic { source, load: self.load, requests: rows.len(), duration_ms, caveats };
        Ok((rows, traffic))
    }

    /// Refuses now what would fail after the run, or would destroy one of its inputs.
    fn check_outputs(&self) -> Result<()> {
        ensure!(self.json.is_none() || self.json != self.html, "--json and --html name the same file");
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let inputs: Vec<_> = self.trace.iter().chain(self.lineup.files()).filter_map(|path| identity(path)).collect();
        for path in self.json.iter().chain(&self.html) {
            let (shown, folder) = (path.display(), path.parent().filter(|folder| !folder.as_os_str().is_empty()));
            ensure!(folder.is_none_or(Path::is_dir), "cannot write {shown}: its folder does not exist");
            ensure!(identity(path).is_none_or(|file| !inputs.contains(&file)), "cannot write {shown}: it is an input");
        }
        Ok(())
    }

    fn publish(&self, report: &Report) -> Result<()> {
        let json = serde_json::to_string_pretty(report)? + "\n";
        let outputs = [(&self.json, json), (&self.html, sim::html(report))];
        let wanted = outputs.into_iter().filter_map(|(path, text)| Some((path.as_ref()?, text)));
        let (mut printed, files): (Vec<_>, Vec<_>) = wanted.partition(|(path, _)| path.as_os_str() == "-");
        let printed = printed.pop().map_or_else(|| report.to_string(), |(_, text)| text);
        match std::io::stdout().write_all(printed.as_bytes()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
            _ => {}
        }
        files.into_iter().try_for_each(|(path, text)| {
            std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
        })
    }
}
