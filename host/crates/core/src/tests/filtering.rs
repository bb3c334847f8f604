use std::sync::Arc;

use pointsman_protocol::engines::Condition;
use serde_json::json;

use super::rig::{Rig, Script, one_at_a_time, only, route, trap};
use crate::fleet::Pool;
use crate::policy::{End, Fault, FaultKind, Scope, Snapshot, Verdict};
use crate::routing::State;
use crate::routing::trial::{Measure, Plan, Trial};
use crate::scheduler::Refusal;

fn worker_of(rig: &Rig, model: &str) -> u32 {
    rig.send(model).sent().unwrap().worker.slot().0
}

#[test]
fn a_model_with_its_own_policy_and_filter_still_gets_the_gateways_and_its_pools() {
    let rig = Rig::new(4, &Script::new("first", |_| route(0)));
    rig.add(Scope::Model("m".into()), &only("model filter", &[0, 1, 3]));
    rig.add(Scope::Pool(Pool::Regular), &only("pool filter", &[0, 2, 3]));
    rig.add(Scope::Default, &only("slow filter", &[1, 2, 3]));
    rig.install(Scope::Model("m".into()), &Script::new("own", |_| route(0)));
    assert_eq!([worker_of(&rig, "n"), worker_of(&rig, "m")], [2, 3]);
    let rows = rig.router.decisions().newest(1)[0].detail().filters;
    let removed: Vec<_> = rows.iter().map(|row| format!("{} {}", row.filter, row.removed.join(" "))).collect();
    assert_eq!(
        removed,
        ["slow filter http://worker-0:1", "pool filter http://worker-1:1", "model filter http://worker-2:1"]
    );
}

#[test]
fn neither_a_fallback_nor_a_takeover_uses_a_worker_that_a_filter_removed() {
    let rig = Rig::new(3, &Script::new("first", |_| route(0)));
    rig.add(Scope::Default, &only("filter", &[2]));
    rig.install(Scope::Default, &Script::new("bad", |_| trap()));
    assert!((0..20).all(|_| worker_of(&rig, "m") == 2));
}

/// Faults on the requests for the model `m`.
fn faulty_filter() -> Arc<Script> {
    Script::new(
        "slow filter",
        |snapshot| if &*snapshot.request.model.id == "m" { trap() } else { Ok(Verdict::Keep(None)) },
    )
}

fn is_refused(rig: &Rig, model: &str) -> bool {
    matches!(rig.send(model).answer(), Some(Err(Refusal::FilterFailed(_))))
}

#[test]
fn a_filter_that_faults_on_some_requests_refuses_only_those_unless_it_is_set_to_be_skipped() {
    let rig = Rig::new(1, &Script::new("first", |_| route(0)));
    rig.add(Scope::Default, &faulty_filter());
    for _ in 0..5 {
        assert_eq!(worker_of(&rig, "n"), 0);
        assert!((0..50).all(|_| is_refused(&rig, "m")));
        rig.pass(1500.0);
    }
    let skipped =
        faulty_filter().deployment().with_settings(json!({"on_fault": "Skip"}).as_object().unwrap().clone().into());
    rig.router.change_rules(|rules| rules.filters[0].deployment = skipped).unwrap();
    assert!((0..50).all(|_| worker_of(&rig, "m") == 0));
    assert_eq!(rig.router.table().outage(), None);
}

#[test]
fn a_filter_that_always_faults_backs_off_and_is_an_outage_only_if_it_covers_every_model() {
    for (scope, is_outage) in [(Scope::Default, true), (Scope::Model("m".into()), false)] {
        let (rig, filter) = (Rig::new(1, &Script::new("first", |_| route(0))), faulty_filter());
        rig.add(scope, &filter);
        let state = || rig.router.table().filters().next().unwrap().status().state;
        assert!((0..50).all(|_| is_refused(&rig, "m")));
        assert_eq!((filter.take_calls(), state()), (5, State::BackedOff));
        assert_eq!((rig.router.table().outage().is_some(), is_refused(&rig, "n")), (is_outage, is_outage));

        rig.pass(600.0);
        assert!((0..50).all(|_| is_refused(&rig, "m")));
        assert_eq!((filter.take_calls(), state()), (1, State::BackedOff));
        // With no traffic, only time can end it.
        rig.pass(11_000.0);
        assert_eq!((state(), rig.router.table().outage()), (State::Live, None));
    }
}

#[test]
fn errors_and_the_faults_of_a_built_in_never_refuse_another_request() {
    let error = || Err(Fault::new(FaultKind::Error, "bad input"));
    for (name, fault) in [("slow filter", error as fn() -> _), ("built-in filter", trap)] {
        let rig = Rig::new(1, &Script::new("first", |_| route(0)));
        let judge = move |snapshot: &Snapshot| {
            if &*snapshot.request.model.id == "m" { fault() } else { Ok(Verdict::Keep(None)) }
        };
        rig.add(Scope::Default, &Script::new(name, judge));
        assert!((0..50).all(|_| is_refused(&rig, "m")));
        assert_eq!((rig.router.table().outage(), worker_of(&rig, "n")), (None, 0), "{name}");
    }
}

