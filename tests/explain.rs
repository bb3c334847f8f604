//! Every decision can be explained: in the debug log, on the admin port and in the metrics.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};

use crate::support::{Call, Gateway, Reply, chat, eventually, fleet};

async fn ask(gateway: &Gateway, id: &str, path: &str, body: &Value) -> Reply {
    Reply::of(gateway.request(Method::POST, path).header("x-request-id", id).json(body)).await
}

/// The log's rows for one request, once there are as many as it had candidates.
pub async fn rows_of(gateway: &Gateway, id: &str, count: usize) -> Vec<Value> {
    let rows = || gateway.logged("candidate").into_iter().filter(|row| row["request_id"] == id).collect::<Vec<_>>();
    eventually("every candidate has its row", async || rows().len() == count).await;
    for row in rows() {
        for name in ["request_id", "worker_type", "policy", "branch", "worker"] {
            assert!(row[name].is_string(), "{name} is missing from {row}");
        }
        for name in ["in_flight", "prefill_tokens", "active_tokens", "cached_tokens"] {
            assert!(row[name].is_number(), "{name} is missing from {row}");
        }
    }
    rows()
}

#[tokio::test]
async fn each_branch_of_prefix_hash_has_its_rows_and_its_count() {
    let flags =
        "--policy prefix_hash --log-level debug --prefix-hash-balance-abs-threshold 0 --prefix-hash-load-factor 1";
    let (gateway, stubs) = fleet(3, &flags.split(' ').collect::<Vec<_>>()).await;
    ask(&gateway, "no_routing_key", "/generate", &json!({"text": ""})).await.served_by();
    stubs.iter().for_each(|stub| stub.on_post(Call::abandoned));
    let mut pending = Vec::new();
    for id in ["ring_hit", "load_balance_walk"] {
        pending.push(tokio::spawn(gateway.chat(&chat("hot")).header("x-request-id", id).send()));
        gateway.metric_reaches("pointsman_worker_in_flight", pending.len() as f64).await;
    }
    for branch in ["no_routing_key", "ring_hit", "load_balance_walk"] {
        let rows = rows_of(&gateway, branch, 3).await;
        assert!(rows.iter().all(|row| row["branch"] == branch && row["policy"] == "prefix_hash"), "{rows:?}");
        assert_eq!(rows.iter().filter(|row| row["chosen"] == true).count(), 1);
        let series = format!(r#"pointsman_policy_branch_total{{branch="{branch}",policy="prefix_hash"}}"#);
        assert_eq!(gateway.metric(&series).await, 1.0);
    }
    assert!(rows_of(&gateway, "load_balance_walk", 3).await[0]["load_limit"].is_number());
}

#[tokio::test]
async fn every_builtin_writes_whole_rows_and_so_does_the_decode_affinity_branch() {
    let (gateway, _stubs) = fleet(2, &["--log-level", "debug"]).await;
    let listed = Reply::of(gateway.admin(Method::GET, "/admin/policies")).await.json();
    let plain = listed["builtins"].as_array().unwrap().iter().map(|builtin| match builtin["name"].as_str() {
        Some("cel") => json!({"policy": "cel", "settings": {"cost": "worker.in_flight"}}),
        name => json!({"policy": name}),
    });
    let affinity = json!({"policy": "kv_cost", "settings": {"track_prefill_tokens": false}});
    let mut branches = BTreeSet::new();
    for (number, policy) in plain.chain([affinity]).enumerate() {
        assert_eq!(Reply::of(gateway.admin(Method::PUT, "/admin/policy").json(&policy)).await.status, 200);
        ask(&gateway, &number.to_string(), "/generate", &json!({"text": "hello"})).await.served_by();
        for row in rows_of(&gateway, &number.to_string(), 2).await {
            assert_eq!((&row["policy"], &row["worker_type"]), (&policy["policy"], &json!("regular")));
            branches.insert(row["branch"].as_str().unwrap().to_owned());
        }
    }
    assert!(branches.contains("decode_affinity") && !branches.contains("fallback"), "{branches:?}");
}

#[tokio::test]
async fn a_retried_request_shows_its_decisions_oldest_first_at_any_log_level() {
    let (gateway, stubs) = fleet(2, &["--policy", "prefix_hash"]).await;
    let home = gateway.post("/generate", &json!({"text": "a"})).await.served_by();
    let [first, second] = if stubs[0].port == home { [&stubs[0], &stubs[1]] } else { [&stubs[1], &stubs[0]] };
    first.on_post(async |call: Call| call.reply(503, &json!({})).await);
    let reply = ask(&gateway, "a/b c", "/generate", &json!({"text": "a"})).await;
    assert_eq!((reply.served_by(), reply.header("x-request-id")), (second.port, "a/b c"));

    let decisions = gateway.decisions("a%2Fb%20c").await;
    let summary = |decision: &Value| (decision["worker"].clone(), decision["candidates"].as_array().unwrap().len());
    assert_eq!(decisions.iter().map(summary).collect::<Vec<_>>(), [(json!(first.url()), 2), (json!(second.url()), 1)]);
    assert_eq!(decisions[1]["candidates"][0]["in_flight"], 0);
    assert!(gateway.logged("candidate").is_empty());
    assert_eq!(Reply::of(gateway.admin(Method::GET, "/admin/decisions/never")).await.status, 404);
}

#[tokio::test]
async fn the_buffer_of_decisions_is_bounded() {
    let (gateway, _stubs) = fleet(1, &["--policy", "random", "--intra-node-data-parallel-size", "1024"]).await;
    for batch in 0..22 {
        let one = async |n| ask(&gateway, &format!("{batch}-{n}"), "/generate", &json!({})).await.served_by();
        join_all((0..50).map(one)).await;
    }
    assert_eq!([gateway.decisions("0-0").await.len(), gateway.decisions("21-0").await.len()], [0, 1]);
}

#[tokio::test]
async fn nothing_that_a_client_sends_becomes_a_label() {
    let (gateway, _stubs) = fleet(1, &["--allowed-routes", "/marker"]).await;
    ask(&gateway, "marker", "/marker", &json!({"prompt": "marker"})).await.served_by();
    assert_eq!(ask(&gateway, "marker", "/v1/completions", &json!({"model": "marker"})).await.status, 404);
    gateway.idle().await;
    let text = Reply::of(gateway.admin(Method::GET, "/metrics")).await.body;
    assert!(!String::from_utf8_lossy(&text).contains("marker"));
    assert_eq!(gateway.metric(r#"pointsman_requests_total{route="other",status="200"}"#).await, 1.0);
    assert_eq!(gateway.metric(r#"pointsman_requests_total{route="completions",status="404"}"#).await, 1.0);
    assert_eq!(gateway.metric("pointsman_request_duration_seconds_count").await, 2.0);
}
