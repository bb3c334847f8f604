//! `--upgrade`, SIGHUP, and certificates that change.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::IN_TURN;
use crate::commands::pointsman;
use crate::support::{Call, Config, Gateway, MODEL, RELOADED, Reply, Stub, chat, command, eventually, fleet, issue};

impl Gateway {
    fn ports(&self) -> [&str; 4] {
        let [public, admin] = [&self.address, &self.admin_address].map(|address| address.rsplit_once(':').unwrap().1);
        ["--port", public, "--admin-port", admin]
    }

    /// Returns once the new one listens.
    pub(super) async fn upgraded(&self, flags: &[&str]) -> Self {
        Self::launch(command().arg("--upgrade").args(self.ports()).args(flags)).await
    }

    pub(super) async fn exits_with_0(&mut self) {
        eventually("it exits", async || self.process.try_wait().unwrap().is_some()).await;
        assert_eq!(self.process.wait().unwrap().code(), Some(0));
    }
}

#[tokio::test]
async fn no_request_fails_while_one_gateway_after_another_takes_over() {
    let (mut gateway, stubs) = fleet(2, &[]).await;
    let (stop, served, urls) = (AtomicBool::new(false), AtomicUsize::new(0), [stubs[0].url(), stubs[1].url()]);
    let request = gateway.chat(&chat("a"));
    let client = async |keeps_connection: bool| {
        while !stop.load(SeqCst) {
            let request = request.try_clone().unwrap();
            Reply::of(if keeps_connection { request } else { request.header("connection", "close") }).await.served_by();
            served.fetch_add(1, SeqCst);
        }
    };
    let operator = async {
        for _ in 0..3 {
            let next = gateway.upgraded(&["--worker-urls", &urls[0], &urls[1]]).await;
            std::mem::replace(&mut gateway, next).exits_with_0().await;
            let so_far = served.load(SeqCst);
            eventually("the new one serves", async || served.load(SeqCst) > so_far + 10).await;
        }
        stop.store(true, SeqCst);
    };
    tokio::join!(join_all([true, true, true, false].map(client)), operator);
}

#[tokio::test]
async fn the_old_gateway_finishes_its_stream_and_the_new_one_has_its_state_and_sees_its_load() {
    let (stubs, folder) = ([Stub::start(MODEL).await, Stub::start(MODEL).await], tempfile::tempdir().unwrap());
    let (url, kept) = (stubs[0].url(), ["--state-dir", folder.path().to_str().unwrap()]);
    for storage in [&["--no-state"][..], &kept] {
        let flags = [&["--worker-urls", &url][..], storage].concat();
        let mut old = Gateway::start(&flags).await;
        old.all_healthy().await;
        old.typed(&["policy", "push", "random"]).await.ok();
        old.typed(&["filter", "push", "rate_limit", "--set", "requests_per_minute=2"]).await.ok();
        let stream = old.held_stream(&stubs[0]).await;
        old.manage_with("POST /workers", json!({"url": stubs[1].url()})).await;
        old.patch(&stubs[0], json!({"draining": true})).await;

        let new = old.upgraded(&flags).await;
        eventually("the old one has retired", async || !old.logged("another gateway has taken over").is_empty()).await;
        assert_eq!(new.manage("GET /admin/policy").await.json()["name"], "random");
        eventually("its stream is counted", async || new.worker_at(&url).await["load"] == 1).await;
        assert_eq!(Reply::of(new.chat(&chat("a"))).await.served_by(), stubs[1].port);
        assert_eq!(Reply::of(new.chat(&chat("a"))).await.status, 429);
        assert!(old.process.try_wait().unwrap().is_none());
        stream.finishes().await;
        old.exits_with_0().await;
        new.typed(&["workers", "drain", &url, "--wait"]).await.ok();
        new.typed(&["policy", "push", "least_load"]).await.ok();
    }
    assert_eq!(Gateway::start(&kept).await.manage("GET /admin/policy").await.json()["name"], "least_load");
}

