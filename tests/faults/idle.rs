//! Connections that clients keep open between requests.

use std::process::{Command, Stdio};

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rest;
use crate::support::{Gateway, MODEL, Stub, command, fleet, streamed_chat};

const HEALTH: &str = "GET /health HTTP/1.1\r\n\r\n";

/// Reads one reply, up to the text that it ends with.
async fn reply(socket: &mut TcpStream, end: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(end) {
        text.push(socket.read_u8().await.unwrap().into());
    }
    text
}

#[tokio::test]
async fn an_idle_connection_outlasts_the_limit_on_headers_which_holds_for_its_next_request() {
    let (gateway, _stubs) = fleet(1, &["--client-timeout-secs", "1", "--client-api-key", "K"]).await;
    let mut answered = gateway.dial(HEALTH).await;
    reply(&mut answered, "\r\n\r\nOK").await;
    // This one's body arrives after its reply, and must not be taken for the start of another request.
    let mut refused = gateway.dial("POST /generate HTTP/1.1\r\ncontent-length: 2\r\n\r\n").await;
    assert!(reply(&mut refused, "}}").await.starts_with("HTTP/1.1 401"));
    refused.write_all(b"{}").await.unwrap();

    for _ in 0..2 {
        assert_eq!(rest(gateway.dial("GET /hea").await).await.unwrap(), "");
    }
    for mut idle in [answered, refused] {
        idle.write_all(HEALTH.as_bytes()).await.unwrap();
        assert!(reply(&mut idle, "\r\n\r\nOK").await.starts_with("HTTP/1.1 200"));
        idle.write_all(b"GET /hea").await.unwrap();
        assert_eq!(rest(idle).await.unwrap(), "");
    }
}

#[tokio::test]
async fn at_the_limit_idle_connections_make_room_and_streams_go_on() {
    /// What 64 file descriptors allow.
    const MAX_CONNECTIONS: usize = 16;
    let stub = Stub::start(MODEL).await;
    let (inner, mut shell) = (command(), Command::new("sh"));
    shell.args(["-c", r#"ulimit -n 64 && exec "$0" "$@""#]).arg(inner.get_program()).stdin(Stdio::null());
    shell.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let gateway = Gateway::from_command(shell.args(["--client-timeout-secs=3600", "--worker-urls", &stub.url()])).await;
    gateway.all_healthy().await;
    let mut idle = Vec::new();
    for _ in 0..MAX_CONNECTIONS - 2 {
        let mut socket = gateway.dial(HEALTH).await;
        assert!(!reply(&mut socket, "\r\n\r\nOK").await.contains("connection: close"));
        idle.push(socket);
    }

    let gate = stub.hold_streams();
    let streams = join_all((0..MAX_CONNECTIONS / 2).map(|_| gateway.chat(&streamed_chat("a")).send())).await;
    gate.add_permits(streams.len());
    for stream in streams {
        assert!(stream.unwrap().text().await.unwrap().ends_with("[DONE]\n\n"));
    }
    futures_util::future::select_all(idle.into_iter().map(|socket| Box::pin(rest(socket)))).await.0.unwrap();
}
