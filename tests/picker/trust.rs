//! Who is given the workers' keys.

use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::calls::Call;
use super::{OFF_LOOPBACK, PICKER_KEY, PLAIN};
use crate::commands::pointsman;
use crate::faults::rest;
use crate::support::{Gateway, MODEL, Stub, eventually, fleet};

const REFUSED: &str = "proxy_not_authenticated";

/// The picker's first answer, to a call with that gRPC metadata about a request with those headers.
async fn answer(gateway: &Gateway, metadata: &[(&str, &str)], headers: &[(&str, &str)]) -> String {
    Call::chat_as(gateway, metadata, headers, Vec::new()).await.next().await
}

#[tokio::test]
async fn a_start_that_could_only_refuse_its_proxy_says_so() {
    let off_loopback = "config check --picker-port 0 --picker-host 0.0.0.0";
    for (flags, reason) in [
        ("--api-key K", "--picker-api-key or --picker-client-ca"),
        ("--worker-urls http://u:p@127.0.0.1:1", "--picker-api-key or --picker-client-ca"),
        ("--discover-dns http://u:p@localhost:1", "--picker-api-key or --picker-client-ca"),
        ("--api-key K --picker-api-key=", "--picker-api-key is empty"),
        ("--picker-client-ca missing.pem", "--picker-client-ca"),
        ("--picker-client-ca ca.pem --picker-plaintext", "needs TLS"),
    ] {
        pointsman(&format!("{off_loopback} {flags}").split(' ').collect::<Vec<_>>()).await.fails_with(reason);
    }
    for flags in ["--client-api-key C", "--api-key K --picker-api-key P", "--api-key K --picker-host ::1"] {
        pointsman(&format!("{off_loopback} {flags}").split(' ').collect::<Vec<_>>()).await.ok();
    }
}

#[tokio::test]
async fn a_key_that_a_worker_gets_later_goes_to_an_unproved_proxy_only_on_loopback() {
    for (host, is_given) in [("--picker-host=127.0.0.1", true), (OFF_LOOPBACK, false)] {
        let (gateway, stubs) = fleet(1, &[&PLAIN[..], &[host]].concat()).await;
        let without_keys = answer(&gateway, &[], &[("authorization", "Bearer the-clients-own")]).await;
        assert!(without_keys.contains(&format!("127.0.0.1:{}", stubs[0].port)), "{without_keys}");

        let keyed = Stub::start(MODEL).await;
        gateway.manage_with("POST /workers", json!({"url": keyed.url(), "api_key": "S3CRET"})).await;
        gateway.all_healthy().await;
        gateway.manage(&format!("DELETE /workers/{}", stubs[0].url())).await;
        let with_key = answer(&gateway, &[(PICKER_KEY, "made-up")], &[]).await;
        assert_eq!(with_key.contains("Bearer S3CRET"), is_given, "{with_key}");
        assert_eq!(with_key.contains(REFUSED) && with_key.contains("--picker-api-key"), !is_given, "{with_key}");
        gateway.idle().await;
    }
}

#[tokio::test]
async fn the_pickers_key_is_needed_on_every_call_and_follows_its_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "first # Envoy\nsecond\n").unwrap();
    let flags = ["--api-key", "S3CRET", "--picker-api-key-file", file.path().to_str().unwrap()];
    let (gateway, _stubs) = fleet(1, &[&PLAIN[..], &flags].concat()).await;
    assert!(answer(&gateway, &[(PICKER_KEY, "first")], &[]).await.contains("Bearer S3CRET"));
    let by_header = answer(&gateway, &[], &[(PICKER_KEY, "second")]).await;
    assert!(by_header.contains("Bearer S3CRET") && by_header.contains(PICKER_KEY), "the header is to be removed");
    for wrong in [&[][..], &[(PICKER_KEY, "")], &[(PICKER_KEY, "firs")], &[(PICKER_KEY, "S3CRET")]] {
        let refusal = answer(&gateway, wrong, wrong).await;
        assert!(refusal.contains(REFUSED) && !refusal.contains("S3CRET"), "{refusal}");
    }

    std::fs::write(&file, "").unwrap();
    eventually("it is revoked", async || answer(&gateway, &[(PICKER_KEY, "first")], &[]).await.contains(REFUSED)).await;
    assert!(answer(&gateway, &[], &[]).await.contains(REFUSED));
    eventually("a warning", async || !gateway.logged("the picker refuses a call").is_empty()).await;
    assert!(!gateway.log().contains("S3CRET"));
}

#[tokio::test]
async fn the_log_names_a_plaintext_client_of_the_tls_port() {
    let gateway = Gateway::start(&["--picker-port", "0"]).await;
    let mut socket = tokio::net::TcpStream::connect(gateway.picker_address("picker_address")).await.unwrap();
    let client = socket.local_addr().unwrap().to_string();
    socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    _ = rest(socket).await;
    let rows = || gateway.logged("a client speaks plaintext to a TLS port");
    eventually("a warning", async || !rows().is_empty()).await;
    assert_eq!(rows()[0]["client"], client);
}
