//! Control requests for the whole fleet.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::{Barrier, Semaphore};

use super::problem;
use crate::support::{Call, Gateway, MODEL, Reply, Stub, chat, eventually, fleet};

fn targets(stub: &Stub) -> Vec<String> {
    stub.posts().into_iter().map(|seen| seen.target).collect()
}

fn outcome<'a>(list: &'a Value, stub: &Stub) -> &'a Value {
    list.as_array().unwrap().iter().find(|outcome| outcome["worker"] == stub.url()).unwrap()
}

#[tokio::test]
async fn every_engine_gets_the_request_once_and_at_the_same_time() {
    let (gateway, stubs) = fleet(3, &["--intra-node-data-parallel-size", "2", "--api-key", "k"]).await;
    let all_joined = Arc::new(Barrier::new(stubs.len()));
    for stub in &stubs {
        let all_joined = all_joined.clone();
        stub.on_post(move |call: Call| {
            let all_joined = all_joined.clone();
            async move {
                all_joined.wait().await;
                call.complete().await
            }
        });
    }
    let (target, body) = ("/a%20b/update_weights?model=x&pool=%2F", r#"{ "step": 12345678901234567890123 }"#);
    let reply = Reply::of(gateway.managing(&format!("POST /admin/broadcast{target}")).body(body)).await;
    assert_eq!((reply.status, &reply.json()["total"]), (200, &json!(3)));
    for stub in &stubs {
        let [seen] = &stub.posts()[..] else { panic!("not called once") };
        assert_eq!(
            (&*seen.target, &*seen.body, seen.header("authorization")),
            (target, body.as_bytes(), Some("Bearer k"))
        );
        assert_eq!(outcome(&reply.json()["workers"], stub)["body"]["served_by"], stub.port);
    }
}

#[tokio::test]
async fn each_failure_is_reported_and_fails_the_call() {
    let (gateway, stubs) = fleet(4, &[]).await;
    stubs[1].on_post(async |call: Call| call.reply(409, &json!({"detail": "busy"})).await);
    stubs[2].on_post(async |call: Call| call.reply(200, &json!({"success": false})).await);
    stubs[3].stop().await;
    let reply = gateway.manage("POST /admin/broadcast/pause").await;
    let report = reply.json();
    assert_eq!((reply.status, &report["failed"]), (502, &json!(3)));
    let outcomes: Vec<_> = stubs.iter().map(|stub| outcome(&report["workers"], stub)).collect();
    let summary: Vec<_> = outcomes.iter().map(|outcome| json!([outcome["ok"], outcome["status"]])).collect();
    assert_eq!(json!(summary), json!([[true, 200], [false, 409], [false, 200], [false, null]]));
    assert_eq!(outcomes[1]["body"]["detail"], "busy");

    stubs[0].on_post(Call::abandoned);
    let request = gateway.managing("POST /admin/broadcast/pause").header("x-pointsman-timeout-secs", "0.2");
    assert_eq!(
        outcome(&Reply::of(request).await.json()["workers"], &stubs[0])["error"],
        "the worker did not answer in time"
    );
}

#[tokio::test]
async fn headers_choose_the_model_and_the_pool() {
    let [a, b, c] = [Stub::start("a").await, Stub::start("b").await, Stub::start("a").await];
    let gateway = Gateway::start(&["--pd-disaggregation", "--prefill", &a.url(), "--decode", &b.url(), &c.url()]).await;
    gateway.all_healthy().await;
    let send = async |path: &str, name: &str, value: &str| {
        let request = gateway.managing(&format!("POST /admin/broadcast{path}"));
        Reply::of(request.header(format!("x-pointsman-{name}"), value)).await
    };
    send("/of_a", "model", "a").await;
    send("/of_decode", "pool", "decode").await;
    for (name, value, status) in
        [("model", "z", 404), ("pool", "z", 400), ("modle", "a", 400), ("timeout-secs", "0", 400)]
    {
        assert_eq!(problem(&send("/never", name, value).await).0, status, "{name}");
    }
    assert_eq!([&a, &b, &c].map(targets), [&["/of_a"][..], &["/of_decode"], &["/of_a", "/of_decode"]]);
}

#[tokio::test]
async fn a_broadcast_reaches_every_engine_though_its_caller_hangs_up() {
    let (gateway, stubs) = fleet(2, &["--broadcast-concurrency", "1"]).await;
    let gate = Arc::new(Semaphore::new(0));
    let opened = gate.clone();
    stubs[0].on_post(move |call: Call| {
        let opened = opened.clone();
        async move {
            _ = opened.acquire().await;
            call.complete().await
        }
    });
    tokio::select! {
        reply = gateway.manage("POST /admin/broadcast/resume") => panic!("{reply:?}"),
        () = eventually("the first is called", async || !stubs[0].posts().is_empty()) => {}
    }
    assert!(gateway.worker_urls().await.len() == 2 && stubs[1].posts().is_empty());
    gate.add_permits(1);
    eventually("the second is called", async || !stubs[1].posts().is_empty()).await;
}

#[tokio::test]
async fn a_flush_uses_the_route_that_each_engine_has() {
    let stubs = futures_util::future::join_all([MODEL; 3].map(Stub::start)).await;
    stubs[1].page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "sglang"}]}));
    stubs[2].on_post(async |call: Call| {
        let status = if call.seen.target == "/flush_cache" { 200 } else { 404 };
        call.reply(status, &json!({})).await
    });
    let gateway = Gateway::over(&stubs, &["--intra-node-data-parallel-size", "2"]).await;
    let reply = gateway.manage("POST /flush_cache").await;
    assert_eq!((reply.status, &reply.json()["workers_flushed"]), (200, &json!(3)));
    let (vllm, sglang) = ("/reset_prefix_cache", "/flush_cache");
    assert_eq!(stubs.iter().map(targets).collect::<Vec<_>>(), [&[vllm][..], &[sglang], &[vllm, sglang]]);

    stubs[0].on_post(async |call: Call| call.reply(404, &json!({})).await);
    let reply = gateway.manage("POST /flush_cache").await;
    assert_eq!((reply.status, &reply.json()["status"]), (206, &json!("partial_success")));
    assert!(outcome(&reply.json()["failed"], &stubs[0])["error"].as_str().unwrap().contains("VLLM_SERVER_DEV_MODE"));
}

#[tokio::test]
async fn the_cache_is_forgotten_only_when_an_engine_has_emptied_it() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].on_post(async |call: Call| {
        let status = if call.seen.target.ends_with("refuse") { 400 } else { 200 };
        call.reply(status, &json!({})).await
    });
    let is_cached = async |id: &str| {
        Reply::of(gateway.chat(&chat(&"a long prompt ".repeat(500))).header("x-request-id", id)).await;
        gateway.decisions(id).await[0]["candidates"][0]["cached_tokens"].as_f64().unwrap() > 0.0
    };
    assert!(!is_cached("first").await);
    for (n, (path, stays)) in [
        ("/admin/broadcast/resume?why=update_weights", true),
        ("/admin/broadcast/update_weights_from_disk?refuse", true),
        ("/admin/broadcast/update_weights_from_disk", false),
        ("/flush_cache?refuse", true),
        ("/flush_cache", false),
    ]
    .into_iter()
    .enumerate()
    {
        gateway.manage(&format!("POST {path}")).await;
        assert_eq!(is_cached(&n.to_string()).await, stays, "{path}");
    }
}
