//! The less common corners of HTTP.

use http::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rest;
use crate::support::{Call, Reply, chat, fleet};

#[tokio::test]
async fn replies_without_a_body_end_at_their_headers() {
    let (gateway, stubs) = fleet(1, &["--upstream-pool-idle-timeout-secs", "3600"]).await;
    stubs[0].on_post(async |mut call: Call| {
        let head = if call.seen.method == "HEAD" { "200 OK\r\ncontent-length: 42" } else { "204 No Content" };
        call.write(format!("HTTP/1.1 {head}\r\n\r\n")).await;
        call
    });
    let head = Reply::of(gateway.request(Method::HEAD, "/version")).await;
    assert_eq!((head.status, head.header("content-length")), (200, "42"));
    assert_eq!(gateway.ask("a").await.status, 204);
    assert_eq!(Reply::of(gateway.request(Method::DELETE, "/v1/responses/r")).await.status, 204);
    assert_eq!(stubs[0].posts()[2].reuses, 2);
    gateway.idle().await;
    assert_eq!(gateway.metric(r#"pointsman_requests_total{route="chat",status="204"}"#).await, 1.0);
}

#[tokio::test]
async fn a_workers_interim_replies_are_not_taken_for_its_answer() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].on_post(async |mut call: Call| {
        call.write("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n").await;
        call.complete().await
    });
    assert_eq!(gateway.ask("a").await.served_by(), stubs[0].port);
}

#[tokio::test]
async fn a_client_that_expects_100_gets_it_or_a_refusal() {
    let (gateway, stubs) = fleet(1, &["--max-payload-size", "100"]).await;
    let head = "POST /generate HTTP/1.1\r\nexpect: 100-continue\r\nconnection: close\r\ncontent-length:";
    let mut socket = gateway.dial(&format!("{head} 2\r\n\r\n")).await;
    let mut interim = [0; 25];
    socket.read_exact(&mut interim).await.unwrap();
    assert_eq!(&interim, b"HTTP/1.1 100 Continue\r\n\r\n");
    socket.write_all(b"{}").await.unwrap();
    assert!(rest(socket).await.unwrap().starts_with("HTTP/1.1 200"));
    assert_eq!(stubs[0].posts()[0].header("expect"), None);

    assert!(rest(gateway.dial(&format!("{head} 101\r\n\r\n")).await).await.unwrap().contains("HTTP/1.1 413"));
}

#[tokio::test]
async fn chunks_override_a_stated_length_both_ways() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let framed = "content-length: 1\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n3\r\n{ }\r\n0\r\n\r\n";
    stubs[0].say(&format!("HTTP/1.1 200 OK\r\n{framed}"));
    let reply = rest(gateway.dial(&format!("POST /generate HTTP/1.1\r\n{framed}")).await).await.unwrap();
    assert_eq!(stubs[0].posts()[0].body, b"{ }");
    assert!(reply.contains("{ }"), "{reply}");
}

#[tokio::test]
async fn a_put_is_placed_by_the_policy_as_a_post_is() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let reply = Reply::of(gateway.request(Method::PUT, "/generate").json(&chat("a"))).await;
    assert_eq!(gateway.decisions(reply.header("x-request-id")).await.len(), 1);
}
