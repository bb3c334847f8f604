//! `pointsman simulate`: compares policies on a trace or a workload, or finds how many workers they need.

mod fleet;
mod lineup;
pub mod outputs;
pub mod scenario;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use pointsman_core::fleet::MAX_WORKERS;
use pointsman_sim::Setup;
use pointsman_sim::compare::{GroupBy, Questions, compare};
use pointsman_sim::figures::{self, Figures};
use pointsman_sim::report::{self, Report};
use pointsman_sim::sizing::find_workers;
use rayon::prelude::*;

use crate::app::logging;
use scenario::{Scenario, ScenarioArgs};

/// When up to `FEW_POLICIES` are compared, each is run `RUNS` times by default.
const FEW_POLICIES: usize = 4;
pub const RUNS: u64 = 3;

#[derive(Args)]
pub struct SimulateArgs {
    /// Also give the figures of each tenant, model or priority
    #[arg(long, value_enum, ignore_case = true, value_name = "WHAT")]
    group_by: Option<GroupBy>,
    /// Runs of each policy, with jittered arrivals, for the intervals [default: 3 for two to four policies, or else 1]
    #[arg(long, value_parser = value_parser!(u64).range(1..=100), value_name = "N")]
    runs: Option<u64>,
    /// Find the fewest workers that meet --slo
    #[arg(long, requires = "slo")]
    find_workers: bool,
    /// The most workers that --find-workers tries
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(1..=MAX_WORKERS as i64), value_name = "N")]
    max_workers: u32,
    /// Write the results as JSON, with branch counts and requests by worker; with -, in place of the table
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a self-contained page with plots; with -, in place of the table
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a row for each request under each policy; with -, in place of the table
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    scenario: ScenarioArgs,
}

pub fn run(args: SimulateArgs) -> Result<()> {
    let _log = logging::start_lossless(&args.scenario.log);
    let wanted: Vec<_> = [&args.json, &args.html, &args.csv].into_iter().flatten().collect();
    outputs::check(&wanted, &args.scenario)?;
    let Scenario { rows, traffic, mut setup, fit, mut measured, contenders, questions } =
        args.scenario.load(!args.find_workers)?;

    let progress =
        ProgressBar::new(0).with_style(ProgressStyle::with_template("{spinner} sizing, {human_pos} requests so far")?);
    let size = |contender| {
        find_workers(&setup, &rows, contender, &questions.slo, args.max_workers as usize, &|| progress.inc(1))
    };
    let sizing: Vec<_> =
        if args.find_workers { contenders.par_iter().map(size).collect::<Result<_>>()? } else { Vec::new() };
    if let Some(best) = sizing.iter().min_by_key(|sizing| (sizing.workers.is_none(), sizing.nearest)) {
        setup = Setup { workers: best.nearest, ..setup.steady() };
        measured = None;
    }

    let runs = args.runs.unwrap_or(if (2..=FEW_POLICIES).contains(&contenders.len()) { RUNS } else { 1 });
    progress.reset();
    progress.set_style(ProgressStyle::with_template("simulating {wide_bar} {percent}%, {eta} left")?);
    progress.set_length((rows.len() * contenders.len()) as u64 * runs);
    let questions = Questions { group_by: args.group_by, runs, ..questions };
    let comparison = compare(&setup, &rows, &contenders, &questions, &|| progress.inc(1));
    progress.finish_and_clear();
    let comparison = comparison?;

    let played: Vec<_> = comparison.policies.iter().map(|result| &*result.outcomes).collect();
    let mut limit = Figures::of(rows.iter().zip(&figures::limit(setup.ideal_engine(), &rows, &played)));
    // A measured rate is over the replies that report cached tokens, which need not be all of them.
    if let Some(limit) = &mut limit
        && let Some(measured) = measured.as_ref().or(fit.as_ref().map(|fit| &fit.measured))
    {
        limit.hit_rate = limit.hit_rate.max(measured.hit_rate);
    }
    let report = Report { traffic, setup, limit, measured, comparison, fit, sizing };

    if !wanted.iter().any(|path| outputs::is_stdout(path)) {
        outputs::write(Path::new("-"), |out| write!(out, "{report}"))?;
    }
    if let Some(path) = &args.json {
        outputs::write(path, |out| writeln!(out, "{}", serde_json::to_string_pretty(&report)?))?;
    }
    if let Some(path) = &args.html {
        outputs::write(path, |out| out.write_all(report::html(&report).as_bytes()))?;
    }
    if let Some(path) = &args.csv {
        outputs::write(path, |out| report::write_requests(&report, &rows, out))?;
    }
    Ok(())
}
