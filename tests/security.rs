//! Keys, TLS, where prompts can go, and what is written down about them.

use std::path::Path;
use std::sync::Arc;

use http::Method;
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use tokio::net::{TcpListener, TcpStream};

use crate::faults::rest;
use crate::support::{CHAT, Gateway, Issued, MODEL, OWN_CALLS, Reply, Stub, chat, command, eventually, fleet, issue};

fn write(folder: &Path, name: &str, text: &str) -> String {
    std::fs::write(folder.join(name), text).unwrap();
    folder.join(name).to_str().unwrap().to_owned()
}

#[tokio::test]
async fn clients_need_one_of_their_keys_and_no_worker_sees_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path(), "keys", "\u{feff}from-file\r\n\r\n# a comment\r\n  last  ");
    let (gateway, stubs) = fleet(1, &["--client-api-key", "from-flag", "--client-api-key-file", &file]).await;
    let ask = |name: &str, value: &str| Reply::of(gateway.chat(&chat("a")).header(name, value));
    for key in ["from-flag", "from-file", "last"] {
        ask("authorization", &format!("bearer {key}")).await.served_by();
        ask("x-api-key", key).await.served_by();
    }
    for value in ["Bearer from-fla", "Bearer from-flag2", "Bearer ", "Bearer # a comment", "from-flag", "Basic last"] {
        assert_eq!(ask("authorization", value).await.error(), (401, "invalid_api_key".into()), "{value}");
    }
    for (path, status) in [("/v1/models", 401), ("/get_server_info", 401), ("/health", 200), ("/readiness", 200)] {
        assert_eq!(gateway.get(path).await.status, status, "{path}");
    }
    assert_eq!(gateway.post("/finish_session?session_id=a", &chat("a")).await.status, 401);
    let posts = stubs[0].posts();
    assert_eq!(posts.len(), 6);
    assert!(posts.iter().all(|seen| seen.header("authorization").or(seen.header("x-api-key")).is_none()));
}

#[tokio::test]
async fn the_workers_key_goes_on_every_call_and_opens_nothing_here() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path(), "key", "engine\r\n");
    for flags in [["--api-key", "engine"], ["--api-key-file", &file]] {
        let (gateway, stubs) = fleet(1, &[&flags[..], &["--client-api-key", "client"]].concat()).await;
        Reply::of(gateway.chat(&chat("a")).bearer_auth("client")).await.served_by();
        Reply::of(gateway.request(Method::GET, "/version").bearer_auth("client")).await;
        assert_eq!(Reply::of(gateway.chat(&chat("a")).bearer_auth("engine")).await.status, 401);
        assert_eq!(Reply::of(gateway.request(Method::TRACE, "/").bearer_auth("client")).await.status, 405);
        let seen = stubs[0].seen();
        for path in ["/health", "/v1/models", CHAT, "/version"] {
            assert!(seen.iter().any(|seen| seen.target == path), "{path}");
        }
        assert!(seen.iter().all(|seen| seen.header("authorization") == Some("Bearer engine")));
    }
}

#[tokio::test]
async fn the_public_port_speaks_tls_and_nothing_else() {
    let (folder, issued) = (tempfile::tempdir().unwrap(), issue());
    let cert = write(folder.path(), "cert", &format!("\u{feff}{}", issued.certificate.pem().replace('\n', "\r\n")));
    let key = write(folder.path(), "key", &issued.key);
    let (gateway, stubs) = fleet(1, &["--tls-cert-path", &cert, "--tls-key-path", &key]).await;
    let authority = reqwest::Certificate::from_pem(issued.authority.as_bytes()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build().unwrap();
    assert!(gateway.chat(&chat("plain")).send().await.is_err());
    Reply::of(client.post(format!("https://{}{CHAT}", gateway.address)).json(&chat("a"))).await.served_by();
    assert_eq!(stubs[0].posts().len(), 1);
}

/// Puts TLS in front of a stub, and returns the port.
async fn behind_tls(stub: &Stub, issued: &Issued) -> u16 {
    #[allow(deprecated, reason = "it is the provider that the gateway uses")]
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let key = PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).unwrap();
    let config = builder.with_single_cert(vec![issued.certificate.der().clone()], key).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, plain_port) = (listener.local_addr().unwrap().port(), stub.port);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                let (mut tls, mut plain) = (handshake.await?, TcpStream::connect(("127.0.0.1", plain_port)).await?);
                tokio::io::copy_bidirectional(&mut tls, &mut plain).await
            });
        }
    });
    port
}

#[tokio::test]
async fn a_worker_is_reached_over_tls_only_with_a_trusted_certificate_for_its_name() {
    let (folder, trusted) = (tempfile::tempdir().unwrap(), issue());
    let (good, bad) = (Stub::start(MODEL).await, Stub::start(MODEL).await);
    let urls = [
        format!("https://127.0.0.1:{}", behind_tls(&good, &trusted).await),
        format!("https://127.0.0.1:{}", behind_tls(&bad, &issue()).await),
        format!("https://localhost:{}", behind_tls(&bad, &trusted).await),
    ];
    let authority = write(folder.path(), "authority", &trusted.authority);
    let gateway = Gateway::start(&["--ca-cert-paths", &authority, "--worker-urls", &urls.join(" ")]).await;
    gateway.metric_reaches("pointsman_worker_healthy", 1.0).await;
    eventually("both refusals are logged", async || gateway.logged("the worker is not ready").len() >= 2).await;
    for row in gateway.logged("the worker is not ready") {
        assert!(row["cause"].as_str().unwrap().contains("certificate"), "{row}");
    }
    for n in 0..5 {
        assert_eq!(gateway.post(CHAT, &chat(&n.to_string().repeat(200_000))).await.served_by(), good.port);
    }
    assert!(bad.seen().is_empty());
}

