//! Which of an engine's routes a client can reach, and where a control request goes.

use http::Method;
use serde_json::json;

use crate::support::{Call, Gateway, MODEL, Reply, Stub, eventually, fleet};

const CONTROL: [&str; 1] = ["--allow-engine-control"];

#[tokio::test]
async fn only_routes_that_an_engine_lists_as_harmless_are_forwarded() {
    let (gateway, stubs) = fleet(1, &[]).await;
    for path in ["/is_sleeping", "/weight_info", "/v1/list_loras"] {
        stubs[0].page(path, 200, json!({}));
        assert_eq!(gateway.get(path).await.status, 200, "{path}");
    }
    for path in ["/metrics", "/%6detrics", "/kv_event_sources", "/docs", "/v1/videos"] {
        assert_eq!(gateway.get(path).await.error(), (403, "route_not_allowed".into()), "{path}");
    }
    for path in ["/v2/apply_patch", "/invocations", "/vertex_generate", "/predict", "/configure_logging", "/freeze_gc"]
    {
        let reply = gateway.post(path, &json!({})).await;
        assert!(reply.status == 403 && reply.json().to_string().contains("--allowed-routes"), "{path}");
    }
    for (method, path) in [(Method::GET, "/generate"), (Method::PATCH, "/v1/chat/completions")] {
        assert_eq!(Reply::of(gateway.request(method, path)).await.status, 405, "{path}");
    }
    assert!(stubs[0].posts().is_empty());
}

#[tokio::test]
async fn allowed_routes_add_to_those_and_a_wildcard_opens_no_control_route() {
    let (gateway, stubs) = fleet(1, &["--allowed-routes", "/invocations,/v2/*,/v1/videos"]).await;
    for (path, status) in
        [("/invocations", 200), ("/v2/mine", 200), ("/tokenize", 200), ("/v2/shutdown", 403), ("/v3/a", 403)]
    {
        assert_eq!(gateway.post(path, &json!({})).await.status, status, "{path}");
    }
    stubs[0].page("/v1/videos", 200, json!({}));
    assert_eq!(gateway.get("/v1/videos").await.status, 200);
}

#[tokio::test]
async fn a_control_request_reaches_every_engine_once_or_fails() {
    let (gateway, stubs) = fleet(3, &[CONTROL[0], "--intra-node-data-parallel-size", "2"]).await;
    let update = async || gateway.post("/update_weights_from_disk?a=b", &json!({"model_path": "step-2"})).await;
    update().await.served_by();
    for stub in &stubs {
        let seen: Vec<_> = stub.posts().iter().map(|seen| (seen.target.clone(), seen.json())).collect();
        assert_eq!(seen, [("/update_weights_from_disk?a=b".into(), json!({"model_path": "step-2"}))]);
        stub.page("/start_profile", 200, json!({}));
    }
    assert_eq!(gateway.get("/start_profile").await.status, 200);
    assert!(stubs.iter().all(|stub| stub.seen().iter().any(|seen| seen.target == "/start_profile")));

    stubs[2].on_post(async |call: Call| call.reply(200, &json!({"success": false})).await);
    assert_eq!(update().await.error(), (502, "engine_control_failed".into()));
    stubs[2].stop().await;
    gateway.metric_reaches("pointsman_worker_healthy", 4.0).await;
    let reply = update().await;
    assert!(reply.status == 502 && reply.json().to_string().contains(&stubs[2].url()), "{reply:?}");

    stubs[2].resume();
    stubs.iter().for_each(|stub| stub.fail_with(400));
    assert_eq!(update().await.error(), (400, "from_worker".into()));
}

#[tokio::test]
async fn a_control_request_runs_to_its_end_when_its_client_leaves() {
    let (gateway, stubs) = fleet(2, &[CONTROL[0], "--broadcast-concurrency", "1"]).await;
    let gate = std::sync::Arc::new(tokio::sync::Semaphore::new(0));
    for stub in &stubs {
        let gate = gate.clone();
        stub.on_post(move |call| {
            let gate = gate.clone();
            async move {
                _ = gate.acquire().await;
                call.complete().await
            }
        });
    }
    let reached = || stubs.iter().filter(|stub| !stub.posts().is_empty()).count();
    let client = gateway.dial("POST /pause HTTP/1.1\r\nhost: a\r\ncontent-length: 0\r\n\r\n").await;
    eventually("the first engine has it", async || reached() == 1).await;
    drop(client);
    gateway.metric_reaches("pointsman_active_requests", 0.0).await;
    gate.close();
    eventually("both have it", async || reached() == 2).await;
}

#[tokio::test]
async fn among_several_models_a_control_request_must_name_its_own() {
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await, Stub::start("other").await];
    let gateway = Gateway::over(&stubs, &CONTROL).await;
    assert_eq!(gateway.post("/update_weights", &json!({})).await.error(), (400, "model_required".into()));
    gateway.post(&format!("/update_weights?model={MODEL}"), &json!({})).await.served_by();
    assert_eq!(stubs.each_ref().map(|stub| stub.posts().len()), [1, 1, 0]);
}
