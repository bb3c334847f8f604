//! When another model serves.

use std::sync::Arc;

use futures_util::future::join_all;
use serde_json::json;
use tokio::sync::Notify;

use super::ask;
use crate::support::{Call, Config, Gateway, Reply, SCRIPTED_PATH, Stub, eventually};

async fn start(more: &str, flags: &[&str]) -> (Gateway, Vec<Stub>, Config) {
    let config = Config::new(format!("[[models]]\nname = 'chat'\nsplit = 'big'\nfallback = ['small']\n{more}"));
    let stubs = join_all(["big", "small"].map(Stub::start)).await;
    (config.serve(&stubs, flags).await, stubs, config)
}

#[tokio::test]
async fn the_fallback_serves_while_the_model_fails_or_is_down_but_not_for_a_clients_mistake() {
    let (gateway, stubs, _config) = start("", &["--worker-wait-secs", "0"]).await;
    assert_eq!(Reply::of(ask(&gateway, "chat")).await.served_by(), stubs[0].port);
    stubs[0].fail_with(400);
    assert_eq!(Reply::of(ask(&gateway, "chat")).await.status, 400);
    stubs[0].fail_with(503);
    assert_eq!(Reply::of(ask(&gateway, "chat")).await.served_by(), stubs[1].port);
    stubs[0].stop().await;
    assert_eq!(Reply::of(ask(&gateway, "chat").header("x-request-id", "down")).await.served_by(), stubs[1].port);
    assert!(stubs[1].posts().iter().all(|seen| seen.json()["model"] == "small"));
    assert!(gateway.typed(&["explain", "down"]).await.ok().contains("Model small, asked for as chat"));

    stubs[1].stop().await;
    assert_eq!(Reply::of(ask(&gateway, "chat")).await.error(), (503, "no_healthy_worker".into()));
    stubs[0].on_post(Call::complete);
    stubs[0].resume();
    eventually("the model is back", async || Reply::of(ask(&gateway, "chat")).await.status == 200).await;
    gateway.idle().await;
}

#[tokio::test]
async fn a_request_that_is_held_or_gets_no_first_token_goes_to_the_fallback() {
    let policy = format!("big={SCRIPTED_PATH}");
    let (gateway, stubs, _config) = start("fallback_after_secs = 0.05", &["--model-policy", &policy]).await;
    assert_eq!(Reply::of(ask(&gateway, "chat").header("x-script", "hold 0")).await.served_by(), stubs[1].port);
    assert!(stubs[0].posts().is_empty());

    stubs[0].on_post(async |mut call| {
        call.start_stream().await;
        call.chunk("data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n").await;
        call.abandoned().await
    });
    let streamed = gateway.chat(&json!({"model": "chat", "stream": true, "messages": []}));
    assert_eq!(Reply::of(streamed).await.served_by(), stubs[1].port);
    gateway.idle().await;
}

#[tokio::test]
async fn an_outside_fallback_gets_its_own_key_and_nothing_that_a_filter_keeps_in() {
    let [own, outside] = [Stub::start("big").await, Stub::start("unlisted").await];
    outside.page("/health", 404, json!({}));
    outside.page("/v1/models", 200, json!({"data": [{"id": "gpt", "owned_by": "system"}]}));
    let config = Config::new(format!(
        "[[workers]]\nurl = '{}'\nlabels = {{ region = 'eu' }}
         [[workers]]\nurl = '{}'\napi_key = 'THEIRS'
         [[models]]\nname = 'big'\nfallback = 'gpt'
         [[policies]]\nmodel = 'big'
         filters = [{{ filter = 'match_label', settings = {{ header = 'x-region', label = 'region' }} }}]
         [[tenants]]\nname = 'red'\napi_key = 'OURS'",
        own.url(),
        outside.url()
    ));
    let gateway = Gateway::start(&["--config", &config.path()]).await;
    gateway.all_healthy().await;
    own.stop().await;
    outside.on_post(async |mut call| {
        call.write("HTTP/1.1 200 OK\r\nx-ratelimit-limit-tokens: 9\r\ncontent-length: 2\r\n\r\n{}").await;
        call
    });
    let request = || ask(&gateway, "big").header("x-api-key", "OURS").header("cookie", "OURS");
    assert_eq!(Reply::of(request().header("x-region", "eu")).await.status, 503);
    assert!(outside.posts().is_empty());
    let reply = Reply::of(request()).await;
    assert_eq!((reply.status, reply.header("x-ratelimit-limit-tokens")), (200, ""));
    let seen = outside.posts().remove(0);
    assert_eq!(
        (seen.header("authorization"), seen.header("x-api-key").or(seen.header("cookie"))),
        (Some("Bearer THEIRS"), None)
    );
    assert_eq!(seen.json(), json!({"model": "gpt", "messages": [{"role": "user", "content": "hello"}]}));
    assert_eq!(gateway.counted(r#"pointsman_fallbacks_total{fallback="gpt",model="big"}"#).await, 1.0);
    outside.fail_with(401);
    assert_eq!(Reply::of(request()).await.status, 503);
}

#[tokio::test]
async fn a_slow_stream_is_not_given_up_for_a_fallback_that_a_filter_forbids() {
    let (gateway, stubs, _config) = start(
        "fallback_after_secs = 0.02",
        &["--filter", "match_label", "--filter-set", "header=x-model", "--filter-set", "label=model"],
    )
    .await;
    let gate = Arc::new(Notify::new());
    let opened = gate.clone();
    stubs[0].on_post(move |call| {
        let opened = opened.clone();
        async move {
            opened.notified().await;
            call.complete().await
        }
    });
    let request = gateway.chat(&json!({"model": "chat", "stream": true, "messages": []})).header("x-model", "big");
    let reply = tokio::spawn(Reply::of(request));
    let refusals =
        async || gateway.manage("GET /admin/filters").await.json()["live"][0]["verdicts"]["emptied"].as_u64();
    eventually("the fallback is ruled out more than once", async || refusals().await > Some(2)).await;
    gate.notify_one();
    assert_eq!((reply.await.unwrap().served_by(), stubs[0].posts().len()), (stubs[0].port, 1));
    gateway.idle().await;
}
