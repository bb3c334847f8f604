//! A trainer's loop: pausing, updating weights, and aborting.

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{IN_TURN, QUICK_PROBES, Reading, nothing, with};
use crate::support::{Call, Gateway, MODEL, Reply, Stub, chat, eventually, fleet, streamed_chat};

const UPDATE: &str = "POST /admin/broadcast/update_weights_from_disk";

impl Gateway {
    async fn condition_becomes(&self, stub: &Stub, condition: &str) {
        eventually(condition, async || self.worker_at(&stub.url()).await["condition"] == condition).await;
    }

    async fn update_named(&self, names: &str, body: Value) -> Reply {
        let request = self.admin(Method::POST, UPDATE.trim_start_matches("POST ")).header("x-pointsman-workers", names);
        Reply::of(request.json(&body)).await
    }
}

#[tokio::test]
async fn a_pause_shows_and_stops_the_timeouts_until_it_ends() {
    let timeouts = ["--idle-timeout-secs", "2", "--first-byte-timeout-secs", "2", "--sse-keepalive-secs", "1"];
    let (gateway, stubs) = fleet(1, &timeouts).await;
    let gate = Arc::new(Semaphore::new(0));
    let opened = gate.clone();
    stubs[0].on_post(move |mut call: Call| {
        let opened = opened.clone();
        async move {
            if !call.seen.target.contains("chat") {
                return call.complete().await;
            } else if call.seen.json()["stream"] != true {
                opened.acquire().await.unwrap().forget();
                return call.complete().await;
            }
            call.start_stream().await;
            call.token("a").await;
            call.abandoned().await
        }
    });
    gateway.manage_with("POST /admin/broadcast/pause_generation", nothing()).await;
    assert_eq!(gateway.worker_at(&stubs[0].url()).await["condition"], "paused");
    let whole = tokio::spawn(Reply::of(gateway.chat(&chat("a"))));
    eventually("it is sent", async || stubs[0].posts().len() == 2).await;
    let mut reading = Reading::of(gateway.chat(&streamed_chat("a"))).await;
    // Its token has shown that the engine goes on, so it is paused again.
    gateway.manage_with("POST /admin/broadcast/pause_generation", nothing()).await;
    reading.until(": ping", 4).await;
    gate.add_permits(1);
    whole.await.unwrap().served_by();
    gateway.manage_with("POST /admin/broadcast/continue_generation", nothing()).await;
    assert_eq!(gateway.worker_at(&stubs[0].url()).await["condition"], "serving");
    assert!(!reading.finish().await);
}

#[tokio::test]
async fn new_requests_wait_in_the_gateway_during_a_pause_and_avoid_an_engine_that_then_misses_its_update() {
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
    let report =
        |is_paused| stubs.iter().for_each(|stub| stub.page("/is_paused", 200, json!({"is_paused": is_paused})));
    report(false);
    let gateway =
        Gateway::over(&stubs, &[&IN_TURN[..], &["--max-hold-secs", "0.2", "--sse-keepalive-secs", "0.1"]].concat())
            .await;
    report(true);
    gateway.manage_with("POST /admin/broadcast/pause?mode=keep", nothing()).await;
    let rollouts = [(); 4].map(|()| tokio::spawn(Reply::of(gateway.chat(&chat("a")))));
    gateway.metric_reaches("pointsman_held_requests", 4.0).await;
    Reading::of(gateway.chat(&streamed_chat("a"))).await.until(": ping", 5).await;

    stubs[0].fail_with(500);
    gateway.manage_with(UPDATE, nothing()).await;
    // Nobody tells the gateway.
    report(false);
    for rollout in rollouts {
        assert_eq!(rollout.await.unwrap().served_by(), stubs[1].port);
    }
}

