use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, OnceLock};

use parking_lot::Mutex;
use serde_json::json;

use super::rig::{Rig, Script, one_at_a_time, route};
use crate::cluster::settings::Settings;
use crate::fleet::Pool;
use crate::policy::{End, Line, Scope, Snapshot, Verdict};
use crate::request::Request;
use crate::router::Router;
use crate::router::attempts::{AttemptFailure, Attempts, Delivery};
use crate::routing::Rules;
use crate::scheduler::Refusal;
use crate::types::{Clock, Millis};

const LINE: Option<Line> = Some(Line { id: 1, at_most: Millis(1e9) });

#[test]
fn held_requests_go_in_their_order_and_before_a_new_one() {
    for (name, line) in [("quick", None), ("slow", None), ("quick", LINE), ("slow", LINE)] {
        let rig = Rig::new(1, &Script::new(name, move |snapshot| one_at_a_time(snapshot, line)));
        let mut running = rig.send("m").sent();
        let mut waiting = vec![rig.send("m"), rig.send("m")];
        for _ in 0..4 {
            drop(running);
            waiting.push(rig.send("m"));
            running = waiting.remove(0).sent();
            assert!(running.is_some() && waiting.iter().all(|client| client.answer().is_none()), "{name} {line:?}");
        }
    }
}

#[test]
fn a_polled_request_is_offered_every_100_ms_and_a_long_line_costs_a_few_decisions_for_each_event() {
    let polling = Script::new("slow", |snapshot| one_at_a_time(snapshot, None));
    let rig = Rig::new(1, &polling);
    let _clients = (rig.send("m").sent(), rig.send("m"));
    polling.take_calls();
    rig.pass(1000.0);
    assert!((10..15).contains(&polling.take_calls()));

    let lining =
        Script::new(
            "slow",
            |snapshot| if &*snapshot.request.model.id == "n" { route(1) } else { one_at_a_time(snapshot, LINE) },
        );
    let rig = Rig::new(2, &lining);
    let _busy = [rig.send("m").sent(), rig.send("m").sent()];
    let _held: Vec<_> = (0..4000).map(|_| rig.send("m")).collect();
    lining.take_calls();
    rig.pass(1000.0);
    assert_eq!(lining.take_calls(), 0);
    assert!(rig.send("n").sent().is_some());
    rig.pass(1.0);
    assert!(lining.take_calls() <= 3);
}

#[test]
fn a_policy_that_goes_live_during_a_round_is_offered_the_oldest_first() {
    let rig = Rig::new(1, &Script::new("default", |_| route(0)));
    let (router, swap) = (Arc::downgrade(&rig.router), Arc::new(Once::new()));
    let swaps = swap.clone();
    let newest_first = Script::new("slow", move |snapshot| {
        if snapshot.held > Millis::ZERO {
            let next = Script::new("slow next", |snapshot| one_at_a_time(snapshot, None)).deployment();
            let add = |rules: &mut Rules| rules.add(Scope::Default, next);
            swaps.call_once(|| router.upgrade().unwrap().change_rules(add).unwrap());
        }
        Ok(Verdict::Hold { priority: -(snapshot.ticket as f64), line: None })
    });
    rig.install(Scope::Default, &newest_first);
    let held = [(); 3].map(|()| rig.send("m"));
    rig.pass(100.0);
    assert!(swap.is_completed());
    for client in &held {
        rig.pass(0.0);
        assert!(client.sent().is_some());
    }
}

#[test]
fn a_request_that_arrives_with_a_swap_goes_behind_those_that_are_held() {
    let rig = Rig::new(1, &Script::new("quick", |_| Ok(Verdict::Hold { priority: 0.0, line: LINE })));
    let held = rig.send("m");
    let next = Script::new("next", |snapshot| one_at_a_time(snapshot, LINE));
    rig.add(Scope::Default, &next);
    let arrival = rig.send("m");
    assert!(arrival.answer().is_none() && held.sent().is_some());
    rig.pass(0.0);
    assert!(arrival.sent().is_some());
}

#[test]
fn two_scopes_cannot_both_take_the_last_room() {
    let rig = Rig::new(1, &Script::new("default", |snapshot| one_at_a_time(snapshot, None)));
    let (router, rival) = (Arc::new(OnceLock::<Arc<Router>>::new()), Arc::new(Mutex::new(None)));
    let (request, interferes, slot) =
        (rig.request(&json!({"model": "n", "prompt": "a"})), router.clone(), rival.clone());
    // The other scope reserves the worker between this one's snapshot and its commit.
    let policy = Script::new("overtaken", move |snapshot| {
        let router = interferes.get().unwrap();
        slot.lock().get_or_insert_with(|| Rig::submit(router, router.route_request(request.clone(), Pool::Regular)));
        one_at_a_time(snapshot, None)
    });
    router.get_or_init(|| rig.router.clone());
    rig.install(Scope::Model("m".into()), &policy);
    let ours = rig.send("m");
    let theirs = rival.lock().as_ref().unwrap().sent();
    assert!(theirs.is_some() && ours.answer().is_none());
    assert_eq!(rig.cluster.report().workers[0].load.in_flight, 1);
    drop(theirs);
    rig.pass(0.0);
    assert!(ours.sent().is_some());
}

