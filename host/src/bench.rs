//! `pointsman bench`: measures this binary, beside any other router that is installed. Needs Linux and two cores.
//!
//! The router under test has one core. The load and the stub workers, both in this process, have another.

mod bare_proxy;
mod cel;
mod cost;
mod decisions;
mod engines;
mod flood;
mod holding;
mod kv_events;
mod latency;
mod load;
mod membership;
mod mixed;
mod process;
mod replay;
mod replicas;
mod rig;
mod slow_policy;
mod streams;
mod subject;
mod switchback;
mod tokenize;
mod trials;
mod workers;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, ValueEnum};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use subject::Subject;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    Decisions,
    Tokenize,
    KvEvents,
    Holding,
    Admission,
    Picker,
    Membership,
    Cost,
    Lock,
    Cel,
    Latency,
    Streams,
    SlowPolicy,
    Trials,
    Replay,
    Replicas,
    Agents,
}

#[derive(Parser)]
#[command(name = "pointsman bench")]
struct Args {
    /// The sections to run [default: all]
    sections: Vec<Section>,
    /// Another pointsman executable, to measure beside this one
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// The component that the slow-policy section runs
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guests/scripted.wasm"))]
    slow_policy: PathBuf,
    /// The tokenizer that the tokenize section runs: a folder or a Hugging Face id
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    tokenizer: String,
    /// How many trials the trials section runs of each kind
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    #[command(flatten)]
    replay: replay::ReplayArgs,
}

pub fn main() -> ExitCode {
    let result = match std::env::args().nth(2).as_deref() {
        Some(bare_proxy::COMMAND) => bare_proxy::run(),
        Some(process::COMMAND) => process::exec_tied(),
        _ => run(&Args::parse_from(std::env::args().skip(1))),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(args: &Args) -> anyhow::Result<()> {
    let wanted = |section| args.sections.is_empty() || args.sections.contains(&section);
    // These measure no time, so they may use every core.
    if wanted(Section::Trials) {
        trials::run(args.seeds)?;
    }
    if wanted(Section::Admission) {
        mixed::print()?;
    }

    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let (router_core, load_core) = cores.next().zip(cores.next()).context("the benchmarks need two cores")?;
    let mut ours = CpuSet::new();
    ours.set(load_core);
    sched_setaffinity(None, &ours)?;
    crate::net::raise_open_file_limit();

    let subjects = Subject::installed(router_core, load_core, args.baseline.as_deref())?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        if wanted(Section::Decisions) {
            decisions::run()?;
        }
        if wanted(Section::Tokenize) {
            tokenize::run(&args.tokenizer).await?;
        }
        if wanted(Section::KvEvents) {
            kv_events::run()?;
        }
        if wanted(Section::Holding) {
            holding::run()?;
        }
        let workers = workers::Workers::start(8).await?;
        if wanted(Section::Cost) {
            cost::run(&subjects, &workers).await?;
        }
        if wanted(Section::Lock) {
            cost::lock(&subjects[0], &workers).await?;
        }
        if wanted(Section::Cel) {
            cel::run(&subjects[0], &workers).await?;
        }
        let with_envoy = subjects[0].with_envoy();
        if wanted(Section::Picker)
            && let Some(both) = &with_envoy
        {
            cost::behind_envoy(both, &workers).await?;
        }
        if wanted(Section::Membership) {
            membership::run(&subjects[0], &workers).await?;
        }
        if wanted(Section::Latency) {
            latency::run(&subjects, &workers).await?;
        }
        if wanted(Section::Streams) {
            streams::run(&subjects[0], &workers).await?;
        }
        if wanted(Section::SlowPolicy) {
            slow_policy::run(&subjects[0], &workers, &args.slow_policy).await?;
        }
        if wanted(Section::Replicas) {
            replicas::run(&subjects[0], &args.replay).await?;
        }
        for section in [Section::Replay, Section::Agents].into_iter().filter(|section| wanted(*section)) {
            let all: Vec<_> = subjects.iter().chain(with_envoy.iter().map(|both| &both[0])).cloned().collect();
            replay::run(&all, &args.replay, section == Section::Agents).await?;
        }
        Ok(())
    })
}

/// Starts a Markdown table.
fn table(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len() - 1));
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(((values.len() as f64 - 1.0) * share).round() as usize).copied().unwrap_or(f64::NAN)
}
