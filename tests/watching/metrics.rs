//! `/metrics` and the Grafana dashboard, as Prometheus sees them.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Call, Gateway, MODEL, Reply, SCRIPTED_PATH, Stub, chat, eventually, setting, streamed_chat};

const ALERTS: &str = include_str!("../../deploy/alerts.yaml");

/// Of a gateway that has seen a stream, a failed try, a fault and an engine's report.
async fn exposition() -> String {
    let stubs = [Stub::start(MODEL).await];
    stubs[0].page("/v1/loads", 200, serde_json::from_str(include_str!("../fixtures/gauges/loads.json")).unwrap());
    let flags = ["--policy", SCRIPTED_PATH, "--policy-set", "text=a \"branch\" \\ {b}", "--filter", "fair_share"];
    let flags = [&flags[..], &["--filter", "rate_limit", "--filter-set", "tokens_per_day=1000"]].concat();
    let gateway = Gateway::over(&stubs, &flags).await;
    stubs[0].on_post(|mut call: Call| async {
        call.start_stream().await;
        call.token("a").await;
        call.end_stream().await
    });
    Reply::of(gateway.chat(&streamed_chat("hello")).header("x-tenant-id", "blue")).await;
    stubs[0].fail_with(500);
    Reply::of(gateway.chat(&chat("hello")).header("x-script", "panic")).await;
    eventually("a report", async || !gateway.series("pointsman_worker_engine_kv_usage").await.is_empty()).await;
    gateway.idle().await;
    String::from_utf8(gateway.manage("GET /metrics").await.body.into()).unwrap()
}

fn grafana_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(include_str!("../../deploy/grafana.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.chain(dashboard["annotations"]["list"].as_array().unwrap());
    queries
        .map(|query| query["expr"].as_str().unwrap().replace("$__rate_interval", "1m").replace("$job", ".*"))
        .collect()
}

#[tokio::test]
async fn grafana_and_the_alerts_ask_only_for_metrics_that_exist() {
    let (text, queries) = (exposition().await, grafana_queries());
    let words =
        queries.iter().map(String::as_str).chain([ALERTS]).flat_map(|query| query.split(['(', ')', '{', '[', ' ']));
    let names: Vec<_> = words.filter(|word| word.starts_with("pointsman_")).collect();
    assert!(names.len() > 20);
    for name in names {
        assert!(text.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
    }
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_the_metrics_and_the_queries() {
    let rules: Vec<_> = grafana_queries().iter().map(|query| json!({"record": "r", "expr": query})).collect();
    let rules = json!({"groups": [{"name": "grafana", "rules": rules}]}).to_string();
    for (text, check) in [
        (ALERTS.to_owned(), &["rules", "/dev/stdin"][..]),
        (exposition().await, &["metrics"][..]),
        (rules, &["rules", "--lint=none", "/dev/stdin"]),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut promtool = Command::new(setting("POINTSMAN_TEST_PROMTOOL"));
        let output = promtool.arg("check").args(check).stdin(file.reopen().unwrap()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
#[ignore = "needs promtool"]
fn the_alerts_fire_for_what_probes_miss_and_not_for_a_drained_worker() {
    let mut promtool = Command::new(setting("POINTSMAN_TEST_PROMTOOL"));
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/watching/alerts.yaml");
    let output = promtool.args(["test", "rules", tests]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
