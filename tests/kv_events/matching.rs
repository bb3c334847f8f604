//! Where events and the estimate meet.

use http::Method;
use serde_json::{Value, json};

use super::publisher::{Publisher, Replay};
use super::{over, request, stored, subscribed};
use crate::support::{CHAT, COMPLETIONS, Gateway, MODEL, Reply, Stub, chat, eventually};

const UNMATCHED: &str = "KV events cannot be matched";

async fn send_to(gateway: &Gateway, worker: usize, body: &Value) {
    let request = gateway.request(Method::POST, COMPLETIONS).header("x-script", format!("route {worker}"));
    Reply::of(request.json(body)).await.served_by();
}

#[tokio::test]
async fn a_request_counts_as_cached_until_its_events_say_otherwise() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    publisher.publish(&[stored(9, 0..1)]).await;
    gateway.cached_becomes(&request(9, 1), &[16]).await;
    send_to(&gateway, 0, &request(1, 4)).await;
    assert_eq!(gateway.cached(&request(1, 4)).await, [64]);
    publisher.publish(&[stored(1, 0..4)]).await;
    publisher.publish(&[json!(["BlockRemoved", [1048]])]).await;
    gateway.cached_becomes(&request(1, 4), &[48]).await;

    // No event ever comes for this one.
    send_to(&gateway, 0, &request(2, 4)).await;
    gateway.cached_becomes(&request(2, 4), &[0]).await;
}

#[tokio::test]
async fn workers_with_and_without_events_are_compared_on_one_prompt() {
    let (mut publisher, stubs) =
        (Publisher::start(Replay::None).await, [Stub::start(MODEL).await, Stub::start(MODEL).await]);
    stubs[0].page("/kv_event_sources", 200, json!({"0": publisher.description()}));
    let gateway = over(&stubs, &[]).await;
    publisher.reach(&gateway).await;
    publisher.publish(&[stored(1, 0..40)]).await;
    send_to(&gateway, 1, &request(1, 2)).await;
    gateway.cached_becomes(&request(1, 41), &[640, 32]).await;
    // The default policy follows a prefix that this gateway never sent.
    gateway.manage_with("PUT /admin/policy", json!({"policy": "least_wait"})).await;
    assert_eq!(gateway.post(COMPLETIONS, &request(1, 41)).await.served_by(), stubs[0].port);
}

#[tokio::test]
async fn text_without_a_tokenizer_is_routed_on_the_estimate_with_a_warning() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    publisher.publish(&[stored(1, 0..2)]).await;
    let body = chat(&"some text ".repeat(100));
    gateway.post(CHAT, &body).await.served_by();
    gateway.cache_source_becomes("unmatched_events").await;
    eventually("the warning", async || {
        gateway.logged(UNMATCHED).iter().any(|row| row.to_string().contains("--tokenizer-path"))
    })
    .await;
    assert!(gateway.probe(CHAT, &body).await["candidates"][0]["cached_tokens"].as_u64().unwrap() > 200);
}

#[tokio::test]
async fn the_wrong_tokens_are_routed_on_the_estimate_with_a_warning() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    publisher.publish(&[stored(99, 0..1)]).await;
    gateway.cached_becomes(&request(99, 1), &[16]).await;
    for kind in 1..=6 {
        send_to(&gateway, 0, &request(kind, 3)).await;
        publisher.publish(&[stored(kind + 10, 0..3)]).await;
    }
    gateway.cache_source_becomes("unmatched_events").await;
    eventually("the warning", async || {
        gateway.logged(UNMATCHED).iter().any(|row| row.to_string().contains("other tokens"))
    })
    .await;
    assert_eq!(gateway.cached(&request(1, 3)).await, [48]);
}

#[tokio::test]
async fn a_lost_publisher_leaves_the_estimate() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    gateway.cache_source_becomes("events").await;
    publisher.close().await;
    gateway.cache_source_becomes("estimate").await;
    send_to(&gateway, 0, &request(1, 2)).await;
    assert_eq!(gateway.cached(&request(1, 2)).await, [33]);
}
