//! What the gateway keeps for policies: the prefix index, token estimates and client sessions.

use std::sync::atomic::{AtomicUsize, Ordering};

use http::Method;
use serde_json::{Value, json};

use crate::support::{CHAT, Call, Gateway, MODEL, Reply, Stub, chat, eventually, fleet};

/// Sends a request, and returns the record of its last decision.
async fn decided(gateway: &Gateway, path: &str, body: impl ToString) -> Value {
    static NUMBER: AtomicUsize = AtomicUsize::new(0);
    let id = NUMBER.fetch_add(1, Ordering::Relaxed).to_string();
    let reply = Reply::of(gateway.request(Method::POST, path).header("x-request-id", &id).body(body.to_string())).await;
    assert_eq!(reply.status, 200, "{reply:?}");
    gateway.decisions(&id).await.pop().unwrap()
}

async fn cached(gateway: &Gateway, path: &str, body: impl ToString) -> u64 {
    decided(gateway, path, body).await["candidates"][0]["cached_tokens"].as_u64().unwrap()
}

fn report_usage(stub: &Stub, prompt: u64, cached: u64) {
    let usage = json!({"prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}});
    stub.on_post(move |call| {
        let body = json!({"usage": usage});
        async move { call.reply(200, &body).await }
    });
}

#[tokio::test]
async fn a_later_turn_finds_the_earlier_one_however_it_is_escaped() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let mut body = chat(&"café/".repeat(1000));
    assert_eq!(cached(&gateway, CHAT, &body).await, 0);
    let respelled = body.to_string().replace('é', "\\u00E9").replace('/', "\\/").replace(':', " : ");
    assert_eq!(cached(&gateway, CHAT, respelled).await, 1500);
    body["messages"].as_array_mut().unwrap().push(json!({"role": "user", "content": "more".repeat(1000)}));
    let found = cached(&gateway, CHAT, &body).await;
    assert!((1450..=1500).contains(&found), "{found}");
}

#[tokio::test]
async fn models_adapters_and_salts_keep_prefixes_apart() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].page("/v1/models", 200, json!({"data": [{"id": MODEL}, {"id": "lora", "parent": MODEL}]}));
    let ids: Vec<u32> = (0..100).collect();
    let variants = [("model", MODEL), ("model", "lora"), ("cache_salt", "a"), ("cache_salt", "b"), ("lora_path", "x")];
    for expected in [0, 100] {
        for (key, value) in variants {
            assert_eq!(cached(&gateway, "/generate", json!({"input_ids": ids, key: value})).await, expected, "{key}");
        }
    }
    assert_eq!(cached(&gateway, "/generate", json!({"input_ids": ids[..70]})).await, 64);
}

#[tokio::test]
async fn a_restarted_worker_has_nothing_cached() {
    let (gateway, stubs) = fleet(1, &["--health-check-interval-secs", "0.05"]).await;
    let body = chat(&"word".repeat(500));
    cached(&gateway, CHAT, &body).await;
    assert_eq!(cached(&gateway, CHAT, &body).await, 500);
    stubs[0].stop().await;
    gateway.metric_reaches("pointsman_worker_healthy", 0.0).await;
    stubs[0].resume();
    gateway.all_healthy().await;
    assert_eq!(cached(&gateway, CHAT, &body).await, 0);
}

#[tokio::test]
async fn old_prefixes_go_when_the_worker_or_the_index_is_full() {
    for flags in [["--worker-cache-tokens", "50000"], ["--prefix-index-size", "16KiB"]] {
        let (gateway, _stubs) = fleet(1, &flags).await;
        let body = |number: usize| chat(&format!("{number:04}").repeat(5000));
        for number in 0..30 {
            cached(&gateway, CHAT, body(number)).await;
        }
        assert_eq!([cached(&gateway, CHAT, body(27)).await, cached(&gateway, CHAT, body(1)).await], [5000, 0]);
        assert!(flags[1] != "16KiB" || gateway.metric("pointsman_prefix_index_bytes").await <= 16384.0);
    }
}

