//! Drains, and how they and other changes to the fleet are kept and shared.

use std::path::Path;

use serde_json::json;

use super::{IN_TURN, with};
use crate::commands::REPOSITORY;
use crate::replicas::valkey;
use crate::support::{Config, Gateway, MODEL, RELOADED, Reply, Stub, eventually, fleet, free_port};

async fn stubs(count: usize) -> Vec<Stub> {
    futures_util::future::join_all((0..count).map(|_| Stub::start(MODEL))).await
}

async fn keeping(folder: &Path, stubs: &[Stub], flags: &[&str]) -> Gateway {
    Gateway::over(stubs, &[&["--state-dir", folder.to_str().unwrap()], &IN_TURN[..], flags].concat()).await
}

#[tokio::test]
async fn a_draining_worker_keeps_its_load_and_labels_and_gets_nothing_new() {
    let (gateway, mut stubs) = fleet(1, &IN_TURN).await;
    gateway.patch(&stubs[0], json!({"labels": {"zone": "eu"}})).await;
    let stream = gateway.held_stream(&stubs[0]).await;
    stubs.push(Stub::start(MODEL).await);
    gateway.manage_with("POST /workers", json!({"url": stubs[1].url()})).await;

    let url = stubs[0].url();
    gateway.typed(&["workers", "drain", &url, "--wait", "--timeout-secs", "0.1"]).await.fails_with("in flight: 1");
    let worker = gateway.worker_at(&url).await;
    assert_eq!(
        [&worker["draining"], &worker["load"], &worker["labels"]["zone"]],
        [&json!(true), &json!(1), &json!("eu")]
    );
    assert_eq!(gateway.in_use(&stubs).await, [1]);
    assert!(gateway.typed(&["workers"]).await.ok().contains("draining"));

    let arguments = ["workers", "drain", &url, "--wait"];
    let (waited, ()) = tokio::join!(gateway.typed(&arguments), stream.finishes());
    assert!(waited.ok().contains("is drained"));
    stubs[0].on_post(|call| call.complete());
    gateway.typed(&["workers", "resume", &url, "--wait"]).await.ok();
    assert_eq!(gateway.in_use(&stubs).await, [0, 1]);
    gateway.typed(&["workers", "drain", "http://127.0.0.1:1"]).await.fails_with("no worker has that id or URL");
}

#[tokio::test]
async fn a_draining_worker_still_serves_what_only_it_has() {
    let (gateway, stubs) = fleet(2, &IN_TURN).await;
    for stub in &stubs {
        let port = stub.port;
        stub.on_post(move |call| async move {
            call.reply(200, &json!({"id": format!("resp_{port}"), "object": "response", "served_by": port})).await
        });
    }
    let ask = json!({"model": MODEL, "input": "a"});
    let keeper = gateway.post("/v1/responses", &ask).await.served_by();
    gateway.patch(stubs.iter().find(|stub| stub.port == keeper).unwrap(), json!({"draining": true})).await;
    for _ in 0..2 {
        assert_ne!(gateway.post("/v1/responses", &ask).await.served_by(), keeper);
    }
    let next = with(ask, json!({"previous_response_id": format!("resp_{keeper}")}));
    assert_eq!(gateway.post("/v1/responses", &next).await.served_by(), keeper);
}

#[tokio::test]
async fn one_rank_can_be_drained_or_resumed_by_itself() {
    let (gateway, stubs) = fleet(1, &["--intra-node-data-parallel-size", "3"]).await;
    let draining = async || {
        let workers = gateway.manage("GET /workers").await.json()["workers"].take();
        workers.as_array().unwrap().iter().map(|worker| worker["draining"] == true).collect::<Vec<_>>()
    };
    for (command, rank, expected) in [
        ("drain", "@1", [false, true, false]),
        ("drain", "", [true; 3]),
        ("resume", "@0", [false, true, true]),
        ("resume", "", [false; 3]),
    ] {
        gateway.typed(&["workers", command, &(stubs[0].url() + rank)]).await.ok();
        assert_eq!(draining().await, expected, "{command} {rank}");
    }
}

#[tokio::test]
async fn a_removed_worker_is_listed_until_its_last_request_ends() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let stream = gateway.held_stream(&stubs[0]).await;
    gateway.manage(&format!("POST /remove_worker?url={}", stubs[0].url())).await;
    let worker = gateway.manage(&format!("GET /workers/127.0.0.1:{}", stubs[0].port)).await.json();
    assert_eq!([&worker["status"], &worker["load"]], [&json!("removed"), &json!(1)]);
    assert_eq!(gateway.worker_at(&stubs[0].url()).await["draining"], true);
    stream.finishes().await;
    eventually("it is gone", async || gateway.worker_at(&stubs[0].url()).await.is_null()).await;
}

