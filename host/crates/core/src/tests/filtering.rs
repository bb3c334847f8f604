use std::sync::Arc;

use pointsman_protocol::engines::Condition;
use serde_json::json;

use super::rig::{Rig, Script, one_at_a_time, route, trap};
use crate::fleet::Pool;
use crate::placement::Refusal;
use crate::policy::{End, Scope, Verdict};

/// Keeps the workers whose number is among `numbers`.
fn only(name: &str, numbers: &'static [u32]) -> Arc<Script> {
    Script::new(name, |it| {
        Ok(Verdict::Keep(Some(it.candidates.slots.iter().map(|slot| numbers.contains(&slot.0)).collect())))
    })
}

fn worker_of(rig: &Rig, model: &str) -> u32 {
    rig.send(model).sent().unwrap().worker.slot().0
}

#[test]
fn a_model_with_its_own_policy_and_filter_still_gets_the_gateways_and_its_pools() {
    let rig = Rig::new(4, &Script::new("first", |_| route(0)));
    rig.filter(Scope::Model("m".into()), &only("model filter", &[0, 1, 3]));
    rig.filter(Scope::Pool(Pool::Regular), &only("pool filter", &[0, 2, 3]));
    rig.filter(Scope::Default, &only("slow filter", &[1, 2, 3]));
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
    rig.filter(Scope::Default, &only("filter", &[2]));
    rig.install(Scope::Default, &Script::new("bad", |_| trap()));
    assert!((0..20).all(|_| worker_of(&rig, "m") == 2));
}

#[test]
fn however_often_a_filter_faults_only_those_requests_are_refused_unless_it_is_set_to_be_skipped() {
    let rig = Rig::new(1, &Script::new("first", |_| route(0)));
    let filter =
        Script::new("filter", |it| if &*it.request.model.id == "m" { trap() } else { Ok(Verdict::Keep(None)) });
    rig.filter(Scope::Default, &filter);
    (0..50).for_each(|_| assert!(matches!(rig.send("m").answer(), Some(Err(Refusal::FilterFailed(_))))));
    assert_eq!(worker_of(&rig, "n"), 0);
    let skipped = filter.deployment().with_settings(json!({"on_fault": "Skip"}).as_object().unwrap().clone());
    rig.router
        .change_filters(|filters| {
            filters.replace_all(Vec::new());
            filters.add(&Scope::Default, skipped)
        })
        .unwrap();
    assert_eq!(worker_of(&rig, "m"), 0);
}

#[test]
fn a_busy_worker_that_a_filter_allows_is_used_and_with_none_the_filter_is_named() {
    let rig = Rig::new(2, &Script::new("first", |_| route(0)));
    rig.filter(Scope::Default, &only("eu filter", &[1]));
    rig.cluster.engine_reported(&rig.workers[1].engine, [(None, Condition::Busy)].into_iter().collect());
    assert_eq!(worker_of(&rig, "m"), 1);
    rig.cluster.fleet().remove(&rig.workers[1]);
    assert!(matches!(rig.send("m").answer(), Some(Err(Refusal::FilteredOut(name))) if &*name == "eu filter"));
}

#[test]
fn a_filter_hears_once_how_a_request_that_it_held_ended_and_its_removal_frees_the_others() {
    let rig = Rig::new(1, &Script::new("first", |_| route(0)));
    let filter = Script::new("filter", |_| Ok(Verdict::Hold { priority: 0.0, line: None }));
    rig.filter(Scope::Default, &filter);
    let [leaves, stays] = [(); 2].map(|()| rig.send("m"));
    rig.pass(500.0);
    drop(leaves);
    rig.pass(0.0);
    assert_eq!(filter.outcomes.lock().iter().map(|it| it.end).collect::<Vec<_>>(), [End::Cancelled]);
    rig.router.change_filters(|filters| filters.replace_all(Vec::new()));
    rig.pass(0.0);
    assert!(stays.sent().is_some());
}

#[test]
fn a_policy_or_filter_that_skips_outcomes_still_hears_of_what_it_held() {
    let policy = Script::new("skipping", |it| one_at_a_time(it, None));
    let filter = Script::new("skipping filter", |it| match one_at_a_time(it, None)? {
        Verdict::Route { .. } => Ok(Verdict::Keep(None)),
        hold => Ok(hold),
    });
    for (holder, filter) in [(&policy, None), (&filter, Some(&filter))] {
        let rig = Rig::new(1, &policy);
        filter.inspect(|filter| rig.filter(Scope::Default, filter));
        let (first, held) = (rig.send("m").sent().unwrap(), rig.send("m"));
        drop(first);
        rig.pass(0.0);
        assert!(holder.outcomes.lock().is_empty());
        drop(held.sent().unwrap());
        rig.pass(0.0);
        assert_eq!(holder.outcomes.lock().len(), 1);
    }
}
