use pointsman_protocol::reply::Usage;

use super::*;
use crate::tests::rig::{Script, route};
use crate::types::{Clock, Millis, Time};

/// 20 requests a block, under a load that triples. `fate` is given the arm, and the time that the request would take.
fn run(seed: u64, fate: impl Fn(bool, f64) -> (Fate, f64)) -> TrialReport {
    let (plan, clock) = (Plan::new(100.0, 20, Measure::Total, seed).unwrap(), Clock::stopped());
    let trial =
        Trial::new(crate::policy::Scope::Default, Script::new("a", |_| route(0)).deployment(), plan, Time::START);
    let mut rng = fastrand::Rng::with_seed(seed);
    for number in 0..400 {
        clock.advance_to(Time::from_ms(f64::from(number) * 5000.0));
        trial.advance(clock.now());
        let Some(observation) = trial.observe(&clock) else { break };
        let is_on = trial.is_on();
        if is_on {
            trial.count_candidate_decision();
        }
        let (fate, ms) = fate(is_on, (1.0 + f64::from(number) / 200.0) * (20.0 + 80.0 * rng.f64()));
        clock.advance_by(Millis(ms));
        observation.finish(fate, Usage::default());
    }
    trial.advance(Time::START + plan.duration());
    analyse(&plan, &trial.figures(), plan.blocks)
}

fn count(verdict: TrialVerdict, fate: impl Fn(bool, f64) -> (Fate, f64)) -> usize {
    (0..200).filter(|seed| run(*seed, &fate).verdict == verdict).count()
}

#[test]
fn a_drift_is_no_difference_and_a_real_one_is_found() {
    // At the stated 99%, 2,000 trials find 20 differences that are not there, give or take 4.5.
    let findings =
        (0..2000).filter(|seed| run(*seed, |_, ms| (Fate::Served, ms)).verdict != TrialVerdict::Inconclusive);
    assert!(findings.count() <= 32);
    assert!(count(TrialVerdict::Worse, |is_on, ms| (Fate::Served, if is_on { ms * 1.4 } else { ms })) >= 180);
    assert!(count(TrialVerdict::Better, |is_on, ms| (Fate::Served, if is_on { ms / 1.4 } else { ms })) >= 180);
}

#[test]
fn there_is_no_verdict_on_a_candidate_that_has_decided_nothing() {
    let plan = Plan::new(100.0, 20, Measure::Total, 1).unwrap();
    let mut figures = Figures { blocks: vec![Block::default(); 20], is_complete: true, ..Figures::default() };
    for (at, block) in figures.blocks.iter_mut().enumerate() {
        let ms = if plan.is_candidate_block(at) { 50.0 } else { 100.0 } + at as f64;
        block.add(Fate::Served, None, Millis(ms), Usage::default());
    }
    assert_eq!(analyse(&plan, &figures, 20).verdict, TrialVerdict::Inconclusive);
    figures.candidate_decisions = 10.0;
    assert_eq!(analyse(&plan, &figures, 20).verdict, TrialVerdict::Better);
}

#[test]
fn refusing_or_starving_the_slow_requests_never_wins() {
    for (lost, above) in [(Fate::Refused, 120.0), (Fate::Refused, 230.0), (Fate::Unanswered, 200.0)] {
        let fate = |is_on, ms| if is_on && ms > above { (lost, 0.0) } else { (Fate::Served, ms) };
        assert!(count(TrialVerdict::Better, fate) <= 2);
    }
}

#[test]
fn errors_or_a_gross_slowdown_stop_it_early_but_not_errors_that_both_arms_have() {
    for harmful in [(Fate::Refused, 1.0), (Fate::Failed, 1.0), (Fate::Served, 4000.0)] {
        let report = run(1, |is_on, ms| if is_on { harmful } else { (Fate::Served, ms) });
        assert!(report.verdict == TrialVerdict::Aborted && report.requests.candidate < Some(40.0), "{report:?}");
    }
    let shared = |_, ms: f64| (if (ms as u32).is_multiple_of(3) { Fate::Failed } else { Fate::Served }, ms);
    assert!(count(TrialVerdict::Aborted, shared) <= 2);
}
