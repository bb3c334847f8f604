//! A worker that turns away what its peers serve.

use serde_json::json;

use super::{IN_TURN, NO_PROBES, posts};
use crate::support::{CHAT, Call, Gateway, MODEL, Reply, Stub, chat, fleet};

const STAYS_OPEN: [&str; 2] = ["--cb-timeout-duration-secs", "3600"];

#[tokio::test]
async fn a_worker_with_a_wrong_key_or_no_model_loses_its_traffic_and_no_client_notices() {
    for status in [401, 403, 404] {
        let (gateway, stubs) = fleet(3, &[IN_TURN, STAYS_OPEN].concat()).await;
        stubs[0].fail_with(status);
        for _ in 0..40 {
            gateway.ask("a").await.served_by();
        }
        assert_eq!(stubs[0].posts().len(), 5, "{status}");
        assert_eq!(gateway.counted(r#"pointsman_retries_total{cause="denied"}"#).await, 5.0);
        assert_eq!(gateway.metric("pointsman_worker_failed_tries_total").await, 5.0);
    }
}

#[tokio::test]
async fn it_loses_its_traffic_without_retries_too() {
    let (gateway, stubs) = fleet(3, &[&IN_TURN[..], &STAYS_OPEN, &["--disable-retries"]].concat()).await;
    stubs[0].fail_with(401);
    for _ in 0..40 {
        gateway.ask("a").await;
    }
    assert!(stubs[0].posts().len() <= 6 && posts(&stubs) == 40);
}

#[tokio::test]
async fn one_clients_bad_requests_eject_nobody() {
    for retries in ["5", "0"] {
        let (gateway, stubs) = fleet(3, &[&IN_TURN[..], &["--retry-max-retries", retries]].concat()).await;
        for stub in &stubs {
            stub.on_post(async |call: Call| match call.seen.header("authorization") {
                Some("Bearer good") => call.complete().await,
                _ => call.reply(401, &json!({"error": "Unauthorized"})).await,
            });
        }
        for _ in 0..3 {
            Reply::of(gateway.chat(&chat("a")).bearer_auth("good")).await.served_by();
            for _ in 0..20 {
                assert_eq!(Reply::of(gateway.chat(&chat("a")).bearer_auth("bad")).await.status, 401);
            }
        }
        assert_eq!(gateway.metric("pointsman_worker_breaker_open").await, 0.0);
        assert_eq!(gateway.metric("pointsman_worker_failed_tries_total").await, 0.0);
    }
}

#[tokio::test]
async fn an_unloaded_adapter_costs_no_request_and_does_not_count_against_its_worker() {
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
    let list = |stub: &Stub, cards| stub.page("/v1/models", 200, json!({"data": cards}));
    stubs.iter().for_each(|stub| list(stub, json!([{"id": MODEL}, {"id": "tuned", "parent": MODEL}])));
    let gateway = Gateway::over(&stubs, &[&IN_TURN[..], &NO_PROBES].concat()).await;
    list(&stubs[0], json!([{"id": MODEL}]));
    stubs[0].fail_with(404);
    for _ in 0..20 {
        gateway.post(CHAT, &json!({"model": "tuned"})).await.served_by();
    }
    assert_eq!((stubs[0].posts().len(), gateway.metric("pointsman_worker_failed_tries_total").await), (1, 0.0));
}

async fn with_contexts(contexts: [u64; 2]) -> (Gateway, [Stub; 2]) {
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
    for (stub, context) in stubs.iter().zip(contexts) {
        stub.page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "vllm", "max_model_len": context}]}));
    }
    (Gateway::over(&stubs, &IN_TURN).await, stubs)
}

#[tokio::test]
async fn a_request_goes_to_an_engine_whose_context_holds_its_prompt_and_its_output() {
    let (gateway, stubs) = with_contexts([512, 16_384]).await;
    let long_output = json!({"model": MODEL, "messages": [], "max_tokens": 8192});
    for body in [chat(&"word ".repeat(2000)), long_output, chat(&"too long for any ".repeat(20_000))] {
        for _ in 0..4 {
            assert_eq!(gateway.post(CHAT, &body).await.served_by(), stubs[1].port);
        }
    }
    assert_ne!(gateway.ask("short").await.served_by(), gateway.ask("short").await.served_by());
}

#[tokio::test]
async fn a_prompt_that_proves_longer_than_its_estimate_moves_only_to_a_longer_context() {
    let refuse = async |call: Call| {
        call.reply(400, &json!({"error": {"message": "This model's maximum context length is 512 tokens."}})).await
    };
    let (gateway, stubs) = with_contexts([512, 16_384]).await;
    stubs[0].on_post(refuse);
    for _ in 0..4 {
        assert_eq!(gateway.ask("dense").await.served_by(), stubs[1].port);
    }

    let (gateway, stubs) = with_contexts([512, 512]).await;
    stubs.iter().for_each(|stub| stub.on_post(refuse));
    assert_eq!((gateway.ask("dense").await.status, posts(&stubs)), (400, 1));
}
