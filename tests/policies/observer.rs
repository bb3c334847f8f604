//! An observer hears once of each ticket that it routed or held, however that ends.

use serde_json::{Value, json};

use super::rig::{Rig, accepted, all_served};
use crate::support::{Call, MODEL};

/// The outcomes since the last look, once nothing is in progress.
async fn outcomes(rig: &Rig) -> Vec<Value> {
    rig.idle().await;
    rig.ask("recall").await["outcomes"].as_array().unwrap().clone()
}

/// Each one's end, worker and status, and whether it had a first token.
async fn endings(rig: &Rig) -> Value {
    let brief = |o: &Value| json!([o["end"], o["worker_id"], o["status"], o["first_token_ms"].is_number()]);
    outcomes(rig).await.iter().map(brief).collect()
}

#[tokio::test]
async fn a_stream_reports_its_ticket_times_and_usage() {
    let rig = Rig::scripted(2, &[]).await;
    let seen = rig.ask("report").await;
    rig.release(rig.park("route 1").await).await;
    let [outcome] = outcomes(&rig).await.try_into().unwrap();
    assert_eq!(outcome["ticket"], seen["ticket"].as_u64().unwrap() + 1);
    assert_eq!(
        [&outcome["end"], &outcome["worker_id"], &outcome["status"]],
        [&json!("completed"), &seen["ids"][1], &json!(200)]
    );
    assert_eq!(outcome["usage"], json!([9.0, 4.0, 2.0, null]));
    let [first, total] = ["first_token_ms", "total_ms"].map(|name| outcome[name].as_f64().unwrap());
    assert!(0.0 < first && first < total, "{outcome}");
}

#[tokio::test]
async fn every_way_that_a_routed_ticket_ends_is_told_once() {
    let rig = Rig::scripted(2, &[]).await;
    let ids = rig.ask("report").await["ids"].take();
    rig.run("route 0").await.served_by();
    assert_eq!(endings(&rig).await, json!([["completed", ids[0], 200, false]]));

    drop(rig.park("route 1").await);
    assert_eq!(endings(&rig).await, json!([["cancelled", ids[1], 200, true]]));

    rig.stubs[0].on_post(async |call: Call| call.reply(400, &json!({})).await);
    assert_eq!(rig.run("route 0").await.status, 400);
    assert_eq!(endings(&rig).await, json!([["failed", ids[0], 400, false]]));

    rig.stubs[0].on_post(async |call: Call| call.reply(503, &json!({})).await);
    rig.run("route 0").await.served_by();
    assert_eq!(endings(&rig).await, json!([["failed", ids[0], 503, false], ["completed", ids[1], 200, false]]));

    rig.stubs[0].stop().await;
    rig.run("route 0").await.served_by();
    let [refused, retried] = outcomes(&rig).await.try_into().unwrap();
    assert_eq!((&refused["end"], &refused["status"]), (&json!("failed"), &json!(null)));
    assert_ne!(refused["ticket"], retried["ticket"]);
}

#[tokio::test]
async fn every_way_that_a_held_ticket_ends_is_told_once() {
    let rig = Rig::scripted(1, &["--max-held-requests", "1"]).await;
    let id = rig.ask("report").await["ids"][0].take();
    for script in ["wait 1", "wait 1; error"] {
        rig.run(script).await.served_by();
        assert_eq!(endings(&rig).await, json!([["completed", id, 200, false]]));
    }
    assert_eq!(rig.run("wait 1; reject 403").await.status, 403);
    assert_eq!(endings(&rig).await, json!([["failed", null, null, false]]));

    let held = rig.hold(rig.scripted_chat("held", "hold 0")).await;
    assert_eq!(rig.run("hold 0").await.status, 429);
    held.abort();
    assert_eq!(endings(&rig).await, json!([["failed", null, null, false], ["cancelled", null, null, false]]));
}

#[tokio::test]
async fn a_policy_that_loses_a_held_ticket_to_another_is_told() {
    let rig = Rig::scripted(1, &[]).await;
    let held = rig.hold(rig.scripted_chat("held", "hold 0")).await;
    accepted(&rig.choose(json!({"policy": "random", "model": MODEL})).await);
    all_served([held]).await;
    accepted(&rig.manage(http::Method::DELETE, "policy?model=stub-model").await);
    let state = rig.ask("recall").await;
    assert_eq!((&state["finished"], &state["outcomes"][0]["end"]), (&json!(1), &json!("cancelled")));
}
