//! Runs the gateway's own trial on chat traffic whose load drifts, to show how often its verdict is right.

use std::f64::consts::TAU;
use std::sync::Arc;

use pointsman_core::policy::{Deployment, Scope};
use pointsman_core::routing::trial::{Plan, Trial, TrialReport, analyse};
use pointsman_core::types::Time;

use pointsman_sim::Workload;
use pointsman_sim::engine::EngineModel;
use pointsman_sim::run::play;
use pointsman_sim::trace::Row;
use pointsman_sim::{Routing, Setup};

/// Until conversations end as fast as they begin.
const WARM_UP_MS: f64 = 120_000.0;
const LOAD: f64 = 0.8;
/// The load swings by this share either way, and over the whole run also rises or falls by up to as much.
const DRIFT: f64 = 0.25;
const PERIOD_MS: std::ops::Range<f64> = 240_000.0..2_400_000.0;
/// More than a worker is sent in a second.
const MOST_REQUESTS_PER_SECOND: f64 = 3.0;

/// The plan's seed also gives the traffic and its drift.
pub fn trial(workers: usize, [live, candidate]: [&Arc<Deployment>; 2], plan: Plan) -> anyhow::Result<TrialReport> {
    let routing = Routing::of(live.clone());
    let candidate = candidate.fresh();
    let mut driver = routing.start(plan.seed)?;
    let trial = Trial::new(Scope::Default, candidate, plan, Time::from_ms(WARM_UP_MS));
    driver.router.change_rules(|rules| rules.trial = Some(trial.clone()))?;
    let rows = drifting(workers, WARM_UP_MS + (plan.duration() + plan.block()).0, plan.seed);
    play(&mut driver, &Setup::alike(workers, EngineModel::default()), &rows, &routing, 0, &|| {})?;
    driver.router.advance_trial();
    Ok(analyse(&plan, &trial.figures(), plan.blocks))
}

fn drifting(workers: usize, duration_ms: f64, seed: u64) -> Vec<Row> {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let period_ms = PERIOD_MS.start * (PERIOD_MS.end / PERIOD_MS.start).powf(rng.f64());
    let phase = rng.f64() * TAU;
    let slope = rng.f64() * 2.0 - 1.0;
    let pace =
        |at_ms: f64| 1.0 + DRIFT * ((at_ms / period_ms * TAU + phase).sin() + slope * (at_ms / duration_ms - 0.5));
    let requests = (duration_ms / 1e3 * MOST_REQUESTS_PER_SECOND) as usize * workers;
    let mut steady_ms = 0.0;
    let mut at_ms = 0.0;
    let paced = Workload::Chat.rows(requests, workers, LOAD, seed).into_iter().map(|row| {
        at_ms += (row.at_ms - std::mem::replace(&mut steady_ms, row.at_ms)) / pace(at_ms);
        Row { at_ms, ..row }
    });
    paced.take_while(|row| row.at_ms < duration_ms).collect()
}

#[cfg(test)]
mod tests {
    use pointsman_core::policy::{Kind, Origin};
    use pointsman_core::routing::trial::{Measure, TrialVerdict};
    use pointsman_wasm::{Limits, Runtime};

    use super::*;

    /// `pointsman bench trials` runs hundreds of seeds.
    #[test]
    fn under_a_drifting_load_a_trial_finds_round_robin_worse_and_a_policy_no_different_from_itself() {
        let runtime = Runtime::new(Limits::default(), None).unwrap();
        let [least_wait, round_robin] = ["least_wait", "round_robin"].map(|name| {
            Deployment::new(name, Origin::Builtin, runtime.builtin(Kind::Policy, name).unwrap(), Default::default())
        });
        let plan = Plan::new(Plan::DEFAULT_BLOCK_SECS, Plan::DEFAULT_BLOCKS, Measure::Total, 1).unwrap();
        let verdict = |candidate| trial(2, [&least_wait, candidate], plan).unwrap().verdict;
        assert_eq!([verdict(&round_robin), verdict(&least_wait)], [TrialVerdict::Worse, TrialVerdict::Inconclusive]);
    }
}
