//! With real llama.cpp workers, the official clients and nginx.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use http::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Reading, with};
use crate::commands::{REPOSITORY, Ran};
use crate::engines::Engine;
use crate::support::{CHAT, Gateway, Reply, Server, eventually, free_port, setting};

const STORY: &str = "Write a long story about a train that crosses the mountains.";

fn greedy(fields: Value) -> Value {
    with(json!({"model": "smol", "stream": true, "temperature": 0, "max_tokens": 120, "ignore_eos": true}), fields)
}

fn story() -> Value {
    greedy(json!({"messages": [{"role": "user", "content": STORY}], "stream_options": {"include_usage": true}}))
}

#[tokio::test]
#[ignore = "needs llama-server and a model"]
async fn a_stream_whose_engine_is_killed_has_the_text_and_the_usage_of_an_unbroken_one() {
    // In larger batches, a prompt's arithmetic differs a little from the output's, which can turn a near tie.
    let mut engines = [(); 2].map(|()| Engine::with(&["--ubatch-size", "1"]));
    let gateway = Gateway::start(&["--worker-urls", &engines[0].url, &engines[1].url]).await;
    for (path, body, signal) in [
        (CHAT, story(), Signal::KILL),
        (CHAT, story(), Signal::TERM),
        ("/v1/completions", greedy(json!({"prompt": STORY})), Signal::KILL),
        ("/completion", greedy(json!({"prompt": [6403, 1980, 253, 655]})), Signal::KILL),
    ] {
        gateway.all_healthy().await;
        let start = || Reading::of(gateway.request(Method::POST, path).json(&body));
        let mut whole = start().await;
        assert!(whole.finish().await);

        let (mut broken, continued) = (start().await, gateway.metric("pointsman_continued_streams_total").await);
        broken.until("data:", 10).await;
        let at = usize::from(gateway.worker_at(&engines[0].url).await["load"] == 0);
        engines[at].signal(signal);
        assert!(broken.finish().await, "{}", broken.text);
        assert_eq!(broken.output(), whole.output(), "{path}");
        assert_eq!(gateway.metric("pointsman_continued_streams_total").await, continued + 1.0);
        let counts = |reading: &Reading| {
            let (last, keys) = (
                reading.events().pop().unwrap(),
                ["/usage/total_tokens", "/usage/completion_tokens", "/tokens_predicted"],
            );
            keys.map(|key| last.pointer(key).cloned())
        };
        assert_eq!(counts(&broken), counts(&whole));
        let events = broken.events();
        assert!(events.iter().all(|event| event["id"] == events[0]["id"]));
        eventually("it is down", async || gateway.worker_at(&engines[at].url).await["is_healthy"] == false).await;
        engines[at].restart();
    }
}

/// The procedure of docs/maintenance.md.
#[tokio::test]
#[ignore = "needs llama-server and a model"]
async fn three_workers_and_the_gateway_are_restarted_under_load_and_nothing_is_lost() {
    let mut engines = [Engine::start(), Engine::start(), Engine::start()];
    let urls = engines.each_ref().map(|engine| engine.url.clone());
    let flags = ["--worker-urls", &urls[0], &urls[1], &urls[2], "--tenant-api-key", "red:R"];
    let mut gateway = Gateway::start(&flags).await;
    gateway.all_healthy().await;
    let (stop, served, request) = (AtomicBool::new(false), AtomicUsize::new(0), gateway.request(Method::POST, CHAT));
    let client = async |stream: bool| {
        while !stop.load(SeqCst) {
            let body = with(story(), json!({"stream": stream, "max_tokens": 12}));
            let reply = Reply::of(request.try_clone().unwrap().bearer_auth("R").json(&body)).await;
            assert!(String::from_utf8_lossy(&reply.body).contains(r#""completion_tokens":12,"#), "{reply:?}");
            served.fetch_add(1, SeqCst);
        }
    };
    let operator = async {
        let serves_on = async || {
            let so_far = served.load(SeqCst);
            eventually("requests are served", async || served.load(SeqCst) > so_far + 3).await;
        };
        for engine in &mut engines {
            serves_on().await;
            gateway.typed(&["workers", "drain", &engine.url, "--wait"]).await.ok();
            engine.restart();
            gateway.typed(&["workers", "resume", &engine.url, "--wait"]).await.ok();
        }
        assert_eq!(gateway.metric("pointsman_continued_streams_total").await, 0.0);
        let next = gateway.upgraded(&flags).await;
        std::mem::replace(&mut gateway, next).exits_with_0().await;
        serves_on().await;
        stop.store(true, SeqCst);
    };
    tokio::join!(join_all([true, true, false].map(client)), operator);
    println!("{} requests, and none lost", served.load(SeqCst));
}

#[tokio::test]
#[ignore = "needs llama-server, a model, nginx and the clients' Python packages"]
async fn behind_nginx_the_official_clients_sit_out_a_wait_and_raise_a_late_refusal() {
    let (engine, folder, port) = (Engine::start(), tempfile::tempdir().unwrap(), free_port());
    let flags = ["--sse-keepalive-secs", "0.2", "--worker-wait-secs", "12", "--worker-urls", &engine.url];
    let gateway = Gateway::start(&flags).await;
    gateway.all_healthy().await;
    // All is at its default but the timeout, which is scaled down with the keep-alives.
    let site = format!(
        "listen 127.0.0.1:{port}; location / {{ proxy_pass http://{}; proxy_read_timeout 4s; }}",
        gateway.address
    );
    let paths =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).join(" ");
    let config = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths} server {{ {site} }} }}"
    );
    std::fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let mut nginx = Command::new(setting("POINTSMAN_TEST_NGINX"));
    let _nginx =
        Server::start(nginx.arg("-p").arg(folder.path()).args(["-c", "nginx.conf", "-e", "stderr"]), port).await;

    let mut clients = Command::new(setting("POINTSMAN_TEST_PYTHON"));
    clients.arg(format!("{REPOSITORY}/tests/engines/waiting.py"));
    clients.args([
        format!("http://127.0.0.1:{port}"),
        format!("http://{}/workers/{}", gateway.admin_address, &engine.url[7..]),
    ]);
    Ran::of(clients).await.ok();
}
