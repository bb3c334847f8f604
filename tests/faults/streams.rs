//! Replies that break, stall or are read slowly.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use super::{IN_TURN, NO_PROBES, posts, rest};
use crate::support::{Call, Gateway, Reply, Stub, chat, eventually, fleet, streamed_chat};

const STREAM: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n";
const EVENT: &str = "data: {}\n\n";

async fn whole_stream(gateway: &Gateway) -> reqwest::Result<String> {
    gateway.chat(&streamed_chat("a")).send().await?.text().await
}

#[tokio::test]
async fn a_broken_reply_never_looks_finished_and_is_never_sent_twice() {
    let (gateway, stubs) = fleet(2, &["--disable-circuit-breaker"]).await;
    let broken = [
        format!("{STREAM}transfer-encoding: chunked\r\n\r\na\r\n{EVENT}\r\n"),
        format!("{STREAM}transfer-encoding: chunked\r\n\r\nff\r\n{EVENT}"),
        format!("{STREAM}\r\n{EVENT}"),
        "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n".to_owned(),
    ];
    for (earlier, bytes) in broken.iter().enumerate() {
        stubs.iter().for_each(|stub| stub.say(bytes));
        assert!(whole_stream(&gateway).await.is_err(), "{bytes}");
        assert_eq!(posts(&stubs), earlier + 1, "{bytes}");
    }
    gateway.idle().await;
    assert_eq!(gateway.metric(r#"pointsman_requests_total{route="chat",status="502"}"#).await, 4.0);

    // Before its first event, another worker can still take it.
    stubs.iter().for_each(|stub| stub.say(&format!("{STREAM}\r\n")));
    assert!(whole_stream(&gateway).await.is_err() && posts(&stubs) > broken.len() + 1);

    // So it can for a short reply of vLLM's, which is read whole.
    let earlier = posts(&stubs);
    stubs.iter().for_each(|stub| stub.say("HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\n{}"));
    assert_eq!((Reply::of(gateway.chat(&chat("a"))).await.status, posts(&stubs)), (502, earlier + 2));

    stubs.iter().for_each(|stub| stub.say(&format!("{STREAM}\r\n{EVENT}data: [DONE]\n\n")));
    assert_eq!(whole_stream(&gateway).await.unwrap(), format!("{EVENT}data: [DONE]\n\n"));
}

#[tokio::test]
async fn an_http_1_0_client_can_tell_a_broken_stream_from_a_whole_one() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let ask = async || rest(gateway.dial("POST /generate HTTP/1.0\r\ncontent-length: 2\r\n\r\n{}").await).await;
    stubs[0].hold_streams().add_permits(1);
    assert!(ask().await.unwrap().ends_with("}\n\ndata: [DONE]\n\n"));
    stubs[0].say(&format!("{STREAM}transfer-encoding: chunked\r\n\r\na\r\n{EVENT}\r\n"));
    assert_eq!(ask().await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_connection_that_is_never_accepted_times_out() {
    let stub = Stub::start("one").await;
    let flags = [&NO_PROBES[..], &["--connect-timeout-secs", "2", "--worker-wait-secs", "0"]].concat();
    let gateway = Gateway::over(std::slice::from_ref(&stub), &flags).await;
    stub.stop().await;
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(([127, 0, 0, 1], stub.port).into()).unwrap();
    let _deaf = socket.listen(1).unwrap();
    // With its backlog full, the kernel ignores further connections.
    let mut backlog = Vec::new();
    while let Ok(connected) = timeout(Duration::from_millis(500), TcpStream::connect(("127.0.0.1", stub.port))).await {
        backlog.push(connected.unwrap());
    }
    let reply = gateway.post("/generate", &serde_json::json!({})).await;
    assert_eq!(reply.error(), (503, "no_healthy_worker".into()));
    assert!(reply.json()["error"]["message"].as_str().unwrap().ends_with("connecting timed out"));
}

#[tokio::test]
async fn a_first_byte_that_never_comes_times_out() {
    let (gateway, stubs) = fleet(2, &[&IN_TURN[..], &["--first-byte-timeout-secs", "2"]].concat()).await;
    stubs[0].on_post(Call::abandoned);
    let (first, second) = tokio::join!(gateway.ask("a"), gateway.ask("b"));
    assert_eq!([first.served_by(), second.served_by()], [stubs[1].port; 2]);

    stubs[1].stop().await;
    assert_eq!(gateway.ask("a").await.error(), (504, "worker_timeout".into()));
    stubs[0].on_post(async |mut call: Call| {
        call.start_stream().await;
        call.abandoned().await
    });
    gateway.metric_reaches("pointsman_worker_healthy", 1.0).await;
    assert!(whole_stream(&gateway).await.is_err_and(|error| !error.is_timeout()), "headers are not a first byte");
    gateway.idle().await;
}

#[tokio::test]
async fn a_stream_outlives_every_timeout_while_it_moves_and_is_cut_when_it_stops() {
    let flags = ["--first-byte-timeout-secs", "2", "--idle-timeout-secs", "2", "--client-timeout-secs", "2"];
    let (gateway, stubs) = fleet(1, &flags).await;
    stubs[0].on_post(async |mut call: Call| {
        call.start_stream().await;
        for _ in 0..50 {
            call.token("tick").await;
            sleep(Duration::from_millis(100)).await;
        }
        call.end_stream().await
    });
    assert_eq!(whole_stream(&gateway).await.unwrap().matches("tick").count(), 50);

    let _never_opened = stubs[0].hold_streams();
    assert!(whole_stream(&gateway).await.is_err_and(|error| !error.is_timeout()));
    gateway.idle().await;
}

/// Several times what the sockets between worker and client can hold.
const FLOOD_BYTES: usize = 96 << 20;

/// An unread reply, and how much of it the worker had written when it came to a stop.
async fn flood(gateway: &Gateway, stub: &Stub) -> (reqwest::Response, usize) {
    let written = Arc::new(AtomicUsize::new(0));
    let count = written.clone();
    stub.on_post(move |mut call| {
        let count = count.clone();
        async move {
            call.write(format!("HTTP/1.1 200 OK\r\ncontent-length: {FLOOD_BYTES}\r\n\r\n\"")).await;
            let piece = vec![b'a'; 1 << 20];
            while count.load(Ordering::Relaxed) < FLOOD_BYTES {
                call.write(&piece[usize::from(count.load(Ordering::Relaxed) == 0)..]).await;
                count.fetch_add(piece.len(), Ordering::Relaxed);
            }
            call
        }
    });
    let response = gateway.chat(&streamed_chat("a")).send().await.unwrap();
    eventually("the worker is held back", async || {
        let before = written.load(Ordering::Relaxed);
        sleep(Duration::from_millis(500)).await;
        written.load(Ordering::Relaxed) == before
    })
    .await;
    (response, written.load(Ordering::Relaxed))
}

#[tokio::test]
async fn a_slow_reader_slows_the_worker_and_loses_nothing() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let (response, written) = flood(&gateway, &stubs[0]).await;
    assert!(written < FLOOD_BYTES, "the gateway took the whole reply");
    assert_eq!(gateway.metric("pointsman_worker_in_flight").await, 1.0);
    assert_eq!(response.bytes().await.unwrap().len(), FLOOD_BYTES);
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped_and_the_worker_is_not_blamed() {
    let (gateway, stubs) = fleet(1, &["--idle-timeout-secs", "2"]).await;
    let (response, _) = flood(&gateway, &stubs[0]).await;
    gateway.idle().await;
    assert!(response.bytes().await.is_err());
    assert_eq!(gateway.counted("pointsman_worker_failures_total").await, 0.0);
}
