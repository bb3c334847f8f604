//! Which routes are asked, how often, and what is shown of the answers.

use super::*;
use crate::commands::pointsman;

const SGLANG: &str = include_str!("../fixtures/gauges/sglang.txt");
const LOADS: &str = include_str!("../fixtures/gauges/loads.json");

#[tokio::test]
async fn each_engine_is_read_where_it_reports_and_asked_nowhere_else_again() {
    let get_load = r#"[{"dp_rank": 0, "num_reqs": 9, "num_waiting_reqs": 2}, {"dp_rank": 1, "num_reqs": 0}]"#;
    let trtllm = "trtllm_num_requests_running 4\ntrtllm_kv_cache_utilization 0.5";
    let engines = [
        Engine::start("vllm", &[("/metrics", include_str!("../fixtures/gauges/vllm.txt"))]).await,
        Engine::start("llamacpp", &[("/metrics", include_str!("../fixtures/gauges/llama.txt"))]).await,
        Engine::start("sglang", &[("/v1/loads", LOADS), ("/metrics", SGLANG)]).await,
        Engine::start("sglang", &[("/get_load", get_load), ("/metrics", SGLANG)]).await,
        Engine::start("sglang", &[("/metrics", SGLANG)]).await,
        Engine::start("tensorrt_llm", &[("/metrics", "[]"), ("/prometheus/metrics", trtllm)]).await,
        Engine::start("Triton", &[("/metrics", include_str!("../fixtures/gauges/triton.txt"))]).await,
        Engine::start("other", &[]).await,
    ];
    let gateway = over(&engines.each_ref(), &[]).await;
    becomes(&gateway, "/gauges/running", json!([0.0, 0.0, 6.0, 7.0, 6.0, 4.0, 7.0, null])).await;
    becomes(&gateway, "/gauges/kv_usage", json!([0.0, null, 0.5, 0.5, 0.5, 0.5, 0.5, null])).await;
    becomes(
        &gateway,
        "/engine",
        json!(["vllm", "llamacpp", "sglang", "sglang", "sglang", "trtllm", "triton", "other"]),
    )
    .await;
    assert_eq!(gateway.metric("pointsman_worker_engine_running").await, 30.0);
    assert_eq!(gateway.series("pointsman_worker_engine_kv_usage").await.len(), 6);

    eventually("the lack is logged", async || gateway.logged("the engine reports no load").len() == 1).await;
    engines[4].polled("/metrics").await;
    engines[5].polled("/prometheus/metrics").await;
    assert_eq!([engines[2].asked("/metrics"), engines[4].asked("/v1/loads"), engines[5].asked("/metrics")], [0, 1, 1]);
    assert!(engines[7].asked("/metrics") < engines[0].asked("/metrics"));
    assert!(engines[0].seen().iter().any(|seen| seen.target == "/metrics" && seen.reuses > 0));
}

#[tokio::test]
async fn a_report_expires_while_the_worker_stays_healthy_and_polls_resume() {
    let engine = Engine::vllm(&[(3, 1, 0.5)]).await;
    let gateway = over(&[&engine], &[]).await;
    becomes(&gateway, "/gauges/external", json!([4.0])).await;
    engine.serve("/metrics", 500, "");
    becomes(&gateway, "/gauges", json!([null])).await;
    assert!(gateway.series("pointsman_worker_external_requests").await.is_empty());
    assert_eq!(listed(&gateway, "/status").await, json!(["ready"]));
    assert_eq!(gateway.logged("the engine's load cannot be read").len(), 1);
    engine.serve("/metrics", 200, vllm_page(&[(1, 0, 0.5)]));
    becomes(&gateway, "/gauges/external", json!([1.0])).await;
}

#[tokio::test]
async fn with_monitoring_off_only_probes_are_sent() {
    let engine = Engine::vllm(&[(3, 1, 0.5)]).await;
    let _gateway = over(&[&engine], &["--disable-load-monitoring", "--health-check-interval-secs", "0.1"]).await;
    engine.polled("/health").await;
    assert_eq!(engine.asked("/metrics"), 0);
}

#[tokio::test]
async fn the_workers_command_shows_what_was_found() {
    let engine = Engine::vllm(&[(3, 1, 0.5), (0, 0, 0.0)]).await;
    engine.serve("/v1/models", 200, json!({"data": [{"id": MODEL}, {"id": "lora", "parent": MODEL}]}));
    let usage = json!({"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 25}}});
    engine.on_post(move |call| {
        let usage = usage.clone();
        async move { call.reply(200, &usage).await }
    });
    let odd = Engine::start("a\u{1b}[31m", &[]).await;
    odd.serve("/v1/models", 200, json!({"data": [{"id": "odd", "owned_by": "a\u{1b}[31m"}]}));
    let gateway = over(&[&engine, &odd], &["--dp-aware", "--admin-api-key", "key"]).await;
    let key = ["workers", "--admin-api-key", "key"];
    let rows = async || -> Vec<String> {
        let ran = gateway.typed(&key).await;
        ran.ok().lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    };
    let busy = format!("{}@0 regular vllm {MODEL} +1 2 ready estimate 0 3 1 4 50% - - 8000* 2000000* -", engine.url());
    eventually(&busy, async || rows().await.contains(&busy)).await;
    gateway.post(crate::support::CHAT, &crate::support::chat("hello")).await;
    let idle =
        format!("{}@1 regular vllm {MODEL} +1 2 ready estimate 0 0 0 0 0% 0% 25% 8000* 2000000* -", engine.url());
    eventually(&idle, async || rows().await.contains(&idle)).await;
    assert!(rows().await.contains(&format!(
        "{} regular a\\u{{1b}}[31m odd 1 ready estimate 0 - - - - - - 8000* 2000000* -",
        odd.url()
    )));

    assert_eq!(gateway.typed(&[&key[..], &["--json"]].concat()).await.json()["total"], 3);
    gateway.typed(&["workers"]).await.fails_with("--admin-api-key");
    pointsman(&["workers", "--admin-url", &odd.url()]).await.fails_with("check --admin-url");
}