#[tokio::test]
async fn changes_to_the_fleet_outlast_a_kill_and_no_key_is_stored_in_clear() {
    let (folder, stubs) = (tempfile::tempdir().unwrap(), stubs(4).await);
    let gateway = keeping(folder.path(), &stubs[..3], &[]).await;
    gateway.patch(&stubs[0], json!({"draining": true})).await;
    gateway.patch(&stubs[1], json!({"weight": 2, "labels": {"zone": "eu"}})).await;
    gateway.manage(&format!("POST /remove_worker?url={}", stubs[2].url())).await;
    gateway.manage_with("POST /workers", json!({"url": stubs[3].url(), "api_key": "its-own-key"})).await;
    drop(gateway);
    assert!(!std::fs::read_to_string(folder.path().join("state.json")).unwrap().contains("its-own-key"));

    let gateway = keeping(folder.path(), &stubs[..3], &[]).await;
    assert_eq!(gateway.in_use(&stubs).await, [1, 3]);
    assert_eq!(gateway.worker_at(&stubs[1].url()).await["labels"]["zone"], "eu");
    assert_eq!(stubs[3].posts()[0].header("authorization"), Some("Bearer its-own-key"));
    gateway.manage(&format!("POST /remove_worker?url={}", stubs[3].url())).await;
    gateway.manage(&format!("POST /add_worker?url={}", stubs[2].url())).await;
    drop(gateway);
    assert_eq!(keeping(folder.path(), &stubs[..3], &[]).await.in_use(&stubs).await, [1, 2]);
}

#[tokio::test]
async fn the_config_file_wins_over_a_change_once_it_says_something_new_but_ends_no_drain() {
    let stub = Stub::start(MODEL).await;
    let file = |weight: u32| format!("[[workers]]\nurl = '{}'\nweight = {weight}\n", stub.url());
    let config = Config::new(file(1));
    let folder = config.beside("state");
    let start = async || Gateway::start(&["--config", &config.path(), "--state-dir", folder.to_str().unwrap()]).await;
    let shown = async |gateway: &Gateway| {
        let worker = gateway.worker_at(&stub.url()).await;
        (worker["weight"].as_f64().unwrap(), worker["draining"] == true)
    };
    start().await.patch(&stub, json!({"weight": 5, "draining": true})).await;
    let gateway = start().await;
    assert_eq!(shown(&gateway).await, (5.0, true));
    config.change(&gateway, &file(2), RELOADED).await;
    assert_eq!(shown(&gateway).await, (2.0, true));
    drop(gateway);
    assert_eq!(shown(&start().await).await, (2.0, true));
}

#[tokio::test]
async fn a_change_that_cannot_be_stored_is_made_and_says_so() {
    let (gateway, stubs) = fleet(2, &["--no-state"]).await;
    assert!(gateway.patch(&stubs[0], json!({"draining": true})).await["notice"].as_str().unwrap().contains("restart"));
    assert_eq!(gateway.in_use(&stubs).await, [1]);
}

#[tokio::test]
async fn a_state_folder_with_orders_for_the_fleet_opens() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(format!("{REPOSITORY}/tests/fixtures/state/fleet-v2/state.json"), folder.path().join("state.json"))
        .unwrap();
    // An engine that refuses connections has restarted, which ends its pause. If the port is taken, it refuses none either.
    let _engine = std::net::TcpListener::bind("127.0.0.1:31011");
    let gateway = Gateway::start(&["--state-dir", folder.path().to_str().unwrap()]).await;
    let workers = gateway.manage("GET /workers").await.json()["workers"].take();
    let shown = ["draining", "weight", "weight_version", "condition"].map(|key| workers[0][key].clone());
    assert_eq!(shown, [json!(true), json!(2.0), json!("v7"), json!("paused")]);
    assert_eq!(gateway.get("/v1/models").await.json()["data"][0]["id"], "night");
}

