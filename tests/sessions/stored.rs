//! State that lives on one engine. The stubs follow vLLM's and SGLang's response stores, and SGLang's sessions.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use http::Method;
use serde_json::{Value, json};

use crate::support::{Call, Gateway, MODEL, Reply, Stub};

const RESPONSES: &str = "/v1/responses";

fn answer(kept: &mut HashSet<String>, call: &Call) -> (u16, Value) {
    let (body, path) = (serde_json::from_slice(&call.seen.body).unwrap_or(Value::Null), &*call.seen.target);
    let in_path = path.strip_prefix("/v1/responses/").and_then(|rest| rest.split('/').next());
    let named = [&body["previous_response_id"], &body["session_params"]["id"], &body["session_id"]];
    let id = format!("resp_{}_{}", call.port, kept.len());
    match path {
        _ if named.into_iter().find_map(Value::as_str).or(in_path).is_some_and(|name| !kept.contains(name)) => {
            (404, json!({}))
        }
        "/v1/models" => (200, json!({"data": [{"id": MODEL, "owned_by": "vllm"}]})),
        "/open_session" if kept.insert(id.clone()) => (200, id.into()),
        RESPONSES if body["store"] != false && kept.insert(id.clone()) => {
            (200, json!({"id": id, "object": "response"}))
        }
        _ => (200, json!({"kv_transfer_params": {}})),
    }
}

async fn engine() -> Stub {
    let (stub, kept) = (Stub::start(MODEL).await, Arc::new(Mutex::new(HashSet::new())));
    let serve = move |call: Call| {
        let (status, body) = answer(&mut kept.lock().unwrap(), &call);
        async move { call.reply(status, &body).await }
    };
    stub.on_get(serve.clone());
    stub.on_post(serve);
    stub
}

async fn create(gateway: &Gateway) -> String {
    gateway.post(RESPONSES, &json!({"model": MODEL, "input": "a"})).await.json()["id"].as_str().unwrap().to_owned()
}

async fn statuses(gateway: &Gateway, id: &str) -> [u16; 4] {
    let call = async |method, path: String| Reply::of(gateway.request(method, &path)).await.status;
    [
        gateway.post(RESPONSES, &json!({"model": MODEL, "input": "b", "previous_response_id": id})).await.status,
        call(Method::GET, format!("{RESPONSES}/{id}")).await,
        call(Method::POST, format!("{RESPONSES}/{id}/cancel")).await,
        call(Method::DELETE, format!("{RESPONSES}/{id}")).await,
    ]
}

#[tokio::test]
async fn a_stored_response_is_found_by_its_gateway_and_by_one_that_never_saw_it() {
    let stubs = join_all((0..3).map(|_| engine())).await;
    let flags = ["--policy", "round_robin"];
    let (first, second) = (Gateway::over(&stubs, &flags).await, Gateway::over(&stubs, &flags).await);
    for gateway in [&first, &first, &second, &second] {
        assert_eq!(statuses(gateway, &create(&first).await).await, [200; 4]);
    }
    assert_eq!(statuses(&first, "resp_none").await, [404; 4]);

    let id = create(&first).await;
    stubs.iter().find(|stub| id.contains(&stub.port.to_string())).unwrap().stop().await;
    assert_eq!(statuses(&first, &id).await.map(|status| status / 100), [5; 4]);
}

#[tokio::test]
async fn with_prefill_and_decode_the_decode_worker_keeps_a_response_and_continues_it_alone() {
    let stubs = join_all((0..3).map(|_| engine())).await;
    let urls: Vec<_> = stubs.iter().map(Stub::url).collect();
    let pools = ["--prefill", &urls[0], "--decode", &urls[1], &urls[2]];
    let gateway =
        Gateway::start(&[&["--vllm-pd-disaggregation", "--policy", "round_robin"], &pools[..]].concat()).await;
    gateway.all_healthy().await;
    for _ in 0..3 {
        assert_eq!(statuses(&gateway, &create(&gateway).await).await, [200; 4]);
    }
    assert_eq!(Vec::from_iter(stubs[0].posts().iter().map(|seen| seen.json()["store"].clone())), [false; 3]);
}

#[tokio::test]
async fn an_opened_session_is_served_and_closed_where_it_was_opened() {
    let stubs = join_all((0..3).map(|_| engine())).await;
    let gateway = Gateway::over(&stubs, &["--policy", "round_robin"]).await;
    for _ in 0..3 {
        let id = gateway.post("/open_session", &json!({"capacity_of_str_len": 1000})).await.json();
        for _ in 0..3 {
            assert_eq!(
                gateway.post("/generate", &json!({"text": "a", "session_params": {"id": id}})).await.status,
                200
            );
        }
        assert_eq!(gateway.post("/close_session", &json!({"session_id": id})).await.status, 200);
    }
}
