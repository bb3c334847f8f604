//! What policies make of the reports.

use futures_util::future::join_all;

use super::*;
use crate::support::{CHAT, Reply, chat, streamed_chat};

#[tokio::test]
async fn the_default_policy_avoids_a_worker_that_others_have_loaded_or_whose_memory_is_full() {
    let engines =
        [Engine::vllm(&[(8, 4, 0.3)]).await, Engine::vllm(&[(0, 0, 0.99)]).await, Engine::vllm(&[(0, 0, 0.1)]).await];
    let gateway = over(&engines.each_ref(), &[]).await;
    becomes(&gateway, "/gauges/external", json!([12.0, 0.0, 0.0])).await;
    for number in 0..12 {
        assert_eq!(gateway.post(CHAT, &chat(&format!("{number}"))).await.served_by(), engines[2].port);
    }
}

#[tokio::test]
async fn a_burst_between_polls_spreads_and_is_not_counted_twice() {
    let engines = [Engine::vllm(&[(4, 0, 0.1)]).await, Engine::vllm(&[(0, 0, 0.1)]).await];
    for engine in &engines {
        engine.on_post(async |mut call: Call| {
            call.start_stream().await;
            call.token("a").await;
            call.abandoned().await
        });
    }
    // Seldom enough that the burst is not taken to be what the unchanged pages report.
    let gateway = over(&engines.each_ref(), &["--load-monitor-interval", "1"]).await;
    becomes(&gateway, "/gauges/external", json!([4.0, 0.0])).await;
    let _streams = join_all((0..24).map(|number| gateway.chat(&streamed_chat(&format!("{number}"))).send())).await;
    let sent = engines.each_ref().map(|engine| engine.posts().len() as u32);
    assert!((9..=13).contains(&sent[0]) && sent[0] + sent[1] == 24, "{sent:?}");

    engines[0].serve("/metrics", 200, vllm_page(&[(sent[0] + 5, 0, 0.1)]));
    engines[1].serve("/metrics", 200, vllm_page(&[(sent[1] - 2, 2, 0.1)]));
    becomes(&gateway, "/gauges/waiting", json!([0.0, 2.0])).await;
    becomes(&gateway, "/gauges/external", json!([5.0, 0.0])).await;
}

#[tokio::test]
async fn a_policy_reads_the_gauges_and_where_its_adapter_is_loaded() {
    let loaded = "vllm:lora_requests_info{max_lora=\"1\",running_lora_adapters=\"sql\"} 1.7e9\n";
    let engines = [
        Engine::start("vllm", &[("/metrics", &(vllm_page(&[(3, 1, 0.5)]) + loaded))]).await,
        Engine::vllm(&[(0, 0, 0.0)]).await,
        Engine::start("sglang", &[]).await,
    ];
    for engine in &engines {
        engine.serve("/v1/models", 200, json!({"data": [{"id": MODEL}, {"id": "sql", "parent": MODEL}]}));
    }
    let gateway =
        over(&engines.each_ref(), &["--policy", concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guests/scripted.wasm")])
            .await;
    becomes(&gateway, "/gauges/running", json!([3.0, 0.0, null])).await;
    let report = async |body: Value| -> Value {
        let reply = Reply::of(gateway.chat(&body).header("x-script", "report")).await;
        serde_json::from_str(reply.json()["error"]["message"].as_str().unwrap()).unwrap()
    };
    let seen = report(json!({"model": MODEL})).await;
    assert_eq!(seen["gauge"], json!([0.5, 0.0, -1.0]));
    assert_eq!(seen["gauges"], json!([[3.0, 0.0, -1.0], [1.0, 0.0, -1.0], [4.0, 0.0, -1.0], [-1.0, -1.0, -1.0]]));
    assert_eq!(seen["adapter_loaded"], json!([false, false, false]));
    for body in [json!({"model": "sql"}), json!({"model": MODEL, "lora_path": "sql"})] {
        assert_eq!(report(body).await["adapter_loaded"], json!([true, false, true]));
    }
}