#[tokio::test]
async fn the_length_of_a_token_is_learned_from_usage() {
    let (gateway, stubs) = fleet(1, &[]).await;
    report_usage(&stubs[0], 2000, 0);
    let estimate = async |text: &str| decided(&gateway, CHAT, chat(text)).await["prompt_tokens"].as_u64().unwrap();
    assert_eq!(estimate(&"a".repeat(4000)).await, 1000);
    let learned = estimate(&"b".repeat(8000)).await;
    assert!((3900..=4000).contains(&learned), "{learned}");
}

#[tokio::test]
async fn an_unstreamed_prefill_ends_by_estimate_while_its_request_runs_on() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].on_post(Call::abandoned);
    let client = tokio::spawn(gateway.chat(&chat(&"word".repeat(800))).send());
    gateway.metric_reaches("pointsman_worker_active_tokens", 800.0).await;
    gateway.metric_reaches("pointsman_worker_prefill_tokens", 0.0).await;
    assert_eq!(gateway.metric("pointsman_worker_in_flight").await, 1.0);
    client.abort();
    gateway.idle().await;
}

#[tokio::test]
async fn hits_that_the_engine_does_not_report_are_warned_of() {
    for reported in [1000, 0] {
        let (gateway, stubs) = fleet(1, &[]).await;
        report_usage(&stubs[0], 1000, reported);
        for _ in 0..20 {
            cached(&gateway, CHAT, chat(&"word".repeat(1000))).await;
        }
        assert_eq!(gateway.metric("pointsman_worker_predicted_cached_tokens_total").await, 19_000.0);
        assert_eq!(gateway.metric("pointsman_worker_reported_cached_tokens_total").await, 20.0 * reported as f64);
        let warnings = || gateway.logged("predicted and reported cached tokens diverge").len();
        eventually("only the gap is warned of", async || warnings() == usize::from(reported == 0)).await;
    }
}

#[tokio::test]
async fn a_session_stays_home_under_each_of_its_names_until_it_is_finished() {
    let (gateway, _stubs) = fleet(3, &["--policy", "sticky_least_loaded"]).await;
    let mut homes = Vec::new();
    for request in [
        gateway.chat(&chat("1")).header("x-session-id", "s 1"),
        gateway.chat(&chat("2")).header("x-smg-routing-key", "s 1"),
        gateway.chat(&json!({"session_params": {"session_id": "s 1"}})),
        gateway.chat(&json!({"session_id": "s 1"})),
    ] {
        homes.push(Reply::of(request).await.served_by());
    }
    assert_eq!(homes, [homes[0]; 4]);
    let not_a_session = gateway.chat(&chat("3")).bearer_auth("key").header("x-request-id", "id");
    assert_ne!(Reply::of(not_a_session).await.served_by(), homes[0]);
    assert_eq!(gateway.metric("pointsman_worker_sessions").await, 1.0);

    let finished = gateway.post("/finish_session?session_id=s%201", &json!({})).await;
    assert_eq!(finished.json(), json!({"status": "ok", "session_id": "s 1"}));
    assert_eq!(gateway.metric("pointsman_worker_sessions").await, 0.0);
    assert_eq!(gateway.post("/finish_session?session_id=unknown", &json!({})).await.status, 200);
    assert_eq!(gateway.post("/finish_session", &json!({})).await.status, 400);
}

#[tokio::test]
async fn sessions_are_bounded_and_expire() {
    for (flags, left) in [(["--max-sessions", "2"], 2.0), (["--session-idle-secs", "0.05"], 0.0)] {
        let (gateway, _stubs) = fleet(2, &flags).await;
        for session in 0..5 {
            gateway.post(CHAT, &json!({"session_id": session.to_string()})).await.served_by();
        }
        gateway.metric_reaches("pointsman_sessions", left).await;
        assert_eq!(gateway.metric("pointsman_worker_sessions").await, left);
    }
}