#[test]
fn an_adapter_gets_its_base_models_filters_and_policy() {
    let rig = Rig::new(3, &Script::new("first", |_| route(0)));
    for worker in &rig.workers {
        rig.cluster.engine_listed(&worker.engine, vec![json!({"id": "m"}), json!({"id": "tuned", "parent": "m"})]);
    }
    rig.add(Scope::Model("m".into()), &only("filter", &[1, 2]));
    assert_eq!(worker_of(&rig, "tuned"), 1);
    rig.add(Scope::Model("m".into()), &Script::new("second", |_| route(1)));
    assert_eq!(worker_of(&rig, "tuned"), 2);
}

#[test]
fn a_candidate_is_counted_for_the_requests_that_it_decides_whatever_the_models_are_called() {
    // The adapter's name comes before its base model's in the alphabet for one, and after it for the other.
    for adapter in ["a", "z"] {
        for (own, tried, is_asked) in [("m", adapter, true), (adapter, "m", false)] {
            let rig = Rig::new(2, &Script::new("default", |_| route(0)));
            for worker in &rig.workers {
                rig.cluster
                    .engine_listed(&worker.engine, vec![json!({"id": "m"}), json!({"id": adapter, "parent": "m"})]);
            }
            rig.add(Scope::Model(own.into()), &Script::new("own", |_| route(0)));
            let plan = Plan::new(1.0, 4, Measure::Total, 1).unwrap();
            let candidate = Script::new("candidate", |_| route(1));
            let trial = Trial::new(Scope::Model(tried.into()), candidate.deployment(), plan, rig.cluster.now());
            rig.router.change_rules(|rules| rules.trial = Some(trial.clone())).unwrap();
            for block in 0..4 {
                let request = rig.request(&json!({"model": adapter, "prompt": "a"}));
                assert_eq!(rig.router.observe_for_trial(&request).is_some(), is_asked);
                // Its block ends before it is placed.
                rig.pass(1000.0);
                rig.router.advance_trial();
                let client = Rig::submit(&rig.router, rig.router.route_request(request, Pool::Regular));
                rig.pass(0.0);
                assert_eq!(client.sent().unwrap().worker.slot().0 == 1, is_asked && plan.is_candidate_block(block));
            }
            assert_eq!(trial.figures().candidate_decisions, if is_asked { 2.0 } else { 0.0 });
        }
    }
}

#[test]
fn a_busy_worker_that_a_filter_allows_is_used_and_with_none_the_filter_is_named() {
    let rig = Rig::new(2, &Script::new("first", |_| route(0)));
    rig.add(Scope::Default, &only("eu filter", &[1]));
    rig.cluster.engine_reported(&rig.workers[1].engine, [(None, Condition::Busy)].into_iter().collect(), None, true);
    assert_eq!(worker_of(&rig, "m"), 1);
    rig.cluster.fleet().remove(&rig.workers[1]);
    assert!(matches!(rig.send("m").answer(), Some(Err(Refusal::FilteredOut(name))) if &*name == "eu filter"));
}

#[test]
fn a_filter_hears_once_how_a_request_that_it_held_ended_and_its_removal_frees_the_others() {
    let rig = Rig::new(1, &Script::new("first", |_| route(0)));
    let filter = Script::new("filter", |_| Ok(Verdict::Hold { priority: 0.0, line: None }));
    rig.add(Scope::Default, &filter);
    let [leaves, stays] = [(); 2].map(|()| rig.send("m"));
    rig.pass(500.0);
    drop(leaves);
    rig.pass(0.0);
    assert_eq!(filter.outcomes.lock().iter().map(|outcome| outcome.end).collect::<Vec<_>>(), [End::Cancelled]);
    rig.router.change_rules(|rules| rules.filters.clear()).unwrap();
    rig.pass(0.0);
    assert!(stays.sent().is_some());
}

#[test]
fn a_policy_or_filter_that_skips_outcomes_still_hears_of_what_it_held() {
    let policy = Script::new("skipping", |snapshot| one_at_a_time(snapshot, None));
    let filter = Script::new("skipping filter", |snapshot| match one_at_a_time(snapshot, None)? {
        Verdict::Route { .. } => Ok(Verdict::Keep(None)),
        hold => Ok(hold),
    });
    for (holder, filter) in [(&policy, None), (&filter, Some(&filter))] {
        let rig = Rig::new(1, &policy);
        filter.inspect(|filter| rig.add(Scope::Default, filter));
        let (first, held) = (rig.send("m").sent().unwrap(), rig.send("m"));
        drop(first);
        rig.pass(0.0);
        assert!(holder.outcomes.lock().is_empty());
        drop(held.sent().unwrap());
        rig.pass(0.0);
        assert_eq!(holder.outcomes.lock().len(), 1);
    }
}
