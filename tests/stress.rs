//! Limits count what is really held, and nothing beside the request path stops it.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{CHAT, Call, Gateway, MODEL, Reply, SCRIPTED_PATH, Stub, chat, command, eventually, fleet};

#[tokio::test]
async fn a_log_that_nobody_reads_drops_lines_and_stops_nothing() {
    let stub = Stub::start(MODEL).await;
    let mut launch = command();
    launch.args([
        "--port",
        "0",
        "--admin-port",
        "0",
        "--log-json",
        "--log-level",
        "debug",
        "--worker-urls",
        &stub.url(),
    ]);
    launch.args(["--intra-node-data-parallel-size", "1000", "--disable-load-monitoring", "--disable-kv-events"]);
    let mut gateway = Gateway::around(launch.stderr(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(gateway.process.stderr.take().unwrap()).lines();
    gateway.listens_as(
        &lines
            .find_map(|line| {
                serde_json::from_str::<Value>(&line.unwrap()).ok().filter(|row| row["message"] == "listening")
            })
            .unwrap(),
    );
    gateway.all_healthy().await;
    for _ in 0..20 {
        gateway.post(CHAT, &chat("a")).await.served_by();
    }
    assert_eq!(gateway.get("/health").await.status, 200);
    assert!(gateway.metric("pointsman_log_lines_dropped_total").await > 0.0);
}

#[tokio::test]
async fn a_clients_text_steers_no_terminal_in_a_json_log() {
    let (gateway, _stubs) = fleet(1, &["--log-level", "debug"]).await;
    gateway.manage_with("PUT /admin/policy", json!({"policy": "random", "model": "a\u{9b}2J\u{2028}\u{202e}b"})).await;
    let is_logged =
        || gateway.logged("the policy is live").iter().any(|row| row["scope"].as_str().unwrap().contains('\u{9b}'));
    eventually("the name is logged", async || is_logged()).await;
    assert!(gateway.log().is_ascii());
}

#[tokio::test]
async fn held_requests_leave_room_for_others_and_free_everything_when_their_clients_leave() {
    let (gateway, _stubs) =
        fleet(1, &["--policy", SCRIPTED_PATH, "--max-concurrent-requests", "2", "--queue-size", "0"]).await;
    let mut held = Vec::new();
    for count in 1..=4 {
        held.push(tokio::spawn(gateway.chat(&chat(&"a".repeat(100_000))).header("x-script", "wait 1000000").send()));
        gateway.metric_reaches("pointsman_held_requests", count.into()).await;
    }
    gateway.post(CHAT, &chat("a")).await.served_by();
    assert!(gateway.metric("pointsman_buffered_bytes").await >= 400_000.0);
    held.iter().for_each(tokio::task::JoinHandle::abort);
    gateway.idle().await;
}

#[tokio::test]
async fn the_header_limits_are_the_documented_ones() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let status = async |count: usize, bytes: usize| {
        let headers = (0..count).map(|number| (format!("x-{number}"), "a".repeat(bytes)));
        Reply::of(
            headers.fold(gateway.request(Method::GET, "/health"), |request, (name, value)| request.header(name, value)),
        )
        .await
        .status
    };
    assert_eq!([status(1000, 8).await, status(1, 31 << 10).await], [200; 2]);
    assert_eq!([status(1025, 8).await, status(1, 33 << 10).await], [431; 2]);
}

#[tokio::test]
async fn when_the_grace_period_ends_every_accepted_request_gets_an_answer() {
    let flags = ["--policy", SCRIPTED_PATH, "--shutdown-grace-period-secs", "0.1", "--max-concurrent-requests", "1"];
    let (gateway, stubs) = fleet(1, &flags).await;
    stubs[0].on_post(Call::abandoned);
    let held = tokio::spawn(Reply::of(gateway.chat(&chat("a")).header("x-script", "wait 1000000")));
    gateway.metric_reaches("pointsman_held_requests", 1.0).await;
    let [sent, queued] = [(); 2].map(|()| tokio::spawn(Reply::of(gateway.chat(&chat("a")))));
    gateway.metric_reaches("pointsman_queued_requests", 1.0).await;
    kill_process(Pid::from_child(&gateway.process), Signal::TERM).unwrap();
    for reply in [held, sent, queued] {
        assert_eq!(reply.await.unwrap().error(), (503, "shutting_down".into()));
    }
}
