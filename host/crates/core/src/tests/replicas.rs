use std::sync::Arc;

use serde_json::json;

use super::rig::{Rig, Script, route};
use crate::cluster::Replicas;
use crate::cluster::settings::Settings;
use crate::request::tenants::Tenant;
use crate::scheduler::Reservation;
use crate::types::{Clock, Millis};

const HEARTBEAT: Millis = Millis(1000.0);
/// Longer than a replica may be silent.
const LONG: Millis = Millis(60_000.0);

/// Each has the same three workers, in slots of its own.
fn replicas(clock: &Clock) -> [(Rig, Replicas); 3] {
    let policy = Script::new("in turn", |snapshot| route(snapshot.ticket as usize % 3));
    [0, 1, 2].map(|id| {
        let rig = Rig::with(Settings::default(), clock.clone(), (id..id + 3).map(|number| number % 3), &policy);
        let replicas = Replicas::new(rig.cluster.clone(), id + 1);
        (rig, replicas)
    })
}

fn place(rig: &Rig, text: &str, stream: bool) -> Reservation {
    rig.send_body(&json!({"model": "m", "prompt": text, "stream": stream, "session_id": "s", "tenant": "t"}))
        .sent()
        .unwrap()
}

fn of_tenant(rig: &Rig) -> usize {
    rig.cluster.tenants.of(&Tenant::new("t", 1.0, None)).in_flight as usize
}

fn loads(rig: &Rig) -> Vec<(Arc<str>, u32, u64, u64)> {
    let workers = rig.cluster.report().workers.into_iter();
    let mut loads: Vec<_> = workers
        .map(|report| {
            (
                report.worker.name.clone(),
                report.load.in_flight,
                report.load.prefill_tokens.0,
                report.load.active_tokens.0,
            )
        })
        .collect();
    loads.sort();
    loads
}

#[test]
fn whatever_is_lost_one_heartbeat_makes_the_loads_agree_and_silence_leaves_none() {
    let (clock, mut rng) = (Clock::stopped(), fastrand::Rng::with_seed(8));
    let all = replicas(&clock);
    let speak = |(_, replicas): &(Rig, Replicas), heard: &mut dyn FnMut() -> bool| {
        let Some(message) = replicas.compose().0 else { return };
        all.iter().filter(|_| heard()).for_each(|(_, other)| other.receive(&message, Millis::ZERO).unwrap());
    };
    let mut running = Vec::new();
    for _ in 0..40 {
        for _ in 0..30 {
            clock.advance_by(Millis(rng.f64() * 50.0));
            let (replica, at) = (&all[rng.usize(..3)], rng.usize(..running.len().max(1)));
            match rng.u8(..4) {
                0 if !running.is_empty() => {
                    Reservation::finish(running.swap_remove(at), crate::policy::End::Completed, Default::default());
                }
                1 if !running.is_empty() => running[at].first_token(),
                _ => running.push(place(
                    &replica.0,
                    &rng.alphabetic().to_string().repeat(rng.usize(1..9000)),
                    rng.bool(),
                )),
            }
            speak(replica, &mut || rng.bool());
        }
        clock.advance_by(HEARTBEAT);
        all.iter().for_each(|replica| speak(replica, &mut || true));
        let seen = loads(&all[0].0);
        assert_eq!(seen.iter().map(|load| load.1 as usize).sum::<usize>(), running.len());
        assert!(all.iter().all(|(rig, _)| loads(rig) == seen && of_tenant(rig) == running.len()));
    }
    drop(running);
    clock.advance_by(LONG);
    for (rig, replicas) in &all {
        assert_eq!((replicas.expire(), of_tenant(rig)), (0, 0));
        assert!(loads(rig).iter().all(|load| (load.1, load.2, load.3) == (0, 0, 0)));
    }
}

#[test]
fn an_old_message_brings_no_load_and_revives_no_session_that_has_expired() {
    let [(rig, replicas), (late, listener), (later, last)] = replicas(&Clock::stopped());
    let _running = place(&rig, &"a".repeat(4000), true);
    let message = replicas.compose().0.unwrap();
    listener.receive(&message, LONG).unwrap();
    last.receive(&message, Settings::default().session_idle + LONG).unwrap();
    assert!(late.cluster.report().index_bytes > 0 && loads(&late).iter().all(|load| load.1 == 0));
    assert_eq!([late.cluster.report().sessions, later.cluster.report().sessions], [1, 0]);
}

#[test]
fn replicas_whose_placements_cross_each_prefer_a_worker_of_their_own() {
    let clock = Clock::stopped();
    let all = replicas(&clock);
    let round = |gap_ms: f64| {
        clock.advance_by(HEARTBEAT);
        for (rig, replicas) in &all {
            clock.advance_by(Millis(gap_ms));
            drop(place(rig, &format!("{} ", clock.now().as_ms()).repeat(1000), true));
            let message = replicas.compose().0.unwrap();
            all.iter().for_each(|(_, other)| other.receive(&message, Millis(2.0)).unwrap());
        }
    };
    let unhindered = |rig: &Rig| -> Vec<_> {
        rig.cluster
            .report()
            .workers
            .into_iter()
            .filter(|report| report.load.unheard_tokens == 0)
            .map(|report| report.worker.id)
            .collect()
    };
    (0..10).for_each(|_| round(50.0));
    assert!(all.iter().all(|(rig, _)| unhindered(rig).len() == 3));
    (0..10).for_each(|_| round(0.5));
    // The last to place has never heard of a placement that crossed its own.
    let [first, second] = [0, 1].map(|at| unhindered(&all[at].0));
    assert!(first.len() == 1 && second.len() == 1 && first != second, "{first:?} {second:?}");
}
