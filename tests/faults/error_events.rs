//! An error inside a reply that has status 200. The events are those of vLLM, SGLang and llama.cpp.

use serde_json::{Value, json};

use super::{IN_TURN, posts};
use crate::support::{CHAT, Call, Gateway, Reply, Stub, fleet, streamed_chat};

const FULL: &str = "data: {\"error\": {\"message\": \"The request queue is full.\", \"code\": 503}}\n\n";
const DEAD: &str = "data: {\"error\": {\"message\": \"engine dead\", \"code\": 500}}\n\n";
const INVALID: &str = "data: {\"error\": {\"message\": \"bad grammar\", \"code\": 400}}\n\n";
const TOKEN: &str = "data: {\"choices\": [{\"delta\": {\"content\": \"word\"}}]}\n\n";

impl Stub {
    fn stream(&self, events: &[&'static str]) {
        let events = events.to_vec();
        self.on_post(move |mut call: Call| {
            let events = events.clone();
            async move {
                call.start_stream().await;
                call.chunk(&events.concat()).await;
                call.end_stream().await
            }
        });
    }
}

async fn requests(gateway: &Gateway, route: &str, status: u16) -> f64 {
    gateway.idle().await;
    gateway.counted(&format!(r#"pointsman_requests_total{{route="{route}",status="{status}"}}"#)).await
}

#[tokio::test]
async fn a_first_event_that_is_an_error_is_retried_like_its_status() {
    let (gateway, stubs) = fleet(2, &IN_TURN).await;
    stubs[1].stream(&[TOKEN]);
    for (path, events) in [
        (CHAT, &[FULL][..]),
        (CHAT, &[": ping\n\n", "data: {\"choices\": [{\"delta\": {\"role\": \"assistant\"}}]}\n\n", FULL]),
        (
            "/v1/messages",
            &["event: error\ndata: {\"type\": \"error\", \"error\": {\"type\": \"overloaded_error\"}}\n\n"],
        ),
        (
            "/generate",
            &[
                "data: {\"text\": \"\", \"meta_info\": {\"finish_reason\": {\"type\": \"abort\", \"status_code\": 503}}}\n\n",
            ],
        ),
        (
            "/v1/responses",
            &[
                "data: {\"type\": \"response.failed\", \"response\": {\"error\": {\"code\": \"rate_limit_exceeded\"}}}\n\n",
            ],
        ),
    ] {
        stubs[0].stream(events);
        let before = stubs[0].posts().len();
        for _ in 0..4 {
            let body = gateway.post(path, &streamed_chat("a")).await.body;
            assert_eq!(body, format!("{TOKEN}data: [DONE]\n\n"), "{events:?}");
        }
        assert!(stubs[0].posts().len() > before);
    }
    assert_eq!(gateway.counted(r#"pointsman_retries_total{cause="busy"}"#).await, stubs[0].posts().len() as f64);
    assert_eq!(gateway.metric("pointsman_worker_breaker_open").await, 0.0);
}

#[tokio::test]
async fn an_unstreamed_error_under_status_200_is_retried_too() {
    let (gateway, stubs) = fleet(2, &IN_TURN).await;
    stubs[0].on_post(async |call: Call| call.reply(200, &json!({"error": {"code": 503}})).await);
    for _ in 0..4 {
        assert_eq!(gateway.ask("a").await.served_by(), stubs[1].port);
    }
}

#[tokio::test]
async fn when_every_worker_refuses_the_client_gets_the_event_and_the_metrics_its_status() {
    for (flags, event, status, tries) in
        [(&[][..], FULL, 503, 2), (&["--disable-retries"], FULL, 503, 1), (&[], INVALID, 400, 1)]
    {
        let (gateway, stubs) = fleet(2, &[flags, &["--cb-failure-threshold", "1"]].concat()).await;
        stubs.iter().for_each(|stub| stub.stream(&[event]));
        let reply = gateway.post(CHAT, &streamed_chat("a")).await;
        assert!(reply.status == 200 && reply.body.starts_with(event.as_bytes()));
        assert_eq!((requests(&gateway, "chat", status).await, posts(&stubs)), (1.0, tries));
        assert_eq!(gateway.metric("pointsman_worker_breaker_open").await, 0.0);
    }
}

#[tokio::test]
async fn an_error_after_a_token_counts_for_metrics_breakers_outcomes_and_the_cache_estimate() {
    let (gateway, stubs) = fleet(1, &["--cb-failure-threshold", "3"]).await;
    stubs[0].stream(&[TOKEN, DEAD]);
    for _ in 0..3 {
        let reply = gateway.post(CHAT, &streamed_chat(&"a long prompt ".repeat(200))).await;
        gateway.idle().await;
        let decision = gateway.decisions(reply.header("x-request-id")).await.remove(0);
        let seen = [&decision["outcome"]["end"], &decision["outcome"]["status"], &decision["cached_tokens"]];
        assert_eq!(seen.map(Value::to_string), ["\"failed\"", "500", "0"]);
    }
    assert_eq!((requests(&gateway, "chat", 500).await, posts(&stubs)), (3.0, 3));
    assert_eq!(gateway.metric("pointsman_worker_failed_tries_total").await, 3.0);
    assert_eq!(gateway.metric("pointsman_worker_breaker_open").await, 1.0);
}

#[tokio::test]
async fn a_tenant_whose_input_breaks_its_streams_ejects_nobody_and_a_worker_that_breaks_all_streams_goes() {
    let flags = ["--tenant-api-key", "a:a", "--tenant-api-key", "b:b", "--cb-timeout-duration-secs", "3600"];
    let (gateway, stubs) = fleet(2, &[&IN_TURN[..], &flags].concat()).await;
    let ask = async |key, times| {
        for _ in 0..times {
            Reply::of(gateway.chat(&streamed_chat("a")).bearer_auth(key)).await;
            gateway.metric_reaches("pointsman_active_requests", 0.0).await;
        }
        gateway.metric("pointsman_worker_breaker_open").await
    };
    stubs.iter().for_each(|stub| stub.stream(&[TOKEN]));
    ask("a", 1).await;
    stubs.iter().for_each(|stub| stub.stream(&[TOKEN, DEAD]));
    assert_eq!(ask("b", 20).await, 0.0);
    stubs[1].stream(&[TOKEN]);
    assert_eq!(ask("a", 20).await, 1.0);
}

#[tokio::test]
async fn a_retry_that_a_filter_leaves_no_worker_for_is_not_counted() {
    let flags = ["--filter", "match_label", "--filter-set", "header=x-url", "--filter-set", "label=url"];
    let (gateway, stubs) = fleet(2, &flags).await;
    stubs[0].stream(&[FULL]);
    Reply::of(gateway.chat(&streamed_chat("a")).header("x-url", stubs[0].url())).await;
    assert_eq!((posts(&stubs), gateway.counted("pointsman_retries_total").await), (1, 0.0));
}

#[tokio::test]
async fn reading_a_stored_response_that_once_failed_is_no_failure() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].page("/v1/responses/resp_1", 200, json!({"status": "failed", "error": {"code": "server_error"}}));
    gateway.get("/v1/responses/resp_1").await;
    assert_eq!(requests(&gateway, "other", 200).await, 1.0);
}

#[tokio::test]
async fn the_gateways_own_errors_on_messages_have_anthropics_shape() {
    let (gateway, stubs) = fleet(1, &["--max-payload-size", "1KiB"]).await;
    stubs[0].stop().await;
    for (path, body, status, kind) in [
        ("/v1/messages", json!({}), 503, "overloaded_error"),
        ("/v1/messages?beta=true", json!({"model": "none"}), 404, "not_found_error"),
        ("/v1/messages/count_tokens", json!({"system": "a".repeat(2000)}), 413, "request_too_large"),
    ] {
        let reply = gateway.post(path, &body).await;
        let error = reply.json();
        assert_eq!((reply.status, &error["type"], &error["error"]["type"]), (status, &"error".into(), &kind.into()));
    }
}
