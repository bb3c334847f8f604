//! What passes through the gateway, and what it answers itself.

use std::sync::Arc;

use http::Method;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::support::{CHAT, Call, Gateway, MODEL, Reply, Stub, chat, eventually, fleet, streamed_chat};

#[tokio::test]
async fn bytes_query_and_end_to_end_headers_cross_unchanged() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].on_post(async |mut call: Call| {
        let hops = "connection: x-hop\r\nx-hop: 1\r\nkeep-alive: timeout=5";
        call.write(format!("HTTP/1.1 201 X\r\nx-engine: a\r\nx-engine: b\r\n{hops}\r\ncontent-length: 3\r\n\r\n{{ }}"))
            .await;
        call
    });
    let body = r#"{ "seed":12345678901234567890123, "model":"stub-model", "z":1.10, "messages":[] }"#;
    let request = gateway.request(Method::POST, &format!("{CHAT}?a=%20b&a")).body(body).bearer_auth("client");
    let reply = Reply::of(request.header("x-tenant", "blue").header("connection", "x-hop").header("x-hop", "1")).await;

    let seen = &stubs[0].posts()[0];
    assert_eq!((&*seen.target, &*seen.body), ("/v1/chat/completions?a=%20b&a", body.as_bytes()));
    let headers = ["x-tenant", "authorization", "x-hop", "x-request-id"].map(|name| seen.header(name));
    assert_eq!(headers, [Some("blue"), Some("Bearer client"), None, Some(reply.header("x-request-id"))]);
    assert_eq!((reply.status, &*reply.body), (201, &b"{ }"[..]));
    assert_eq!(reply.headers.get_all("x-engine").iter().collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!([reply.header("x-hop"), reply.header("keep-alive")], ["", ""]);
}

#[tokio::test]
async fn whatever_python_reads_as_json_is_routed() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let text = r#"{"mod\u0065l": "stub-model", "prompt": "\ud800", "t": NaN, "u": -Infinity}"#;
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for body in [text.as_bytes().to_vec(), format!("\u{feff}{text}").into_bytes(), utf16, b"[1]".to_vec()] {
        Reply::of(gateway.request(Method::POST, "/v1/completions").body(body.clone())).await.served_by();
        assert_eq!(stubs[0].posts().pop().unwrap().body, body);
    }
    let broken = Reply::of(gateway.request(Method::POST, CHAT).body(r#"{"model": "#)).await;
    assert_eq!(broken.error(), (400, "invalid_json".into()));
    assert_eq!(stubs[0].posts().len(), 4);
}

#[tokio::test]
async fn a_body_is_taken_up_to_the_limit_and_refused_past_it() {
    let (gateway, _stubs) = fleet(1, &["--max-payload-size", "8MiB"]).await;
    let body = |bytes: usize| format!("{{\"prompt\":\"{}\"}}", "a".repeat(bytes - 13));
    let post = |body: reqwest::Body| Reply::of(gateway.request(Method::POST, "/v1/completions").body(body));
    post(body(8 << 20).into()).await.served_by();
    assert_eq!(post(body((8 << 20) + 1).into()).await.error(), (413, "payload_too_large".into()));
    let unsized_body = reqwest::Body::wrap_stream(futures_util::stream::iter([std::io::Result::Ok(body(9 << 20))]));
    assert_eq!(post(unsized_body).await.status, 413);
    gateway.idle().await;
}

#[tokio::test]
async fn each_chunk_is_relayed_before_the_next_exists_and_load_follows_the_stream() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let go = Arc::new(Semaphore::new(0));
    let gate = go.clone();
    stubs[0].on_post(move |mut call| {
        let gate = gate.clone();
        async move {
            call.start_stream().await;
            for text in ["one", "two"] {
                gate.acquire().await.unwrap().forget();
                call.token(text).await;
            }
            gate.acquire().await.unwrap().forget();
            call.end_stream().await
        }
    });
    let mut response = gateway.chat(&streamed_chat(&"word".repeat(500))).send().await.unwrap();
    assert_eq!(gateway.metric("pointsman_worker_prefill_tokens").await, 500.0, "headers are not a token");
    assert_eq!(gateway.metric("pointsman_buffered_bytes").await, 0.0);
    for text in ["one", "two"] {
        go.add_permits(1);
        assert!(String::from_utf8_lossy(&response.chunk().await.unwrap().unwrap()).contains(text));
        assert_eq!(gateway.metric("pointsman_worker_prefill_tokens").await, 0.0);
        assert_eq!(gateway.metric("pointsman_worker_active_tokens").await, 500.0);
    }
    go.add_permits(1);
    assert_eq!(response.text().await.unwrap(), "data: [DONE]\n\n");
    gateway.idle().await;
    assert_eq!(gateway.metric("pointsman_time_to_first_token_seconds_count").await, 1.0);
}

