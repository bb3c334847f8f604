//! WebSockets. The gateway reads no frame, so any bytes stand in for them.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Gateway, MODEL, Stub, fleet};

pub const FLAGS: [&str; 8] = [
    "--filter",
    "match_label",
    "--filter-set",
    "header=x-zone",
    "--filter-set",
    "label=zone",
    "--tenant-api-key",
    "red:R",
];

/// The status, and the connection after the head.
async fn handshake(gateway: &Gateway, path: &str, key: &str) -> (u16, TcpStream) {
    let upgrade = "connection: Upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==";
    let head =
        format!("GET {path} HTTP/1.1\r\nhost: a\r\n{upgrade}\r\nx-zone: eu\r\nauthorization: Bearer {key}\r\n\r\n");
    let (mut socket, mut head) = (gateway.dial(&head).await, Vec::new());
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    (str::from_utf8(&head[9..12]).unwrap().parse().unwrap(), socket)
}

/// For a gateway with [`FLAGS`], at either front door.
pub async fn are_relayed(gateway: &Gateway, stubs: &[Stub]) {
    gateway.patch(&stubs[1], serde_json::json!({"labels": {"zone": "eu"}})).await;
    let path = format!("/v1/realtime?model={MODEL}");
    assert_eq!(handshake(gateway, &path, "wrong").await.0, 401);
    assert_eq!(handshake(gateway, "/v1/responses", "R").await.0, 426);
    assert_eq!(handshake(gateway, &path, "R").await.0, 426);

    stubs[1].on_upgrade(async |mut call| {
        let accept = "sec-websocket-accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";
        call.write(format!("HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: websocket\r\n{accept}\r\n\r\nhello "))
            .await;
        call.echo().await
    });
    let (status, mut socket) = handshake(gateway, &path, "R").await;
    assert_eq!(status, 101);
    socket.write_all(b"again").await.unwrap();
    let mut heard = [0; 11];
    socket.read_exact(&mut heard).await.unwrap();
    assert_eq!(&heard, b"hello again");
    assert_eq!(gateway.worker_at(&stubs[1].url()).await["load"], 1);
    let seen = stubs[1].seen().into_iter().rfind(|seen| seen.target == path).unwrap();
    assert_eq!([seen.header("upgrade"), seen.header("authorization")], [Some("websocket"), None]);
    assert!(stubs[0].seen().iter().all(|seen| seen.target != path));
    drop(socket);
    gateway.idle().await;
}

#[tokio::test]
async fn a_websocket_passes_the_filters_and_is_load_until_it_closes() {
    let (gateway, stubs) = fleet(2, &FLAGS).await;
    are_relayed(&gateway, &stubs).await;
}
