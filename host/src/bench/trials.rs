//! How often a trial's verdict is right, in simulation.

use pointsman_core::policy::Kind;
use pointsman_core::routing::trial::{Measure, Plan, TrialVerdict};
use pointsman_wasm::{Limits, Runtime, builtins};
use rayon::prelude::*;

use super::{switchback, table};
use crate::config::source::PolicySource;
use crate::control::open;

const WORKERS: usize = 4;
const VERDICTS: [TrialVerdict; 4] =
    [TrialVerdict::Better, TrialVerdict::Inconclusive, TrialVerdict::Worse, TrialVerdict::Aborted];

pub fn run(seeds: u64) -> anyhow::Result<()> {
    let runtime = Runtime::new(Limits::default(), None)?;
    let builtin = |name| open(&runtime, Kind::Policy, &PolicySource::Builtin(name), Default::default());
    let live = builtin(builtins::DEFAULT_POLICY)?;
    let columns = ["Candidate", "Blocks", "Better", "Inconclusive", "Worse", "Aborted"];
    table(&format!("Verdicts of {seeds} trials against `least_wait`, in simulation"), &columns);
    for (name, blocks, block_secs) in [
        (builtins::DEFAULT_POLICY, Plan::DEFAULT_BLOCKS, Plan::DEFAULT_BLOCK_SECS),
        ("round_robin", Plan::DEFAULT_BLOCKS, Plan::DEFAULT_BLOCK_SECS),
        ("round_robin", 10, Plan::DEFAULT_BLOCK_SECS),
        ("round_robin", Plan::DEFAULT_BLOCKS, 15.0),
    ] {
        let candidate = builtin(name)?;
        let verdict = |seed| {
            let plan = Plan::new(block_secs, blocks, Measure::Total, seed).map_err(anyhow::Error::msg)?;
            Ok(switchback::trial(WORKERS, [&live, &candidate], plan)?.verdict)
        };
        let found: Vec<_> = (0..seeds).into_par_iter().map(verdict).collect::<anyhow::Result<_>>()?;
        let counts = VERDICTS.map(|verdict| found.iter().filter(|found| **found == verdict).count().to_string());
        println!("| `{name}` | {blocks} × {block_secs} s | {} |", counts.join(" | "));
    }
    Ok(())
}
