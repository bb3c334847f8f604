use std::sync::Arc;

use pointsman_protocol::reply::Usage;
use serde_json::json;

use super::rig::{Rig, Script, route};
use crate::fleet::{Gauge, Reading};
use crate::policy::End;
use crate::types::Time;

fn first_of(workers: u64) -> Rig {
    Rig::new(workers, &Script::new("first", |_| route(0)))
}

fn external(rig: &Rig) -> f64 {
    rig.cluster.gauges().column(Gauge::named("external").unwrap(), &[rig.workers[0].slot()], -1.0, rig.cluster.now())[0]
}

fn report(rig: &Rig, running: usize) -> f64 {
    let reading = Reading { running: Some(running as f64), expires: Time::from_ms(1.0), ..Reading::default() };
    rig.cluster.worker_reported(&rig.workers[0], reading, false);
    external(rig)
}

#[test]
fn our_own_requests_are_never_external_whenever_the_engine_counted_them() {
    let (rig, mut rng, mut running) = (first_of(1), fastrand::Rng::with_seed(1), Vec::new());
    for others in [0, 7] {
        let mut last = 0.0;
        for _ in 0..100 {
            let mut counts = vec![running.len()];
            for _ in 0..rng.usize(..12) {
                if rng.bool() {
                    running.push(rig.send("m").sent())
                } else {
                    drop(running.pop())
                }
                counts.push(running.len());
            }
            last = report(&rig, counts[rng.usize(..counts.len())] + others);
            assert!(last <= others as f64);
        }
        assert_eq!(last > 0.0, others > 0);
    }
}

#[test]
fn external_load_outlasts_a_burst_of_ours_and_goes_with_the_next_report_or_with_time() {
    let rig = first_of(1);
    assert_eq!(report(&rig, 5), 5.0);
    let burst: Vec<_> = (0..20).map(|_| rig.send("m").sent()).collect();
    assert_eq!(report(&rig, 25), 5.0);
    drop(burst);
    assert_eq!([report(&rig, 5), report(&rig, 2)], [5.0, 2.0]);
    rig.pass(1.0);
    assert_eq!(external(&rig), -1.0);
}

#[test]
fn a_worker_that_makes_no_token_loses_its_traffic_only_if_another_serves_in_time() {
    for others_serve in [true, false] {
        let rig = first_of(2);
        let mut gave_up_on = Vec::new();
        for _ in 0..12 {
            let mut reservation = rig.send("m").sent().unwrap();
            if others_serve && Arc::ptr_eq(&reservation.worker, &rig.workers[1]) {
                rig.pass(50.0);
                reservation.first_token();
            } else {
                rig.pass(1000.0);
                gave_up_on.push(reservation.worker.id);
            }
        }
        assert_eq!([rig.workers[0].is_healthy(), rig.workers[1].is_healthy()], [!others_serve, true]);
        assert_eq!(gave_up_on.len(), if others_serve { 3 } else { 12 });
    }
}

#[test]
fn a_try_that_fails_leaves_no_belief_in_a_cache_or_a_session() {
    let body = json!({"model": "m", "prompt": "word ".repeat(2000), "session_id": "s"});
    for (status, end, is_remembered) in
        [(200, End::Completed, true), (429, End::Completed, false), (200, End::Failed, false)]
    {
        let rig = first_of(1);
        let mut reservation = rig.send_body(&body).sent().unwrap();
        reservation.answered(status);
        reservation.finish(end, Usage::default());
        assert_eq!(rig.cluster.report().workers[0].load.sessions, u32::from(is_remembered));
        let _again = rig.send_body(&body).sent();
        assert_eq!(rig.router.decisions().newest(1)[0].summary().cached_tokens.unwrap() > 0, is_remembered);
    }
}

#[test]
fn the_prefill_rate_is_learned_from_short_requests_and_not_from_a_wait_before_sending() {
    let rig = first_of(1);
    assert!(rig.cluster.report().workers[0].prefill_rate.is_default);
    for number in 0..34 {
        let client = rig.send_body(&json!({"model": "m", "prompt": vec![number; 44], "stream": true}));
        let mut reservation = client.answer().unwrap().unwrap().reservation.unwrap();
        reservation.suspend();
        assert_eq!(rig.cluster.report().workers[0].load.in_flight, 0);
        rig.pass(30_000.0);
        reservation.sending();
        rig.pass(2000.0);
        reservation.answered(200);
        reservation.first_token();
        reservation.finish(End::Completed, Usage::default());
    }
    let rate = rig.cluster.report().workers[0].prefill_rate;
    assert!(!rate.is_default && (20.0..45.0).contains(&rate.value), "{}", rate.value);
}
