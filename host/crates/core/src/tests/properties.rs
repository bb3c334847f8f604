use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_protocol::reply::Usage;
use serde_json::json;

use super::rig::{Client, Rig, Script, one_at_a_time, trap};
use crate::cluster::settings::{OnFault, Settings};
use crate::fleet::Pool;
use crate::policy::{End, Fault, FaultKind, Line, Rejection, Scope, Verdict};
use crate::request::tenants::Tenant;
use crate::routing::trial::{Measure, Plan, Trial};
use crate::scheduler::Reservation;
use crate::types::{Clock, Millis, Tokens};

/// Does everything that a policy can, at random.
fn erratic(rng: &mut fastrand::Rng) -> Arc<Script> {
    let (name, faults) =
        (format!("{}-{}", rng.choice(["slow", "quick"]).unwrap(), rng.u32(..)), rng.choice([0, 1, 12]).unwrap());
    let rng = Mutex::new(rng.fork());
    Script::new(&name, move |snapshot| {
        let rng = &mut *rng.lock();
        let line = rng.bool().then(|| Line { id: rng.u64(..3), at_most: Millis(rng.f64() * 3000.0) });
        match rng.u8(..20) {
            roll if roll < faults => trap(),
            15 => Err(Fault::new(FaultKind::Error, "on purpose")),
            16 => Ok(Verdict::Reject(Rejection::new(429, String::new(), None))),
            17 | 18 => Ok(Verdict::Hold { priority: rng.i8(-2..3).into(), line }),
            _ => one_at_a_time(snapshot, line),
        }
    })
}

fn erratic_filter(rng: &mut fastrand::Rng) -> Arc<Script> {
    let (name, rng) =
        (rng.choice(["slow filter", "quick filter", "room filter", "cache filter"]).unwrap(), Mutex::new(rng.fork()));
    Script::new(name, move |snapshot| {
        let rng = &mut *rng.lock();
        match rng.u8(..20) {
            0 => trap(),
            1 | 2 => Ok(Verdict::Hold { priority: rng.f64(), line: None }),
            _ => Ok(Verdict::Keep(Some(snapshot.candidates.ids.iter().map(|_| rng.u8(..4) > 0).collect()))),
        }
    })
}

/// Those that have their answer are kept, so that a second one would show.
fn collect(waiting: &mut Vec<Client>, answered: &mut Vec<Client>, running: &mut Vec<Reservation>) {
    for client in std::mem::take(waiting) {
        match client.answer() {
            Some(placement) => {
                running.extend(placement.ok().and_then(|placed| placed.reservation));
                answered.push(client);
            }
            None => waiting.push(client),
        }
    }
}

#[test]
fn under_any_order_of_events_each_request_is_answered_once_and_all_loads_return_to_zero() {
    let scopes = [Scope::Default, Scope::Pool(Pool::Regular), Scope::Model("m".into())];
    let mut ever_held = 0;
    for seed in 0..150 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let on_fault = rng.choice([OnFault::Fallback, OnFault::Reject]).unwrap();
        let settings = Settings { on_fault, max_held_requests: 12, max_hold: Millis(2000.0), ..Settings::default() };
        let rig = Rig::with(settings, Clock::stopped(), 0..3, &erratic(rng));
        let (mut waiting, mut answered, mut running) = (Vec::new(), Vec::new(), Vec::<Reservation>::new());
        for _ in 0..200 {
            let scope = rng.choice(&scopes).unwrap();
            match rng.u8(..20) {
                0 => rig.add(scope.clone(), &erratic(rng)),
                1 if rng.bool() => rig.add(scope.clone(), &erratic_filter(rng)),
                1 if rng.bool() => rig.router.change_rules(|rules| rules.filters.clear()).unwrap(),
                1 if rng.bool() => rig.router.change_rules(|rules| _ = rules.policies.remove(scope)).unwrap(),
                1 => {
                    let plan = Plan::new(0.1, 8, Measure::Total, rng.u64(..)).unwrap();
                    let candidate = if rng.bool() { erratic(rng) } else { erratic_filter(rng) }.deployment();
                    let trial = Trial::new(scope.clone(), candidate, plan, rig.cluster.now());
                    rig.router.change_rules(|rules| rules.trial = Some(trial)).unwrap();
                }
                2 if !waiting.is_empty() => drop(waiting.swap_remove(rng.usize(..waiting.len()))),
                3..=5 => {
                    rig.router.advance_trial();
                    rig.pass(rng.f64() * 200.0);
                }
                6..=10 if !running.is_empty() => {
                    let mut reservation = running.swap_remove(rng.usize(..running.len()));
                    let steps = [Reservation::suspend, Reservation::sending, Reservation::first_token];
                    steps[rng.usize(..2)..].iter().take(rng.usize(..4)).for_each(|step| step(&mut reservation));
                    reservation
                        .finish(rng.choice([End::Completed, End::Failed, End::Cancelled]).unwrap(), Usage::default());
                }
                _ => {
                    let prompt = rng.alphabetic().to_string().repeat(rng.usize(1..3000));
                    let request = rig.request(&json!({
                        "model": rng.choice(["m", "n"]), "prompt": prompt, "stream": rng.bool(),
                        "tenant": "t", "cap": rng.choice([2, 4]), "priority": rng.i8(-1..2),
                    }));
                    waiting.push(Rig::submit(&rig.router, rig.router.route_request(request, Pool::Regular)));
                }
            }
            collect(&mut waiting, &mut answered, &mut running);
            let report = rig.cluster.report();
            assert_eq!(
                report.workers.iter().map(|worker| worker.load.in_flight as usize).sum::<usize>(),
                running.len(),
                "seed {seed}"
            );
            assert_eq!(
                rig.cluster.tenants.of(&Tenant::new("t", 1.0, None)).in_flight as usize,
                running.len(),
                "seed {seed}"
            );
            assert!(running.len() <= 4, "seed {seed}");
            ever_held += report.held_requests;
        }
        rig.pass(4500.0);
        collect(&mut waiting, &mut answered, &mut running);
        assert!(waiting.is_empty() && answered.iter().all(|client| client.answer().is_none()), "seed {seed}");
        drop(running);
        let report = rig.cluster.report();
        assert_eq!((report.held_requests, report.held_bytes), (0, 0), "seed {seed}");
        for load in report.workers.iter().map(|worker| worker.load) {
            assert_eq!(
                (load.in_flight, load.prefill_tokens, load.active_tokens),
                (0, Tokens::ZERO, Tokens::ZERO),
                "seed {seed}"
            );
        }
    }
    assert!(ever_held > 10_000);
}