#[tokio::test]
async fn a_client_that_leaves_cancels_the_worker_at_any_stage() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let closed = Arc::new(Semaphore::new(0));
    for stage in 0..3 {
        let signal = closed.clone();
        stubs[0].on_post(move |mut call| {
            let signal = signal.clone();
            async move {
                if stage > 0 {
                    call.start_stream().await;
                }
                if stage > 1 {
                    call.token("a").await;
                }
                let call = call.abandoned().await;
                signal.add_permits(1);
                call
            }
        });
        let client = tokio::spawn(gateway.chat(&streamed_chat("hello")).send());
        eventually("the worker has the request", async || stubs[0].posts().len() > stage).await;
        if stage == 0 {
            client.abort()
        } else {
            drop(client.await)
        }
        eventually("the worker's connection is closed", async || closed.available_permits() > stage).await;
        gateway.idle().await;
    }
    assert_eq!(gateway.metric(r#"pointsman_requests_total{route="chat",status="499"}"#).await, 3.0);
}

#[tokio::test]
async fn requests_reach_only_their_model() {
    let stubs = [Stub::start("one").await, Stub::start("two").await];
    let gateway = Gateway::over(&stubs, &["--health-check-interval-secs", "0.1", "--worker-wait-secs", "0"]).await;
    let ask = async |model: &str| gateway.post(CHAT, &json!({"model": model, "messages": []})).await;
    for _ in 0..4 {
        assert_eq!(ask("two").await.served_by(), stubs[1].port);
    }
    assert_eq!(ask("three").await.error(), (404, "model_not_found".into()));
    assert_eq!(gateway.post("/generate", &json!({"text": "a"})).await.error(), (400, "model_required".into()));
    let card = |id| json!({"id": id, "owned_by": "vllm", "max_model_len": 4096});
    assert_eq!(gateway.get("/v1/models").await.json()["data"], json!([card("one"), card("two")]));
    assert_eq!(gateway.get("/v1/models/two").await.json(), card("two"));

    stubs[1].stop().await;
    gateway.metric_reaches("pointsman_worker_healthy", 1.0).await;
    assert_eq!(ask("two").await.error(), (503, "no_healthy_worker".into()));
}

#[tokio::test]
async fn an_adapter_is_served_as_soon_as_it_is_loaded() {
    let (gateway, stubs) = fleet(2, &["--health-check-interval-secs", "3600"]).await;
    stubs[1].page("/v1/models", 200, json!({"data": [{"id": MODEL}, {"id": "lora", "parent": MODEL}]}));
    assert_eq!(gateway.post(CHAT, &json!({"model": "lora"})).await.served_by(), stubs[1].port);
    gateway.post("/generate", &json!({"text": "still one model"})).await.served_by();
}

#[tokio::test]
async fn other_engine_routes_are_forwarded_and_control_routes_only_when_allowed() {
    let (gateway, stubs) = fleet(1, &[]).await;
    gateway.post("/tokenize", &json!({"prompt": "a"})).await.served_by();
    for path in ["/reset_prefix_cache", "//sleep/", "/v1/load%5Flora_adapter", "/START_PROFILE"] {
        assert_eq!(gateway.post(path, &json!({})).await.error(), (403, "engine_control_refused".into()), "{path}");
    }
    assert_eq!(stubs[0].posts().len(), 1);
    let open = Gateway::over(&stubs, &["--allow-engine-control"]).await;
    open.post("/reset_prefix_cache", &json!({})).await.served_by();
}

#[tokio::test]
async fn readiness_waits_for_a_healthy_worker_with_known_models() {
    let stub = Stub::start(MODEL).await;
    stub.page("/v1/models", 500, json!({}));
    let gateway = Gateway::start(&["--worker-urls", &format!("127.0.0.1:{}/v1/", stub.port)]).await;
    gateway.all_healthy().await;
    for (path, status) in [("/health", 200), ("/liveness", 200), ("/readiness", 503)] {
        let reply = gateway.get(path).await;
        assert_eq!((reply.status, reply.header("x-request-id").len()), (status, 32), "{path}");
    }
    assert_eq!(gateway.post(CHAT, &chat("a")).await.status, 503);
    stub.page("/v1/models", 200, json!({"data": [{"id": MODEL}]}));
    eventually("it is ready", async || gateway.get("/readiness").await.status == 200).await;
}

#[tokio::test]
async fn ranks_are_workers_and_never_part_of_a_url() {
    let flags =
        ["--policy", "round_robin", "--intra-node-data-parallel-size", "3", "--health-check-interval-secs", "3600"];
    let (gateway, stubs) = fleet(1, &flags).await;
    assert_eq!(stubs[0].seen().iter().filter(|seen| seen.target == "/health").count(), 1);
    for path in ["/get_model_info", "/get_server_info", "/health_generate"] {
        stubs[0].page(path, 200, json!(path));
        assert_eq!(gateway.get(path).await.json(), path);
    }
    for _ in 0..3 {
        Reply::of(gateway.chat(&chat("a")).header("x-data-parallel-rank", "9")).await.served_by();
    }
    let mut ranks: Vec<_> =
        stubs[0].posts().iter().map(|s| s.header("x-data-parallel-rank").unwrap().to_owned()).collect();
    ranks.sort();
    assert_eq!(ranks, ["0", "1", "2"]);
    assert_eq!(stubs[0].posts()[0].json(), chat("a"));

    let one = Gateway::start(&["--worker-urls", &format!("{}@1", stubs[0].url())]).await;
    one.all_healthy().await;
    one.post("/generate", &json!({"text": "a"})).await.served_by();
    assert_eq!(stubs[0].posts()[3].json(), json!({"text": "a", "routed_dp_rank": 1, "data_parallel_rank": 1}));
}
