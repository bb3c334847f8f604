//! Policies of one model or one pool.

use http::Method;
use serde_json::json;

use super::rig::{Rig, SCRIPTED, SCRIPTED_PATH, accepted, all_served, assert_refused, message, sha256, tiny};
use crate::support::{CHAT, Gateway, MODEL, Stub, chat};

const OWN: &str = "policy?model=stub-model";

#[tokio::test]
async fn a_model_has_its_own_policy_until_that_is_withdrawn() {
    let stubs = vec![Stub::start(MODEL).await, Stub::start("other").await];
    let gateway = Gateway::over(&stubs, &["--model-policy", &format!("{MODEL}={SCRIPTED_PATH}")]).await;
    let rig = Rig::around(gateway, stubs);
    accepted(&rig.choose(json!({"policy": "scripted", "model": MODEL, "settings": {"select": "reject 403"}})).await);

    assert_eq!(rig.post(CHAT, &chat("hello")).await.status, 403);
    rig.post(CHAT, &json!({"model": "other", "messages": []})).await.served_by();
    let live = rig.manage(Method::GET, "policies").await.json()["live"].take();
    assert_eq!([&live[0]["scope"], &live[1]["scope"]], ["default", "model:stub-model"]);
    assert_eq!(accepted(&rig.manage(Method::GET, OWN).await), live[1]);

    assert_eq!(accepted(&rig.manage(Method::DELETE, OWN).await), live[0]);
    assert_eq!(rig.choice().await, 0);
    assert_eq!(rig.manage(Method::DELETE, OWN).await.status, 404);
    assert_eq!(rig.manage(Method::DELETE, "policy").await.status, 409);
    assert_refused(&rig.choose(json!({"policy": "random", "model": MODEL, "pool": "decode"})).await, "not for both");
}

#[tokio::test]
async fn new_settings_go_to_the_scopes_own_policy_when_another_has_the_same_name() {
    let rig = Rig::start(1, &[]).await;
    accepted(&rig.push(&tiny(0, 0), &[]).await);
    accepted(&rig.push(SCRIPTED, &[("model", MODEL)]).await);
    let status = accepted(&rig.choose(json!({"policy": "custom", "model": MODEL, "settings": {"text": "x"}})).await);
    assert_eq!(status["sha256"], sha256(SCRIPTED));
}

#[tokio::test]
async fn a_models_policy_gives_way_to_the_default_as_it_is_now() {
    let rig = Rig::start(1, &[]).await;
    accepted(&rig.push(SCRIPTED, &[("model", MODEL), ("settings", r#"{"select": "panic"}"#)]).await);
    rig.deploy("newer", json!({"select": "reject 403", "text": "from the newer default"})).await;
    assert_eq!(rig.manage(Method::GET, OWN).await.json()["previous"]["name"], "newer");

    crate::support::eventually("the default takes over", async || {
        let reply = rig.post(CHAT, &chat("hello")).await;
        reply.status == 403 && message(&reply) == "from the newer default"
    })
    .await;
    assert_eq!(accepted(&rig.manage(Method::POST, "policy/rollback?model=stub-model").await)["scope"], "default");
}

#[tokio::test]
async fn held_requests_follow_their_model_to_another_policy_oldest_first() {
    for withdraw in [false, true] {
        let rig = Rig::start(1, &[]).await;
        let one_at_a_time = json!({"select": "hold 0 1"});
        let (holder, receiver) =
            if withdraw { (("model", MODEL), ("pool", "regular")) } else { (("pool", "regular"), ("model", MODEL)) };
        let push = async |scope, settings: &str| accepted(&rig.push(SCRIPTED, &[scope, ("settings", settings)]).await);
        if withdraw {
            push(receiver, &one_at_a_time.to_string()).await;
        }
        push(holder, r#"{"select": "newest-first"}"#).await;
        let mut held = Vec::new();
        for id in ["a", "b", "c"] {
            held.push(rig.hold(rig.chat(&chat("hello")).header("x-request-id", id)).await);
        }
        if withdraw {
            accepted(&rig.manage(Method::DELETE, OWN).await);
        } else {
            push(receiver, &one_at_a_time.to_string()).await;
        }
        all_served(held).await;
        assert_eq!(rig.served(), ["a", "b", "c"], "withdraw: {withdraw}");
        rig.idle().await;
    }
}

#[tokio::test]
async fn each_pool_asks_its_own_policy_and_only_prefill_can_be_skipped() {
    let stubs = vec![Stub::start(MODEL).await, Stub::start(MODEL).await];
    let flags = ["--pd-disaggregation", "--prefill", &stubs[0].url(), "--decode", &stubs[1].url()];
    let rig = Rig::around(Gateway::start(&flags).await, stubs);
    rig.all_healthy().await;
    let set = async |pool, script: &str| {
        accepted(&rig.push(SCRIPTED, &[("pool", pool), ("settings", &json!({"select": script}).to_string())]).await)
    };
    let report = async || super::rig::told(&rig.post(CHAT, &chat("hello")).await);
    set("prefill", "report").await;
    let prefill = report().await;
    assert_eq!((&prefill["worker_type"], &prefill["prefill_worker_id"]), (&json!("prefill"), &json!(null)));

    set("prefill", "route 0").await;
    set("decode", "report").await;
    let decode = report().await;
    assert_eq!((&decode["worker_type"], &decode["prefill_worker_id"]), (&json!("decode"), &prefill["ids"][0]));
    assert_eq!(decode["prefill_worker_url"], rig.stubs[0].url());

    set("prefill", "skip").await;
    set("decode", "skip").await;
    assert_eq!((rig.choice().await, rig.stubs[0].posts().len()), (1, 0));
    assert_eq!(rig.faults("custom", "bad_output").await, 1.0);
}