#[tokio::test]
async fn the_load_of_a_gateway_reaches_the_one_after_the_next() {
    let (mut first, stubs) = fleet(1, &[]).await;
    let (stream, url) = (first.held_stream(&stubs[0]).await, stubs[0].url());
    let mut second = first.upgraded(&["--worker-urls", &url]).await;
    let third = second.upgraded(&["--worker-urls", &url]).await;
    eventually("its stream is counted", async || third.worker_at(&url).await["load"] == 1).await;
    stream.finishes().await;
    first.exits_with_0().await;
    second.exits_with_0().await;
    eventually("it has ended", async || third.worker_at(&url).await["load"] == 0).await;
}

#[tokio::test]
async fn a_session_keeps_its_worker_through_an_upgrade() {
    let sticky = ["--policy", "sticky_least_loaded"];
    let (old, stubs) = fleet(3, &sticky).await;
    let homes = async |gateway: &Gateway, sessions: &mut dyn Iterator<Item = u32>| {
        let mut homes = std::collections::BTreeMap::new();
        for session in sessions {
            homes
                .insert(session, Reply::of(gateway.chat(&chat("a")).header("x-session-id", session)).await.served_by());
        }
        homes
    };
    let before = homes(&old, &mut (0..12)).await;
    let urls: Vec<_> = stubs.iter().map(Stub::url).collect();
    let new = old.upgraded(&[&sticky[..], &["--worker-urls", &urls[0], &urls[1], &urls[2]]].concat()).await;
    assert_eq!(homes(&new, &mut (0..12).rev()).await, before);
}

#[tokio::test]
async fn the_old_gateway_goes_on_if_the_new_one_cannot_start() {
    let (old, stubs) = fleet(1, &IN_TURN).await;
    let taken = stubs[0].port.to_string();
    for (flags, cause) in [(["--policy", "no-such.wasm"], "no-such.wasm"), (["--picker-port", &taken], "cannot listen")]
    {
        pointsman(&[&["--upgrade"][..], &old.ports(), &flags].concat()).await.fails_with(cause);
    }
    eventually("it says so", async || !old.logged("an upgrade has failed").is_empty()).await;
    stubs[0].on_post(Call::complete);
    Reply::of(old.chat(&chat("a"))).await.served_by();
    old.typed(&["policy", "push", "random"]).await.ok();
    let new = old.upgraded(&["--worker-urls", &stubs[0].url()]).await;
    Reply::of(new.chat(&chat("a"))).await.served_by();
    assert!(!Gateway::start(&["--upgrade"]).await.logged("no gateway is running").is_empty());
}

#[tokio::test]
async fn sighup_reloads_and_does_not_kill() {
    let (config, stubs) = (Config::new("policy = 'random'"), [Stub::start(MODEL).await]);
    let gateway = config.serve(&stubs, &[]).await;
    kill_process(Pid::from_child(&gateway.process), Signal::HUP).unwrap();
    eventually("it reloads", async || !gateway.logged(RELOADED).is_empty()).await;
    Reply::of(gateway.chat(&chat("a"))).await.served_by();
}

#[tokio::test]
async fn a_certificate_is_reloaded_once_it_matches_its_key() {
    let (folder, [first, second]) = (Config::new(""), [issue(), issue()]);
    let [cert, key] = ["cert", "key"].map(|name| folder.beside(name).to_str().unwrap().to_owned());
    std::fs::write(&cert, first.certificate.pem()).unwrap();
    std::fs::write(&key, &first.key).unwrap();
    let gateway = Gateway::start(&["--tls-cert-path", &cert, "--tls-key-path", &key]).await;
    let is_trusted = async |authority: &str| {
        let authority = reqwest::Certificate::from_pem(authority.as_bytes()).unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build().unwrap();
        client.get(format!("https://{}/health", gateway.address)).send().await.is_ok()
    };
    std::fs::write(&cert, second.certificate.pem()).unwrap();
    eventually("it is refused", async || !gateway.logged("the changed certificate is refused").is_empty()).await;
    assert!(is_trusted(&first.authority).await);
    std::fs::write(&key, &second.key).unwrap();
    eventually("the new one is served", async || is_trusted(&second.authority).await).await;
}