#[tokio::test]
async fn a_worker_that_has_gone_since_its_last_probe_is_not_ready_when_it_is_resumed() {
    let (gateway, stubs) = fleet(1, &["--health-check-interval-secs", "600", "--health-failure-threshold", "1"]).await;
    gateway.patch(&stubs[0], json!({"draining": true})).await;
    stubs[0].stop().await;
    assert_eq!(gateway.patch(&stubs[0], json!({"draining": false})).await["workers"][0]["is_healthy"], false);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn another_replica_acts_on_a_broadcast_at_once_and_keeps_a_removed_worker_listed() {
    let (port, stubs) = (free_port(), stubs(1).await);
    let (_server, url, stub) = (valkey(port, &[]).await, format!("redis://127.0.0.1:{port}"), &stubs[0]);
    let report = |version: &str| stub.page("/weight_info", 200, json!({"weight_version": version}));
    let show_pause = |is_paused: bool| stub.page("/is_paused", 200, json!({"is_paused": is_paused}));
    report("1");
    show_pause(false);
    let replica = async || {
        let flags = ["--share-state", &url, "--share-policy", "--health-check-interval-secs", "600"];
        let gateway = Gateway::over(&stubs, &flags).await;
        eventually("it is ready", async || gateway.get("/readiness").await.status == 200).await;
        gateway
    };
    let (a, b) = tokio::join!(replica(), replica());
    eventually("they know of each other", async || a.metric("pointsman_share_replicas").await > 0.0).await;
    assert_eq!(b.worker_at(&stub.url()).await["weight_version"], "1");
    report("2");
    a.manage_with("POST /admin/broadcast/update_weights_from_disk", json!({"weight_version": "2"})).await;
    assert_eq!(b.worker_at(&stub.url()).await["weight_version"], "2");

    show_pause(true);
    a.manage("POST /admin/broadcast/pause").await;
    let rollout = tokio::spawn(Reply::of(b.chat(&crate::support::chat("a"))));
    b.metric_reaches("pointsman_held_requests", 1.0).await;
    show_pause(false);
    a.manage("POST /admin/broadcast/resume").await;
    rollout.await.unwrap().served_by();

    let stream = b.held_stream(stub).await;
    eventually("its load is shared", async || a.worker_at(&stub.url()).await["load"] == 1).await;
    a.manage(&format!("POST /remove_worker?url={}", stub.url())).await;
    eventually("the other removes it", async || b.worker_at(&stub.url()).await["status"] == "removed").await;
    assert_eq!(a.worker_at(&stub.url()).await["load"], 1);
    stream.finishes().await;
    eventually("it is gone", async || a.worker_at(&stub.url()).await.is_null()).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn replicas_share_drains_workers_and_missed_updates_and_a_drain_needs_no_server() {
    let (port, stubs) = (free_port(), stubs(3).await);
    let (server, url) = (valkey(port, &[]).await, format!("redis://127.0.0.1:{port}"));
    let replica = async || {
        let gateway =
            Gateway::over(&stubs[..2], &[&["--share-state", &url, "--share-policy"], &IN_TURN[..]].concat()).await;
        eventually("it is ready", async || gateway.get("/readiness").await.status == 200).await;
        gateway
    };
    let (a, b) = tokio::join!(replica(), replica());
    a.manage_with("POST /workers", json!({"url": stubs[2].url()})).await;
    eventually("the other has the worker", async || b.worker_at(&stubs[2].url()).await["is_healthy"] == true).await;
    assert!(a.patch(&stubs[0], json!({"draining": true})).await.get("notice").is_none());
    assert_eq!(b.in_use(&stubs).await, [1, 2]);
    b.patch(&stubs[0], json!({"draining": false})).await;

    stubs[1].fail_with(500);
    assert_eq!(b.manage_with("POST /admin/broadcast/update_weights_from_disk", json!({})).await.status, 502);
    stubs[1].on_post(|call| call.complete());
    assert_eq!(a.in_use(&stubs).await, [0, 2]);
    let late = Gateway::start(&["--share-state", &url, "--share-policy", "--worker-urls", &stubs[1].url()]).await;
    eventually("a new replica has it all", async || late.worker_at(&stubs[2].url()).await["is_healthy"] == true).await;
    assert_eq!(late.worker_at(&stubs[1].url()).await["condition"], "stale");

    drop(server);
    assert!(a.patch(&stubs[2], json!({"draining": true})).await["notice"].is_string());
    assert_eq!(Reply::of(a.chat(&crate::support::chat("a"))).await.served_by(), stubs[0].port);
    let _server = valkey(port, &[]).await;
    eventually("the other hears of it", async || b.worker_at(&stubs[2].url()).await["draining"] == true).await;
}
