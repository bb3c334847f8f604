//! Several gateways that share their state through a real Valkey.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::{
    Gateway, Reply, Server, Stub, chat, command, eventually, fleet, free_port, issue, setting, streamed_chat,
};

const NOT_SHARED: &str = "state is not being shared";

pub async fn valkey(port: u16, flags: &[&str]) -> Server {
    let mut command = Command::new(setting("POINTSMAN_TEST_VALKEY"));
    Server::start(command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]).args(flags), port)
        .await
}

async fn replica(stubs: &[Stub], port: u16) -> Gateway {
    let gateway = Gateway::over(stubs, &["--share-state", &format!("redis://127.0.0.1:{port}")]).await;
    gateway.metric_reaches("pointsman_share_connected", 1.0).await;
    gateway
}

/// Stubs that answer a stream with one token and then keep it open.
async fn workers(count: usize) -> Vec<Stub> {
    let stubs = join_all((0..count).map(|_| Stub::start(crate::support::MODEL))).await;
    for stub in &stubs {
        stub.on_post(async |mut call| {
            if call.seen.body.is_empty() || call.seen.json()["stream"] != true {
                return call.complete().await;
            }
            call.start_stream().await;
            call.token("a").await;
            call.abandoned().await
        });
    }
    stubs
}

/// The worker that served the prompt, and how much of it was believed to be cached there.
async fn served(gateway: &Gateway, text: &str) -> (u16, u64) {
    let reply = Reply::of(gateway.chat(&chat(text))).await;
    let decision = gateway.decisions(reply.header("x-request-id")).await.remove(0);
    let chosen = decision["candidates"].as_array().unwrap().iter().find(|row| row["chosen"] == true).cloned();
    (reply.served_by(), chosen.unwrap()["cached_tokens"].as_u64().unwrap())
}

/// Sends a prompt in a session of its own. Once another replica counts that session, it has heard of the prompt.
async fn place(gateway: &Gateway, text: &str) -> u16 {
    Reply::of(gateway.chat(&chat(text)).header("x-session-id", &text[..8])).await.served_by()
}

fn prompt(number: usize) -> String {
    format!("secret{number:02} ").repeat(2000)
}

