//! Busy is not dead, and alive is not always useful.

use serde_json::json;

use super::sglang;
use crate::support::{CHAT, Gateway, MODEL, Stub, chat, fleet};

const OFTEN: [&str; 4] = ["--health-check-interval-secs", "0.05", "--worker-startup-check-interval", "0.05"];

async fn all_go_to(gateway: &Gateway, stub: &Stub) {
    for number in 0..6 {
        assert_eq!(gateway.post(CHAT, &chat(&number.to_string())).await.served_by(), stub.port);
    }
}

#[tokio::test]
async fn an_sglang_whose_health_check_waits_for_a_token_is_busy_and_keeps_its_requests() {
    let stubs = [sglang(&[]).await];
    let flags = [&OFTEN[..], &["--health-failure-threshold", "1"]].concat();
    let gateway = Gateway::over(&stubs, &flags).await;
    let stream = gateway.held_stream(&stubs[0]).await;
    stubs[0].on_get(|call| async move {
        match &*call.seen.target {
            "/v1/models" => call.reply(200, &json!({"data": [{"id": MODEL, "owned_by": "sglang"}]})).await,
            "/health" => {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                call.reply(503, &json!({})).await
            }
            _ => call.reply(404, &json!({})).await,
        }
    });
    gateway.worker_shows(&stubs[0], "condition", "busy").await;
    assert_eq!(gateway.get("/readiness").await.status, 200);
    stream.finishes().await;
}

#[tokio::test]
async fn a_pause_that_the_gateway_broadcast_is_no_fault() {
    let stubs = [sglang(&[]).await];
    let gateway = Gateway::over(&stubs, &OFTEN).await;
    gateway.manage("POST /admin/broadcast/pause_generation").await;
    stubs[0].page("/health", 503, json!({}));
    let checks = || stubs[0].seen().iter().filter(|seen| seen.target == "/health").count();
    let before = checks();
    crate::support::eventually("more checks than would mark it down", async || checks() > before + 5).await;
    gateway.worker_shows(&stubs[0], "is_healthy", true).await;
    all_go_to(&gateway, &stubs[0]).await;
    gateway.manage("POST /admin/broadcast/continue_generation").await;
    gateway.worker_shows(&stubs[0], "is_healthy", false).await;
}

#[tokio::test]
async fn an_engine_that_says_it_cannot_serve_is_passed_over_until_it_can() {
    let status = |word| json!({"engines": [{"id": 0, "status": word}]});
    for (route, well, unwell, condition) in [
        ("/is_sleeping", json!({"is_sleeping": false}), json!({"is_sleeping": true}), "asleep"),
        ("/is_paused", json!({"is_paused": false}), json!({"is_paused": true}), "paused"),
        ("/v1/fault_tolerance/status", status("healthy"), status("dead"), "faulted"),
    ] {
        let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
        stubs[0].page(route, 200, well.clone());
        let gateway = Gateway::over(&stubs, &[&OFTEN[..], &["--policy", "round_robin"]].concat()).await;
        stubs[0].page(route, 200, unwell);
        gateway.worker_shows(&stubs[0], "condition", condition).await;
        all_go_to(&gateway, &stubs[1]).await;
        stubs[0].page(route, 200, well);
        gateway.worker_shows(&stubs[0], "condition", "serving").await;
    }
}

#[tokio::test]
async fn sglangs_ranks_count_attention_ranks_and_each_has_a_url_that_can_be_dialled() {
    let stubs = [sglang(&[]).await];
    stubs[0].page("/server_info", 200, json!({"dp_size": 2, "attn_dp_size": 4}));
    let listed = Gateway::over(&stubs, &["--dp-aware"]).await.manage("GET /workers").await.json();
    let workers = listed["workers"].as_array().unwrap();
    assert!(workers.len() == 8 && workers.iter().all(|worker| worker["base_url"] == stubs[0].url()), "{listed}");
}

#[tokio::test]
async fn figures_that_no_reply_has_moved_are_marked_as_defaults() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let estimates = gateway.manage("GET /workers").await.json()["workers"][0]["estimates"].take();
    assert_eq!(estimates["prefill_tokens_per_second"], json!({"value": 8000.0, "is_default": true}));
    assert_eq!(gateway.metric("pointsman_worker_prefill_rate_is_default").await, 1.0);
}