#[test]
fn the_limits_on_holding_refuse_and_a_client_that_leaves_frees_its_room_at_once() {
    let policy = Script::new("slow", |_| Ok(Verdict::Hold { priority: 0.0, line: None }));
    let settings = Settings { max_held_requests: 2, max_hold: Millis(1000.0), ..Settings::default() };
    let rig = Rig::with(settings, Clock::stopped(), 0..1, &policy);
    let [first, second, third] = [(); 3].map(|()| rig.send("m"));
    assert!(matches!(third.answer(), Some(Err(Refusal::HeldTooMany))));
    drop(second);
    assert_eq!((rig.cluster.report().held_requests, rig.cluster.report().held_bytes), (1, 100));
    rig.pass(1100.0);
    assert!(matches!(first.answer(), Some(Err(Refusal::HeldTooLong))));
    let ends: Vec<_> = policy.outcomes.lock().iter().map(|outcome| outcome.end).collect();
    assert_eq!(ends, [End::Failed, End::Cancelled, End::Failed]);
}

#[test]
fn a_retry_keeps_its_place_in_the_queue_and_the_time_that_it_has_been_held() {
    let longest = Arc::new(Mutex::new(Millis::ZERO));
    let noted = longest.clone();
    let rig = Rig::new(
        2,
        &Script::new("slow", move |snapshot| {
            *noted.lock() = snapshot.held;
            one_at_a_time(snapshot, None)
        }),
    );
    let [first, second] = [(); 2].map(|()| rig.send("m").sent());
    let request = rig.request(&json!({"model": "m", "prompt": "a"}));
    let mut attempts = Attempts::new(&rig.router, &request, Delivery::Routed);
    let retried = Rig::submit(&rig.router, attempts.route_request(Pool::Regular));
    let later = [rig.send("m"), rig.send("m")];
    rig.pass(500.0);
    drop(first);
    rig.pass(0.0);
    let reservation = attempts.placed(retried.answer().unwrap().unwrap()).unwrap();
    attempts.failed(&reservation.worker, AttemptFailure::of_status(503).unwrap(), &"busy");
    let retried = Rig::submit(&rig.router, attempts.route_request(Pool::Regular));
    rig.pass(500.0);
    drop((second, later[0].answer()));
    rig.pass(0.0);
    assert!(retried.answer().is_some_and(|placed| placed.unwrap().waited.held == Millis(1000.0)));
    assert!(later.iter().all(|client| client.answer().is_none()) && *longest.lock() == Millis(1000.0));
}

#[test]
fn a_stateless_policy_decides_two_requests_at_once_and_they_do_not_share_the_last_room() {
    let (router, rival) = (Arc::new(OnceLock::<(Arc<Router>, Arc<Request>)>::new()), Arc::new(OnceLock::new()));
    let (interferes, slot, is_first) = (router.clone(), rival.clone(), AtomicBool::new(true));
    let policy = Script::new("stateless", move |snapshot| {
        if let Some((router, request)) = interferes.get().filter(|_| is_first.swap(false, Ordering::Relaxed)) {
            slot.get_or_init(|| Rig::submit(router, router.route_request(request.clone(), Pool::Regular)).sent());
        }
        one_at_a_time(snapshot, None)
    });
    let rig = Rig::new(2, &policy);
    router.get_or_init(|| (rig.router.clone(), rig.request(&json!({"model": "m", "prompt": "a"}))));
    let ours = rig.send("m").sent().unwrap();
    assert_ne!(ours.worker.id, rival.get().unwrap().as_ref().unwrap().worker.id);
    assert!(rig.cluster.report().workers.iter().all(|worker| worker.load.in_flight == 1));
}

#[test]
fn two_scopes_cannot_both_take_a_tenants_last_room() {
    let capped = |snapshot: &Snapshot, worker| match snapshot.tenant_load.in_flight {
        0 => route(worker),
        _ => Ok(Verdict::Hold { priority: 0.0, line: None }),
    };
    let rig = Rig::new(2, &Script::new("default", move |snapshot| capped(snapshot, 0)));
    let (router, request) = (Arc::downgrade(&rig.router), rig.request(&json!({"model": "n", "tenant": "t"})));
    let rival = OnceLock::new();
    let overtaken = Script::new("overtaken", move |snapshot| {
        let router = router.upgrade().unwrap();
        rival
            .get_or_init(|| Rig::submit(&router, router.route_request(request.clone(), Pool::Regular)).sent().unwrap());
        capped(snapshot, 1)
    });
    rig.install(Scope::Model("m".into()), &overtaken);
    assert!(rig.send_body(&json!({"model": "m", "tenant": "t"})).answer().is_none());
    assert_eq!(rig.cluster.report().workers.iter().map(|worker| worker.load.in_flight).collect::<Vec<_>>(), [1, 0]);
}