#[tokio::test]
async fn without_its_server_a_replica_routes_alone_says_so_and_shows_no_password() {
    let stub = Stub::start("none").await;
    stub.stop().await;
    let (gateway, _stubs) = fleet(1, &["--share-state", &format!("redis://:hunter2@127.0.0.1:{}", stub.port)]).await;
    eventually("a warning", async || !gateway.logged(NOT_SHARED).is_empty()).await;
    assert_eq!(served(&gateway, &prompt(0)).await.1, 0);
    assert_eq!(gateway.metric("pointsman_share_connected").await, 0.0);
    assert!(!gateway.log().contains("hunter2"));

    let mut push = command();
    push.args(["policy", "push", "random", "--admin-url", &format!("http://{}", gateway.admin_address)]);
    assert!(String::from_utf8(push.output().unwrap().stdout).unwrap().contains("changes only this replica"));

    let refused = command().args(["config", "check", "--share-state", "http://:hunter2@a"]).output().unwrap();
    let error = String::from_utf8(refused.stderr).unwrap();
    assert!(error.contains("expected redis://HOST:PORT") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn replicas_follow_each_others_caches_sessions_and_flushes_and_a_new_one_warms_up() {
    let (port, stubs) = (free_port(), workers(4).await);
    let _valkey = valkey(port, &[]).await;
    let (first, second) = (replica(&stubs, port).await, replica(&stubs, port).await);
    let mut homes = Vec::new();
    for number in 0..8 {
        homes.push(place(&first, &prompt(number)).await);
    }
    let late = replica(&stubs, port).await;
    for other in [&late, &second] {
        other.metric_reaches("pointsman_sessions", 8.0).await;
    }
    for (number, home) in homes.into_iter().enumerate() {
        let (worker, cached) = served([&second, &late][number % 2], &prompt(number)).await;
        assert!(worker == home && cached > 4000, "{number}: {worker} {cached}");
    }

    assert_eq!(Reply::of(second.admin(Method::POST, "/flush_cache")).await.status, 200);
    second.post("/finish_session?session_id=secret03", &Value::Null).await;
    first.metric_reaches("pointsman_sessions", 7.0).await;
    assert_eq!(served(&first, &prompt(0)).await.1, 0);

    let mut server = redis::Client::open(("127.0.0.1", port)).unwrap().get_connection().unwrap();
    let entries: Vec<(String, Vec<Vec<u8>>)> =
        redis::cmd("XRANGE").arg(&["pointsman:replicas:1", "-", "+"]).query(&mut server).unwrap();
    let stored: Vec<u8> = entries.into_iter().flat_map(|(_, fields)| fields.concat()).collect();
    assert!(stored.len() > 8000 && !stored.windows(6).any(|bytes| bytes == b"secret"));
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn load_is_seen_everywhere_and_goes_with_its_request_its_replica_or_the_server() {
    let (port, stubs) = (free_port(), workers(2).await);
    let server = valkey(port, &[]).await;
    let (mut busy, watcher) = (replica(&stubs, port).await, replica(&stubs, port).await);
    let open = async |gateway: &Gateway| gateway.chat(&streamed_chat("short")).send().await.unwrap();
    let (kept, ended) = (open(&busy).await, open(&busy).await);
    watcher.metric_reaches("pointsman_worker_in_flight", 2.0).await;
    watcher.metric_reaches("pointsman_worker_prefill_tokens", 0.0).await;
    drop(ended);
    watcher.metric_reaches("pointsman_worker_in_flight", 1.0).await;

    server.signal(Signal::STOP);
    watcher.idle().await;
    eventually("a warning", async || !watcher.logged(NOT_SHARED).is_empty()).await;
    server.signal(Signal::CONT);
    watcher.metric_reaches("pointsman_worker_in_flight", 1.0).await;

    busy.process.kill().unwrap();
    watcher.idle().await;
    watcher.metric_reaches("pointsman_share_replicas", 0.0).await;
    drop(kept);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn killing_the_server_or_a_replica_under_load_fails_no_request() {
    let (port, stubs) = (free_port(), workers(4).await);
    let server = valkey(port, &[]).await;
    let survivors = [replica(&stubs, port).await, replica(&stubs, port).await];
    let (victim, done) = (replica(&stubs, port).await, AtomicBool::new(false));
    let load = join_all((0..8).map(async |client| {
        while !done.load(Ordering::Relaxed) {
            Reply::of(survivors[client % 2].chat(&chat(&prompt(client)))).await.served_by();
        }
    }));
    let all_reach =
        async |name, value| join_all(survivors.iter().map(|replica| replica.metric_reaches(name, value))).await;
    let faults = async {
        let _stream = victim.chat(&streamed_chat("short")).send().await.unwrap();
        all_reach("pointsman_share_replicas", 2.0).await;
        drop(victim);
        all_reach("pointsman_share_replicas", 1.0).await;
        drop(server);
        all_reach("pointsman_share_replicas", 0.0).await;
        let restarted = valkey(port, &[]).await;
        all_reach("pointsman_share_replicas", 1.0).await;
        done.store(true, Ordering::Relaxed);
        restarted
    };
    let _restarted = tokio::join!(load, faults);
    join_all(survivors.iter().map(Gateway::idle)).await;
    let home = place(&survivors[0], &prompt(50)).await;
    survivors[1].metric_reaches("pointsman_sessions", 1.0).await;
    assert_eq!(served(&survivors[1], &prompt(50)).await.0, home);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn the_server_is_reached_over_tls_with_a_password_and_each_mistake_is_named() {
    let (folder, issued, port) = (tempfile::tempdir().unwrap(), issue(), free_port().to_string());
    let files = [("ca", issued.authority), ("cert", issued.certificate.pem()), ("key", issued.key)];
    let [ca, cert, key] = files.map(|(name, text)| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).to_str().unwrap().to_owned()
    });
    let tls = ["--tls-port", &port, "--tls-cert-file", &cert, "--tls-key-file", &key, "--tls-auth-clients", "no"];
    let _valkey = valkey(free_port(), &[&tls[..], &["--requirepass", "p@ss/word"]].concat()).await;
    let (bare, full) = (format!("rediss://127.0.0.1:{port}"), format!("rediss://:p%40ss%2Fword@127.0.0.1:{port}"));
    let start = async |url, flags: &[&str]| Gateway::start(&[&["--share-state", url], flags].concat()).await;
    for gateway in [
        start(&full, &["--ca-cert-paths", &ca]).await,
        start(&bare, &["--ca-cert-paths", &ca, "--share-state-password", "p@ss/word"]).await,
    ] {
        gateway.metric_reaches("pointsman_share_connected", 1.0).await;
    }
    for (gateway, cause) in [
        (start(&full, &[]).await, "certificate"),
        (start(&bare, &["--ca-cert-paths", &ca, "--share-state-password", "wrong"]).await, "password"),
    ] {
        eventually("a warning", async || !gateway.logged(NOT_SHARED).is_empty()).await;
        let said = gateway.logged(NOT_SHARED)[0]["cause"].clone();
        assert!(said.as_str().unwrap().to_lowercase().contains(cause), "{said}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs valkey-server"]
async fn a_tenants_cap_holds_through_a_burst_on_three_replicas_and_each_keeps_to_its_part_without_the_server() {
    let (stubs, port) = ([Stub::start(crate::support::MODEL).await], free_port());
    let counts = Arc::new(Mutex::new((0, 0)));
    let counted = counts.clone();
    stubs[0].on_post(move |call| {
        let counts = counted.clone();
        async move {
            let change = |step: i32| {
                let (running, most) = &mut *counts.lock().unwrap();
                *running += step;
                *most = (*most).max(*running);
            };
            change(1);
            tokio::time::sleep(Duration::from_millis(20)).await;
            change(-1);
            call.complete().await
        }
    });
    let server = valkey(port, &[]).await;
    let url = format!("redis://127.0.0.1:{port}");
    let flags = ["--share-state", &url, "--filter", "fair_share", "--filter-set", "tenant_max_in_flight=3"];
    let replicas = join_all([(); 3].map(|()| Gateway::over(&stubs, &flags))).await;
    let most_in_a_burst = async || {
        let send = |number: usize| Reply::of(replicas[number % 3].chat(&chat("a")).header("x-tenant-id", "t"));
        assert!(join_all((0..60).map(send)).await.iter().all(|reply| reply.status == 200));
        std::mem::take(&mut counts.lock().unwrap().1)
    };
    for replica in &replicas {
        replica.metric_reaches("pointsman_share_replicas", 2.0).await;
    }
    assert!(most_in_a_burst().await <= 3);
    drop(server);
    assert!(most_in_a_burst().await <= 3);
}
