//! Requests that wait: for a model to have a worker, and without falling silent.

use http::Method;
use serde_json::json;

use super::{QUICK_PROBES, Reading, with};
use crate::support::{CHAT, Config, Gateway, MODEL, Reply, Stub, chat, eventually, fleet, streamed_chat};

const WAITING: &str = "pointsman_model_waiting_requests";

fn ask(model: &str) -> serde_json::Value {
    with(chat("Anyone there?"), json!({"model": model}))
}

#[tokio::test]
async fn a_model_that_has_lost_its_workers_is_known_until_it_is_forgotten_and_its_requests_wait() {
    let (stubs, folder) = ([Stub::start(MODEL).await, Stub::start("night").await], tempfile::tempdir().unwrap());
    let start = async |wait| {
        Gateway::over(&stubs[..1], &["--state-dir", folder.path().to_str().unwrap(), "--worker-wait-secs", wait]).await
    };
    let add = format!("POST /add_worker?url={}", stubs[1].url());
    let remove = add.replace("add_", "remove_");
    let gateway = start("600").await;
    gateway.manage(&add).await;
    gateway.post(CHAT, &ask("night")).await.served_by();
    gateway.manage(&remove).await;
    let waiting = tokio::spawn(Reply::of(gateway.chat(&ask("night"))));
    gateway.metric_reaches(&format!(r#"{WAITING}{{model="night"}}"#), 1.0).await;
    assert_eq!(gateway.metric(r#"pointsman_model_active_requests{model="night"}"#).await, 1.0);
    assert_eq!(gateway.metric(r#"pointsman_model_workers{model="night"}"#).await, 0.0);
    assert_eq!(gateway.post(CHAT, &ask("never")).await.status, 404);
    gateway.manage(&add).await;
    assert_eq!(waiting.await.unwrap().served_by(), stubs[1].port);
    gateway.manage(&remove).await;
    gateway.idle().await;
    drop(gateway);

    let gateway = start("0.1").await;
    assert_eq!(gateway.post(CHAT, &ask("night")).await.error(), (503, "no_healthy_worker".into()));
    assert_eq!(gateway.get("/v1/models").await.json()["data"][1]["id"], "night");
    assert_eq!(gateway.manage(&format!("DELETE /admin/models/{MODEL}")).await.status, 409);
    assert_eq!(gateway.manage("DELETE /admin/models/night").await.status, 200);
    assert_eq!(gateway.post(CHAT, &ask("night")).await.status, 404);
}

#[tokio::test]
async fn a_model_whose_engine_starts_later_than_the_gateway_is_known_from_the_last_run() {
    let (stubs, folder) = ([Stub::start(MODEL).await, Stub::start("late").await], tempfile::tempdir().unwrap());
    let flags = ["--state-dir", folder.path().to_str().unwrap(), "--worker-wait-secs", "0"];
    let gateway = Gateway::over(&stubs, &flags).await;
    let is_kept =
        async || std::fs::read_to_string(folder.path().join("state.json")).is_ok_and(|text| text.contains("late"));
    eventually("the models are kept", is_kept).await;
    drop(gateway);

    stubs[1].stop().await;
    let gateway = Gateway::start(&[&flags[..], &["--worker-urls", &stubs[0].url(), &stubs[1].url()]].concat()).await;
    gateway.metric_reaches("pointsman_worker_healthy", 1.0).await;
    assert_eq!(gateway.post(CHAT, &ask("late")).await.error(), (503, "no_healthy_worker".into()));
    drop(gateway);
    assert_eq!(Gateway::over(&stubs[..1], &flags).await.post(CHAT, &ask("late")).await.status, 404);
}

#[tokio::test]
async fn a_gateway_with_no_worker_is_ready_for_its_named_models_and_their_filters_bind_the_first_worker() {
    let filter = "filters = [{filter = 'match_label', settings = {header = 'x-zone', label = 'zone'}}]";
    let config =
        Config::new(format!("[[models]]\nname = 'tuned'\nwait_secs = 600\n[[policies]]\nmodel = 'base'\n{filter}\n"));
    let gateway = Gateway::start(&["--config", &config.path(), "--worker-wait-secs", "0"]).await;
    assert_eq!((gateway.get("/readiness").await.status, gateway.metric(WAITING).await), (200, 0.0));
    let waiting = tokio::spawn(Reply::of(gateway.chat(&ask("tuned")).header("x-zone", "eu")));
    let plain = tokio::spawn(Reply::of(gateway.chat(&ask("tuned"))));
    gateway.metric_reaches(WAITING, 2.0).await;
    let stub = Stub::start("base").await;
    stub.page("/v1/models", 200, json!({"data": [{"id": "base"}, {"id": "tuned", "parent": "base"}]}));
    gateway.manage_with("POST /workers", json!({"url": stub.url(), "labels": {"zone": "us"}})).await;
    assert_eq!(plain.await.unwrap().served_by(), stub.port);
    assert_eq!(waiting.await.unwrap().error(), (503, "filtered_out".into()));
}

#[tokio::test]
async fn a_request_outlasts_the_restart_or_the_drain_of_the_only_worker_that_may_serve_it() {
    let by_zone = ["--filter", "match_label", "--filter-set", "header=x-zone", "--filter-set", "label=zone"];
    let (gateway, stubs) = fleet(1, &[&QUICK_PROBES[..], &by_zone, &["--worker-wait-secs", "600"]].concat()).await;
    stubs[0].stop().await;
    let waiting = tokio::spawn(Reply::of(gateway.chat(&chat("a"))));
    gateway.metric_reaches("pointsman_held_requests", 1.0).await;
    stubs[0].resume();
    waiting.await.unwrap().served_by();

    let other = Stub::start(MODEL).await;
    gateway.manage_with("POST /workers", json!({"url": other.url()})).await;
    gateway.patch(&stubs[0], json!({"labels": {"zone": "eu"}, "draining": true})).await;
    let waiting = tokio::spawn(Reply::of(gateway.chat(&chat("a")).header("x-zone", "eu")));
    gateway.metric_reaches("pointsman_held_requests", 1.0).await;
    gateway.patch(&other, json!({"draining": true})).await;
    assert_eq!(gateway.get("/readiness").await.status, 200);
    gateway.patch(&stubs[0], json!({"draining": false})).await;
    assert_eq!(waiting.await.unwrap().served_by(), stubs[0].port);
}

#[tokio::test]
async fn a_held_stream_gets_keepalives_and_then_its_reply_or_its_apis_error_event() {
    let (gateway, stubs) = fleet(1, &["--sse-keepalive-secs", "0.05", "--worker-wait-secs", "600"]).await;
    stubs[0].on_post(|call| async { call.reply(400, &json!({"error": {"message": "too hot"}})).await });
    for (path, keepalive, error) in [
        (CHAT, ": ping\n\n", "data: {\"error\":{\"message\":\"too hot\""),
        ("/v1/messages", "event: ping\n", "event: error\ndata: {\"type\":\"error\""),
        ("/v1/responses", ": ping\n\n", "event: response.failed\ndata: {\"error\":{\"message\":\"too hot\""),
        ("/generate", "\n", "data: {\"error\":"),
    ] {
        gateway.patch(&stubs[0], json!({"draining": true})).await;
        let mut reading = Reading::of(gateway.request(Method::POST, path).json(&streamed_chat("a"))).await;
        assert_eq!(reading.response.headers()["x-accel-buffering"], "no");
        reading.until(keepalive, 2).await;
        gateway.patch(&stubs[0], json!({"draining": false})).await;
        assert!(reading.finish().await && reading.text.contains(error), "{}", reading.text);
    }
    gateway.idle().await;
    let statuses = gateway.series("pointsman_requests_total").await;
    assert_eq!(statuses.iter().filter(|(series, count)| series.contains("400") && *count == 1.0).count(), 4);
}

#[tokio::test]
async fn a_keepalive_never_splits_an_event_and_a_client_that_leaves_its_wait_frees_all() {
    let (gateway, stubs) = fleet(1, &["--sse-keepalive-secs", "0.02", "--worker-wait-secs", "600"]).await;
    stubs[0].on_post(async |mut call| {
        call.start_stream().await;
        call.chunk("data: {\"choices\":").await;
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        call.chunk("[]}\n\n").await;
        call.abandoned().await
    });
    let mut reading = Reading::of(gateway.chat(&streamed_chat("a"))).await;
    reading.until("data: {\"choices\":[]}\n\n: ping\n\n", 1).await;

    gateway.patch(&stubs[0], json!({"draining": true})).await;
    drop((Reading::of(gateway.chat(&streamed_chat("a"))).await, reading));
    gateway.idle().await;
    let left = r#"pointsman_requests_total{route="chat",status="499"}"#;
    eventually("both have left", async || gateway.counted(left).await == 2.0).await;
}
