//! What the figures in an engine's replies mean.

use serde_json::{Value, json};

use super::sglang_with;
use crate::support::{CHAT, Gateway, MODEL, Stub, chat, fleet};

fn report(stub: &Stub, usage: Value) {
    stub.on_post(move |call| {
        let body = json!({"usage": usage});
        async move { call.reply(200, &body).await }
    });
}

async fn decision(gateway: &Gateway, path: &str, body: &Value) -> Value {
    let reply = gateway.post(path, body).await;
    gateway.decisions(reply.header("x-request-id")).await.remove(0)
}

#[tokio::test]
async fn sglangs_zero_or_silence_is_a_miss_only_when_it_reports_its_cache() {
    let beside_images =
        json!({"prompt_tokens": 900, "prompt_tokens_details": {"cached_tokens": 0, "image_tokens": 64}});
    for (reports, path, usage, counted) in [
        (false, CHAT, beside_images.clone(), 0.0),
        (true, CHAT, beside_images, 900.0),
        (false, "/v1/messages", json!({"input_tokens": 900}), 0.0),
        (true, "/v1/messages", json!({"input_tokens": 900}), 900.0),
    ] {
        let stubs = [sglang_with(json!({"enable_cache_report": reports})).await];
        report(&stubs[0], usage);
        let gateway = Gateway::over(&stubs, &[]).await;
        gateway.post(path, &chat("a")).await;
        assert_eq!(gateway.metric("pointsman_worker_prompt_tokens_total").await, counted, "{reports} {path}");
    }
}

#[tokio::test]
async fn a_picture_or_a_sound_has_a_weight_that_is_learned_and_its_bytes_have_none() {
    let blob = "QUJD".repeat(100_000);
    let (gateway, stubs) = fleet(1, &[]).await;
    for (path, part, tokens) in [
        (CHAT, json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{blob}")}}), 3000),
        ("/v1/messages", json!({"type": "image", "source": {"type": "url", "url": "http://a.invalid/1"}}), 3000),
        (CHAT, json!({"type": "input_audio", "input_audio": {"data": blob, "format": "wav"}}), 150),
    ] {
        let body = json!({"model": MODEL, "messages": [{"role": "user", "content": [part]}]});
        report(&stubs[0], json!({"prompt_tokens": tokens}));
        let mut estimates = Vec::new();
        for _ in 0..30 {
            estimates.push(decision(&gateway, path, &body).await["prompt_tokens"].as_i64().unwrap());
        }
        assert!((100..5000).contains(&estimates[0]) && (estimates[29] - tokens).abs() < tokens / 5, "{estimates:?}");
    }
    assert!(decision(&gateway, CHAT, &chat(&"a".repeat(4000))).await["prompt_tokens"].as_i64().unwrap() < 1200);
}