#[tokio::test]
async fn an_engine_without_the_last_update_gets_nothing_until_it_has_it() {
    let (gateway, mut stubs) = fleet(3, &[&IN_TURN[..], &QUICK_PROBES].concat()).await;
    stubs.iter().for_each(|stub| stub.fail_with(400));
    gateway.manage_with(UPDATE, json!({"model_path": "/no/such/folder"})).await;
    stubs[1..].iter().for_each(|stub| stub.on_post(Call::complete));
    assert_eq!(gateway.metric("pointsman_worker_stale").await, 0.0);

    let v2 = json!({"model_path": "/ckpt", "weight_version": "v2"});
    assert_eq!(gateway.manage_with(UPDATE, v2.clone()).await.status, 502);
    stubs[0].on_post(Call::complete);
    assert_eq!(gateway.in_use(&stubs).await, [1, 2]);
    assert_eq!(gateway.worker_at(&stubs[0].url()).await["condition"], "stale");
    assert_eq!(gateway.update_named("http://127.0.0.1:1", v2.clone()).await.status, 404);
    assert_eq!(gateway.update_named(&stubs[0].url(), v2).await.json()["total"], 1);
    assert_eq!(gateway.in_use(&stubs).await, [0, 1, 2]);

    stubs[1].stop().await;
    eventually("it is down", async || gateway.worker_at(&stubs[1].url()).await["status"] == "not_ready").await;
    stubs[1].resume();
    stubs.push(Stub::start(MODEL).await);
    stubs[3].page("/weight_info", 200, json!({"weight_version": "default"}));
    gateway.manage_with("POST /workers", json!({"url": stubs[3].url()})).await;
    gateway.condition_becomes(&stubs[1], "stale").await;
    assert_eq!(gateway.in_use(&stubs).await, [0, 2]);
    stubs[3].page("/weight_info", 200, json!({"weight_version": "v2"}));
    gateway.patch(&stubs[1], json!({"weight_version": "v2"})).await;
    gateway.all_healthy().await;
    assert_eq!(gateway.in_use(&stubs).await, [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_rule_can_keep_a_rollout_on_one_version_while_engines_are_updated_in_turn() {
    let by_version =
        ["--filter", "match_label", "--filter-set", "header=x-version", "--filter-set", "label=weight_version"];
    let (gateway, stubs) = fleet(2, &[&IN_TURN[..], &by_version].concat()).await;
    gateway.manage_with(UPDATE, json!({"weight_version": "v1"})).await;
    gateway.update_named(&stubs[1].url(), json!({"weight_version": "v2"})).await;
    assert_eq!(gateway.in_use(&stubs).await, [0, 1]);
    for (version, stub) in [("v1", &stubs[0]), ("v2", &stubs[1])].repeat(2) {
        assert_eq!(Reply::of(gateway.chat(&chat("a")).header("x-version", version)).await.served_by(), stub.port);
        assert_eq!(gateway.worker_at(&stub.url()).await["weight_version"], version);
    }
}

#[tokio::test]
async fn an_abort_ends_held_requests_as_an_engine_would_and_a_tenant_ends_only_its_own() {
    let keys = ["--tenant-api-key", "red:R", "--tenant-api-key", "blue:B", "--allow-engine-control"];
    let (gateway, stubs) = fleet(1, &[&keys[..], &["--worker-wait-secs", "600"]].concat()).await;
    gateway.patch(&stubs[0], json!({"draining": true})).await;
    let post = |path: &str, key: &str, body: Value| {
        Reply::of(gateway.request(Method::POST, path).bearer_auth(key).json(&body))
    };
    let [one, two, blue] = [("R", "one"), ("R", "two"), ("B", "one")]
        .map(|(key, rid)| tokio::spawn(post("/generate", key, json!({"text": "a", "rid": rid}))));
    let streamed = tokio::spawn(post("/v1/chat/completions", "B", streamed_chat("a")));
    let message = tokio::spawn(post("/v1/messages", "B", with(chat("a"), json!({"max_tokens": 1}))));
    gateway.metric_reaches("pointsman_held_requests", 5.0).await;

    post("/abort_request", "R", json!({"rid": "one"})).await;
    let meta_info = one.await.unwrap().json()["meta_info"].take();
    assert_eq!([&meta_info["id"], &meta_info["finish_reason"]["type"]], ["one", "abort"]);
    post("/abort_request", "R", json!({"abort_all": true})).await;
    assert_eq!(two.await.unwrap().json()["text"], "");
    gateway.metric_reaches("pointsman_held_requests", 3.0).await;

    gateway.manage_with("POST /admin/broadcast/abort_request", json!({"abort_all": true})).await;
    assert_eq!(blue.await.unwrap().status, 200);
    assert!(String::from_utf8_lossy(&streamed.await.unwrap().body).contains(r#""finish_reason":"abort""#));
    assert_eq!(message.await.unwrap().error(), (499, "aborted".into()));
    assert!(stubs[0].posts().iter().all(|seen| seen.target == "/abort_request"));
    gateway.idle().await;
}
