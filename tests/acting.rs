//! Rules that do more than choose a worker. The scripted filter reads `x-filter-script`, and the policy `x-script`.

mod counters;
mod edits;
mod redirects;
mod tools;

use reqwest::RequestBuilder;
use serde_json::json;

use crate::support::{CHAT, Gateway, MODEL, Reply, SCRIPTED_PATH, Stub, chat, eventually, fleet};

pub const FILTER_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guests/scripted_filter.wasm");
pub const SCRIPTED: [&str; 4] = ["--filter", FILTER_PATH, "--policy", SCRIPTED_PATH];

impl Gateway {
    fn filtered(&self, script: &str) -> RequestBuilder {
        self.chat(&chat("hello")).header("x-filter-script", script)
    }
}

#[tokio::test]
async fn a_rule_reads_the_media_the_context_lengths_and_a_named_metric() {
    let stubs = [Stub::start(MODEL).await];
    stubs[0].on_get(async |mut call| match call.seen.target.as_str() {
        "/metrics" => {
            let page = "vllm:num_requests_running 0\nheat{gpu=\"0\"} 60\nheat{gpu=\"1\"} 70\n";
            call.write(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{page}", page.len())).await;
            call
        }
        "/v1/models" => {
            call.reply(200, &json!({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": 99}]})).await
        }
        "/health" => call.reply(200, &json!({})).await,
        _ => call.reply(404, &json!({})).await,
    });
    let gateway = Gateway::over(&stubs, &["--filter", FILTER_PATH, "--engine-metric", r#"hot=heat{gpu="1"}"#]).await;
    let image = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}});
    let sound = json!({"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}});
    let body = json!({"model": MODEL, "messages": [{"role": "user", "content": [image, sound, image]}]});
    let read = async || {
        let reply = Reply::of(gateway.chat(&body).header("x-filter-script", "inputs hot")).await.json();
        serde_json::from_str::<serde_json::Value>(reply["error"]["message"].as_str().unwrap()).unwrap()
    };
    eventually("the metric is read", async || read().await["gauge"] == json!([70.0])).await;
    assert_eq!(read().await, json!({"media": [2.0, 1.0, 0.0], "context": [99.0], "gauge": [70.0]}));
}

#[tokio::test]
async fn a_rules_metric_counts_a_request_once_keeps_its_labels_as_text_and_outlasts_a_push() {
    let (gateway, stubs) = fleet(2, &SCRIPTED).await;
    stubs[0].fail_with(503);
    let send = async |user: &str| {
        let request = gateway.filtered("metric seen; gauge level 7; wait 20").header("x-script", "route 0");
        Reply::of(request.header("x-user", user)).await.served_by()
    };
    send("a\"} 9").await;
    gateway.typed(&["filter", "push", FILTER_PATH, "--set", "text=again"]).await.ok();
    send("a\"} 9").await;
    let series = r#"pointsman_rule_seen_total{rule="scripted_filter",user="a\"} 9"}"#;
    assert_eq!(gateway.series("pointsman_rule_seen_total").await, [(series.to_owned(), 2.0)]);
    assert_eq!(gateway.metric("pointsman_rule_level").await, 7.0);

    let refused = Reply::of(gateway.filtered("metric Bad-Name")).await;
    assert_eq!(refused.error(), (503, "filter_failed".into()));
    assert_eq!(gateway.post(CHAT, &chat("a")).await.status, 200);
}
