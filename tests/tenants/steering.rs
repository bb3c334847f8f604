//! What belongs to the gateway cannot be set by a client that needs a key, and the gateway's priority reaches the engine.

use http::Method;
use serde_json::{Value, json};

use super::{TWO_TENANTS, start};
use crate::dialects::sglang_with;
use crate::support::{CHAT, Gateway, MODEL, Reply, Stub, chat, fleet};

const STEERING_HEADERS: [&str; 5] =
    ["x-vllm-priority", "x-data-parallel-rank", "x-prefiller-host-port", "x-tenant-id", "x-priority"];

fn steering_body() -> Value {
    json!({"model": MODEL, "priority": -9, "routed_dp_rank": 1, "bootstrap_host": "peer", "id_slot": 0,
        "kv_transfer_params": {"remote_host": "peer"}, "vllm_xargs": {"kv_transfer_params": "peer", "mine": 1}})
}

fn steering(gateway: &Gateway, path: &str) -> reqwest::RequestBuilder {
    let request = gateway.request(Method::POST, path).json(&steering_body());
    STEERING_HEADERS.iter().fold(request, |request, name| request.header(*name, "9"))
}

#[tokio::test]
async fn a_client_that_needs_a_key_steers_no_engine_and_names_no_tenant() {
    let (gateway, stubs) = fleet(1, &["--client-api-key", "K"]).await;
    for path in [CHAT, "/generate", "/v1/score", "/v1/chat/completions/render"] {
        Reply::of(steering(&gateway, path).bearer_auth("K")).await.served_by();
        let seen = stubs[0].posts().pop().unwrap();
        assert_eq!(seen.json(), json!({"model": MODEL, "vllm_xargs": {"mine": 1}}), "{path}");
        assert_eq!(STEERING_HEADERS.map(|name| seen.header(name)), [None; 5], "{path}");
    }
    assert!(gateway.series("pointsman_tenant_requests_total").await.is_empty());

    let compressed = gateway.request(Method::POST, CHAT).header("content-encoding", "gzip").body(vec![0x1f, 0x8b]);
    let form = |field: &str| {
        let request = gateway.request(Method::POST, "/v1/audio/transcriptions").bearer_auth("K");
        let body = format!("--b\r\ncontent-disposition: form-data; name=\"{field}\"\r\n\r\n1\r\n--b--\r\n");
        request.header("content-type", "multipart/form-data; boundary=b").body(body)
    };
    for request in [compressed.bearer_auth("K"), form("priority"), form("vllm_xargs")] {
        assert_eq!(Reply::of(request).await.error(), (415, "unreadable_body".into()));
    }
    Reply::of(form("temperature")).await.served_by();
}

#[tokio::test]
async fn with_no_keys_and_no_tenants_the_request_arrives_as_it_was_sent() {
    let (gateway, stubs) = fleet(1, &[]).await;
    Reply::of(gateway.chat(&steering_body()).header("x-vllm-priority", "9")).await.served_by();
    let seen = stubs[0].posts().remove(0);
    assert_eq!((seen.json(), seen.header("x-vllm-priority")), (steering_body(), Some("9")));
}

#[tokio::test]
async fn vllm_gets_the_tenants_priority_with_the_lowest_first() {
    let (gateway, stub, _file) = start("", "[[tenants]]\nname = 'a'\napi_key = 'K'\npriority = 2").await;
    for (path, claim, in_header, in_body) in [
        (CHAT, "100", Some("-2"), json!(-2)),
        (CHAT, "bulk", Some("1"), json!(1)),
        (CHAT, "0", None, Value::Null),
        ("/v1/messages", "2", Some("-2"), Value::Null),
    ] {
        let request = gateway.request(Method::POST, path).json(&steering_body()).header("x-vllm-priority", "-99");
        Reply::of(request.bearer_auth("K").header("x-priority", claim)).await.served_by();
        let seen = stub.posts().pop().unwrap();
        assert_eq!((seen.header("x-vllm-priority"), &seen.json()["priority"]), (in_header, &in_body), "{path} {claim}");
    }
}

#[tokio::test]
async fn sglang_gets_a_priority_only_if_it_schedules_by_one_and_on_its_own_scale() {
    for (info, expected) in [
        (json!({}), [Value::Null, Value::Null]),
        (json!({"enable_priority_scheduling": true}), [json!(0), json!(-1)]),
        (json!({"enable_priority_scheduling": true, "schedule_low_priority_values_first": true}), [json!(0), json!(1)]),
    ] {
        let stubs = [sglang_with(info).await];
        let gateway = Gateway::over(&stubs, &TWO_TENANTS).await;
        for claim in ["system", "bulk"] {
            Reply::of(gateway.chat(&chat("a")).bearer_auth("red").header("x-priority", claim)).await.served_by();
        }
        assert_eq!(Vec::from_iter(stubs[0].posts().iter().map(|seen| seen.json()["priority"].clone())), expected);
    }
}

#[tokio::test]
async fn both_legs_of_a_handoff_have_the_salt_and_none_of_the_clients_fields() {
    for mode in ["--vllm-pd-disaggregation", "--pd-disaggregation"] {
        let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
        let pools = [mode, "--prefill", &stubs[0].url(), "--decode", &stubs[1].url()];
        let gateway = Gateway::start(&[&pools[..], &TWO_TENANTS].concat()).await;
        gateway.all_healthy().await;
        Reply::of(steering(&gateway, CHAT).bearer_auth("red")).await.served_by();
        let [prefill, decode] = stubs.each_ref().map(|stub| stub.posts()[0].json());
        assert!(prefill["cache_salt"].is_string() && prefill["cache_salt"] == decode["cache_salt"], "{mode}");
        assert!(!format!("{prefill}{decode}").contains("peer"), "{prefill} {decode}");
    }
}
