//! Agents that would evict each other, beside prompts that stand alone. What does session admission do for each?

use std::collections::HashSet;

use pointsman_core::policy::Kind;
use pointsman_core::routing::Admission;
use pointsman_sim::run::run;
use pointsman_sim::trace::Row;
use pointsman_sim::{EngineModel, Routing, Setup, Workload};
use pointsman_wasm::{Limits, Runtime, builtins};

use super::{quantile, table};
use crate::config::source::PolicySource;
use crate::control::open;

const SEEDS: u64 = 5;
const ONE_OFFS_PER_SESSION: usize = 3;
/// Admission lets a shorter prompt pass anyway.
const LEAST_ONE_OFF_TOKENS: u32 = 10_000;

struct Mix {
    setup: Setup,
    workload: Workload,
    turns: usize,
}

#[derive(Debug)]
struct Figures {
    turns_per_minute: f64,
    one_off_median_ms: f64,
}

pub fn print() -> anyhow::Result<()> {
    let runtime = Runtime::new(Limits::default(), None)?;
    let engine = EngineModel { cache_tokens: 512_000, ..EngineModel::default() };
    let mix =
        Mix { setup: Setup { agents: Some(32), ..Setup::alike(2, engine) }, workload: Workload::Coding, turns: 2000 };
    let columns =
        ["Traffic", "Agents' turns a minute, without", "With", "One-offs' median first token, without", "With"];
    table("Session admission for agents and one-off prompts, in simulation; times are in seconds", &columns);
    for (name, one_offs) in [("Agents", 0), ("Agents and one-offs", ONE_OFFS_PER_SESSION)] {
        let runs = (1..=SEEDS).map(|seed| mix.compare(&runtime, one_offs, seed)).collect::<anyhow::Result<Vec<_>>>()?;
        let means = |figure: fn(&Figures) -> f64| {
            let mean = |at: usize| runs.iter().map(|run| figure(&run[at])).sum::<f64>() / SEEDS as f64;
            [0, 1].map(mean).map(|mean| if mean.is_nan() { String::new() } else { format!("{mean:.1}") }).join(" | ")
        };
        println!("| {name} | {} | {} |", means(|run| run.turns_per_minute), means(|run| run.one_off_median_ms / 1e3));
    }
    Ok(())
}

impl Mix {
    /// Nothing but its prompt tells a one-off from an agent's first turn.
    fn rows(&self, one_offs: usize, seed: u64) -> Vec<Row> {
        let lone = Workload::NoSharing.rows(self.turns, 1, 1.0, seed).into_iter();
        let mut lone = lone.filter(|row| row.input_tokens >= LEAST_ONE_OFF_TOKENS);
        let mut rows = Vec::new();
        let mut sessions = HashSet::new();
        for row in self.workload.rows(self.turns, self.setup.workers, 1.0, seed) {
            if sessions.insert(row.session) {
                rows.extend(lone.by_ref().take(one_offs).map(|lone| Row { at_ms: row.at_ms, ..lone }));
            }
            rows.push(row);
        }
        rows
    }

    /// Without admission and with it.
    fn compare(&self, runtime: &Runtime, one_offs: usize, seed: u64) -> anyhow::Result<[Figures; 2]> {
        let builtin = |name| open(runtime, Kind::Policy, &PolicySource::Builtin(name), Default::default());
        let policy = builtin(builtins::DEFAULT_POLICY)?;
        let filter = builtin(builtins::ADMISSION)?;
        let rows = self.rows(one_offs, seed);
        let measure = |admission| {
            let played = run(&self.setup, &rows, &Routing { admission, ..Routing::of(policy.clone()) }, 0, &|| {})?;
            anyhow::ensure!(played.last_refusal.is_none(), "a request was refused");
            let lone = rows.iter().zip(&played.outcomes).filter(|(row, _)| row.session.is_none());
            let mut waits: Vec<_> = lone.filter_map(|(_, outcome)| outcome.served?.ttft_ms).collect();
            let turns_per_minute = self.turns as f64 * 60_000.0 / played.duration_ms;
            Ok(Figures { turns_per_minute, one_off_median_ms: quantile(&mut waits, 0.5) })
        };
        Ok([measure(None)?, measure(Some(Admission::new(&filter, false)))?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_offs_are_not_much_slower_with_admission_and_agents_keep_most_of_their_gain() {
        let runtime = Runtime::new(Limits::default(), None).unwrap();
        // The benchmark's prompts would take minutes without optimization.
        let engine = EngineModel { cache_tokens: 100_000, prefill_rate: 1000.0, ..EngineModel::default() };
        let mix =
            Mix { setup: Setup { agents: Some(20), ..Setup::alike(1, engine) }, workload: Workload::Agent, turns: 600 };
        let [alone, mixed] = [0, 1].map(|one_offs| mix.compare(&runtime, one_offs, 1).unwrap());
        let gain = |[without, with]: &[Figures; 2]| with.turns_per_minute / without.turns_per_minute - 1.0;
        assert!(gain(&alone) > 0.25 && gain(&mixed) > 0.5 * gain(&alone), "{alone:?} {mixed:?}");
        assert!(mixed[1].one_off_median_ms < 2.0 * mixed[0].one_off_median_ms, "{mixed:?}");
    }
}