#[tokio::test]
async fn neither_a_redirect_nor_a_proxy_variable_sends_anything_elsewhere() {
    let (worker, elsewhere) = (Stub::start(MODEL).await, Stub::start(MODEL).await);
    let mut command = command();
    for name in ["http_proxy", "https_proxy", "all_proxy"] {
        command.env(name, elsewhere.url()).env(name.to_uppercase(), elsewhere.url());
    }
    command.env_remove("no_proxy").env_remove("NO_PROXY");
    command.args(["--health-check-interval-secs", "0.1", "--worker-urls", &worker.url()]);
    let gateway = Gateway::from_command(&mut command).await;
    gateway.all_healthy().await;
    let absolute = format!("POST {}/generate HTTP/1.0\r\ncontent-length: 2\r\n\r\n{{}}", elsewhere.url());
    assert!(rest(gateway.dial(&absolute).await).await.unwrap().contains(&format!(":{}}}", worker.port)));

    let redirect = format!("HTTP/1.1 307 X\r\nlocation: {}/health\r\ncontent-length: 0\r\n\r\n", elsewhere.url());
    worker.say(&redirect);
    assert_eq!(gateway.post(CHAT, &chat("a")).await.status, 307);
    worker.on_get(move |mut call| {
        let redirect = redirect.clone();
        async move {
            call.write(redirect).await;
            call
        }
    });
    gateway.metric_reaches("pointsman_worker_healthy", 0.0).await;
    assert!(elsewhere.seen().is_empty());
}

#[tokio::test]
async fn no_spelling_of_a_control_route_reaches_a_worker() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let absolute = format!("{}/sleep", stubs[0].url());
    let spellings = r"/sleep /sleep/ //sleep /./sleep /v1/../sleep /v1/chat/completions/../../../sleep /%73leep /%2573leep
        /SLEEP /sleep;a /sleep?a=/v1/completions /sleep#/v1/completions /sleep%00 /v1/%2e%2e/pause /v1%2f..%2fpause
        /v1\..\pause /%252525252573leep /%ff/sleep /v1/completions/.. /pd_role_switch /checkpoint/prepare *";
    for target in spellings.split_whitespace().chain([&*absolute]) {
        for method in ["POST", "GET", "PUT"] {
            let reply = rest(gateway.dial(&format!("{method} {target} HTTP/1.0\r\n\r\n")).await).await.unwrap();
            assert!(matches!(&reply[9..12], "400" | "403"), "{method} {target}: {reply}");
        }
    }
    assert!(stubs[0].seen().iter().all(|seen| OWN_CALLS.contains(&&*seen.target)));
}

#[tokio::test]
async fn prompts_and_keys_are_in_no_log_record_or_metric() {
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
    let urls = format!("{} http://user:SECRET@127.0.0.1:{}", stubs[0].url(), stubs[1].port);
    let keys = ["--api-key", "SECRET-w", "--client-api-key", "SECRET-c", "--admin-api-key", "SECRET-a"];
    let gateway = Gateway::start(&[&keys[..], &["--log-level", "debug", "--worker-urls", &urls]].concat()).await;
    gateway.metric_reaches("pointsman_worker_healthy", 2.0).await;
    let send = |body: String, key: &str| {
        let request = gateway.request(Method::POST, &format!("{CHAT}?key=SECRET")).header("x-request-id", "id");
        Reply::of(request.header("x-session-id", "SECRET").bearer_auth(key).body(body))
    };
    let prompt = chat("SECRET prompt").to_string();
    let mut statuses =
        vec![send(prompt.clone(), "SECRET-c").await.status, send(prompt.clone(), "SECRET-x").await.status];
    statuses.push(send(prompt[..prompt.len() - 4].to_owned(), "SECRET-c").await.status);
    statuses.push(send(r#"{"model": "SECRET"}"#.to_owned(), "SECRET-c").await.status);
    stubs[0].say("SECRET prompt\r\n\r\n");
    stubs[1].say("HTTP/1.1 500 SECRET\r\n\r\nSECRET prompt");
    statuses.push(send(prompt, "SECRET-c").await.status / 100);
    assert_eq!(statuses, [200, 401, 400, 404, 5]);

    eventually("all are logged", async || gateway.logged("finished").len() == 5).await;
    let mut written = gateway.log();
    for path in ["/admin/decisions/id", "/metrics"] {
        let reply = Reply::of(gateway.admin(Method::GET, path).bearer_auth("SECRET-a")).await;
        assert_eq!(reply.status, 200);
        written += std::str::from_utf8(&reply.body).unwrap();
    }
    assert!(!gateway.logged("candidate").is_empty());
    assert_eq!(written.lines().find(|line| line.contains("SECRET")), None);
}
