//! Requests that are decided side by side.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, OnceLock, Weak};

use parking_lot::Mutex;
use serde_json::json;

use super::rig::{Client, Rig, Script, below, one_at_a_time, route, trap};
use crate::cluster::settings::Settings;
use crate::fleet::Pool;
use crate::policy::{Scope, Verdict};
use crate::types::{Clock, Millis};

fn submit(rig: &Rig) -> Client {
    let request = rig.request(&json!({"model": "m", "prompt": "hello", "stream": true}));
    Rig::submit(&rig.router, rig.router.route_request(request, Pool::Regular))
}

#[test]
fn a_request_passes_the_filters_while_another_is_being_decided_and_they_do_not_share_the_last_room() {
    let shared_rig = Arc::new(OnceLock::<Weak<Rig>>::new());
    let rival = Arc::new(Mutex::new(None));
    let (its_rig, its_rival, is_first) = (shared_rig.clone(), rival.clone(), AtomicBool::new(true));
    let policy = Script::new("stateless", move |_| {
        if is_first.swap(false, Ordering::Relaxed) {
            *its_rival.lock() = submit(&its_rig.get().unwrap().upgrade().unwrap()).sent();
        }
        route(0)
    });
    let rig = Arc::new(Rig::new(2, &policy));
    rig.install(Scope::Default, &below("room filter", 1.0));
    rig.install(Scope::Default, &Script::new("stateless filter", |_| Ok(Verdict::Keep(None))));
    shared_rig.get_or_init(|| Arc::downgrade(&rig));

    let first = submit(&rig).sent().unwrap();
    assert_ne!(first.worker.id, rival.lock().take().unwrap().worker.id);
}

#[test]
fn a_crash_of_a_spare_instance_refuses_only_its_own_request() {
    let both_are_in = Barrier::new(2);
    let calls = AtomicUsize::new(0);
    let filter = Script::new("stateless filter", move |_| {
        let call = calls.fetch_add(1, Ordering::SeqCst);
        if call < 2 {
            both_are_in.wait();
        }
        if call == 1 { trap() } else { Ok(Verdict::Keep(None)) }
    });
    let rig = Rig::new(1, &Script::new("stateless", |_| route(0)));
    rig.install(Scope::Default, &filter);

    std::thread::scope(|threads| {
        let first = threads.spawn(|| submit(&rig).sent().is_some());
        while filter.calls.load(Ordering::SeqCst) == 0 {
            std::thread::yield_now();
        }
        let second = submit(&rig).answer().unwrap();
        assert_ne!(first.join().unwrap(), second.is_ok());
    });
    assert!(submit(&rig).sent().is_some());
    assert_eq!(rig.router.table().filters().next().unwrap().status().faults, 1);
}

#[test]
fn a_helper_decides_for_a_users_stateless_policy_without_the_schedulers_thread() {
    let rig = Rig::new(1, &Script::new("slow stateless", |_| route(0)));
    let (first, second) = (submit(&rig), submit(&rig));
    assert!(first.wants_help().is_none());
    rig.router.help(second.wants_help().unwrap());
    assert!(first.sent().is_some() && second.sent().is_some());
}

#[test]
fn a_users_rule_that_keeps_state_gets_no_helper() {
    let with_policy = Rig::new(1, &Script::new("slow", |_| route(0)));
    let with_filter = Rig::new(1, &Script::new("stateless", |_| route(0)));
    with_filter.install(Scope::Default, &Script::new("slow filter", |_| Ok(Verdict::Keep(None))));
    for rig in [with_policy, with_filter] {
        let clients = [submit(&rig), submit(&rig)];
        assert!(clients.iter().all(|client| client.wants_help().is_none() && client.answer().is_none()));
    }
}

#[test]
fn a_request_that_a_helper_cannot_place_keeps_its_turn() {
    let rig = Rig::new(1, &Script::new("slow stateless", |snapshot| one_at_a_time(snapshot, None)));
    let clients = [submit(&rig), submit(&rig), submit(&rig)];
    rig.router.help(clients[2].wants_help().unwrap());
    let mut running = clients[0].sent().unwrap();
    rig.router.tick();
    assert!(submit(&rig).wants_help().is_none());
    for next in &clients[1..] {
        drop(running);
        rig.router.tick();
        running = next.sent().unwrap();
    }
}

#[test]
fn a_request_stays_ahead_of_a_later_one_that_was_held_while_a_helper_had_it() {
    let shared_rig = Arc::new(OnceLock::<Weak<Rig>>::new());
    let (its_rig, calls) = (shared_rig.clone(), AtomicUsize::new(0));
    let policy = Script::new("slow stateless", move |snapshot| {
        if calls.fetch_add(1, Ordering::Relaxed) == 1 {
            let rig = its_rig.get().unwrap().upgrade().unwrap();
            rig.cluster.clock().advance_by(Millis(10.0));
            rig.router.tick();
        }
        one_at_a_time(snapshot, None)
    });
    let rig = Arc::new(Rig::new(1, &policy));
    shared_rig.get_or_init(|| Arc::downgrade(&rig));
    let running = rig.send("m").sent().unwrap();

    // The scheduler's own thread gets to the second request 10 ms into the helper's call for the first.
    let (first, second) = (submit(&rig), submit(&rig));
    rig.router.help(second.wants_help().unwrap());
    rig.router.tick();
    drop(running);
    rig.router.tick();
    let _sent = first.sent().unwrap();
    assert!(second.answer().is_none());
}

#[test]
fn threads_that_decide_at_once_never_overfill_a_worker_and_all_are_served() {
    for policy in ["stateless", "slow stateless"] {
        let rig = Rig::with(Settings::default(), Clock::real(), 0..2, &Script::new(policy, |_| route(0)));
        rig.install(Scope::Default, &below("room filter", 1.0));
        let is_taken = [AtomicBool::new(false), AtomicBool::new(false)];
        let serve_one = || {
            let client = submit(&rig);
            if let Some(scheduler) = client.wants_help() {
                rig.router.help(scheduler);
            }
            let reservation = loop {
                match client.sent() {
                    Some(reservation) => break reservation,
                    None => _ = rig.router.tick(),
                }
                std::thread::yield_now();
            };
            let is_taken = &is_taken[reservation.worker.slot().index()];
            assert!(!is_taken.swap(true, Ordering::SeqCst));
            std::thread::yield_now();
            is_taken.store(false, Ordering::SeqCst);
        };
        std::thread::scope(|threads| {
            for _ in 0..4 {
                threads.spawn(|| std::iter::repeat_with(serve_one).take(200).count());
            }
        });
        assert!(rig.cluster.report().workers.iter().all(|worker| worker.load.in_flight == 0));
    }
}
