use super::rig::{Rig, Script, one_at_a_time, route, trap};
use crate::cluster::settings::{OnFault, Settings};
use crate::fleet::Pool;
use crate::policy::Scope;
use crate::routing::State;
use crate::scheduler::Refusal;
use crate::types::Clock;

fn worker_of(rig: &Rig, model: &str) -> String {
    rig.send(model).sent().unwrap().worker.name.to_string()
}

fn standing(rig: &Rig, scope: &Scope) -> (String, State) {
    let (status, _) = rig.router.table().status(scope);
    (status.policy.name.to_string(), status.state)
}

#[test]
fn a_policy_that_keeps_faulting_loses_no_request_and_gives_way_to_the_last_good_one() {
    let rig = Rig::new(2, &Script::new("good", |_| route(1)));
    rig.install(Scope::Default, &Script::new("bad", |_| trap()));
    for _ in 0..5 {
        assert_eq!(standing(&rig, &Scope::Default), ("bad".into(), State::Live));
        worker_of(&rig, "m");
    }
    assert_eq!(standing(&rig, &Scope::Default), ("good".into(), State::FellBack));
    assert_eq!(worker_of(&rig, "m"), "http://worker-1:1");
}

#[test]
fn a_models_faulting_policy_gives_way_to_its_pools_before_the_default() {
    let rig = Rig::new(3, &Script::new("default", |_| route(0)));
    rig.install(Scope::Pool(Pool::Regular), &Script::new("pool", |_| route(2)));
    rig.install(Scope::Model("m".into()), &Script::new("bad", |_| trap()));
    (0..5).for_each(|_| drop(worker_of(&rig, "m")));
    assert_eq!([worker_of(&rig, "m"), worker_of(&rig, "m")], ["http://worker-2:1"; 2]);
}

#[test]
fn a_faulting_gate_refuses_is_never_replaced_and_is_tried_again_later() {
    let settings = Settings { on_fault: OnFault::Reject, ..Settings::default() };
    let rig = Rig::with(settings, Clock::stopped(), 0..1, &Script::new("open", |_| route(0)));
    rig.install(
        Scope::Default,
        &Script::new("gate", |snapshot| if &*snapshot.request.model.id == "m" { trap() } else { route(0) }),
    );
    (0..5).for_each(|_| assert!(matches!(rig.send("m").answer(), Some(Err(Refusal::PolicyFailed)))));
    assert!(
        rig.router.table().outage().is_some() && matches!(rig.send("n").answer(), Some(Err(Refusal::PolicyFailed)))
    );
    rig.pass(500.0);
    assert!(rig.send("n").sent().is_some());
    assert_eq!(standing(&rig, &Scope::Default), ("gate".into(), State::Live));
}

#[test]
fn held_requests_outlast_a_fault_and_go_to_the_policy_that_follows_a_swap_or_a_removal() {
    let holding =
        Script::new(
            "slow",
            |snapshot| if snapshot.request.prompt.streamed() { one_at_a_time(snapshot, None) } else { trap() },
        );
    let rig = Rig::new(1, &Script::new("default", |_| route(0)));
    let scope = Scope::Model("m".into());
    rig.install(scope.clone(), &holding);
    let (_running, held) = (rig.send("m").sent(), rig.send("m"));
    drop(rig.send_body(&serde_json::json!({"model": "m", "prompt": "a"})).sent().unwrap());
    rig.pass(200.0);
    assert!(held.answer().is_none());
    rig.install(scope.clone(), &Script::new("open", |_| route(0)));
    assert!(held.sent().is_some());

    rig.install(scope.clone(), &holding);
    let held = rig.send("m");
    assert!(held.answer().is_none());
    rig.router.change_rules(|rules| _ = rules.policies.remove(&scope)).unwrap();
    rig.pass(0.0);
    assert!(held.sent().is_some());
}
