//! How admission is switched, and what it shows. The simulator's tests cover its rule over time.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::task::JoinHandle;

use crate::support::{Gateway, MODEL, Reply, Stub, chat, eventually, fleet, setting};

const WAITING: &str = "pointsman_waiting_sessions";

/// 300,000 tokens, of a capacity of 400,000.
fn history(letter: &str, turn: usize) -> serde_json::Value {
    chat(&letter.repeat(1_200_000 + turn * 1000))
}

/// The session `a` is on its second turn, which stays in flight, so the second turn of `b` will have no room.
async fn full(flags: &[&str], cached_tokens: Option<u32>) -> (Gateway, [Stub; 1], JoinHandle<Reply>) {
    let stubs = [Stub::start(MODEL).await];
    let load = json!({"dp_rank": 0, "num_running_reqs": 0, "num_waiting_reqs": 0, "max_total_num_tokens": 400_000});
    stubs[0].page("/v1/loads", 200, json!({"loads": [load]}));
    stubs[0].on_post(move |call| async move {
        if call.seen.header("x-block").is_some() {
            return call.abandoned().await;
        }
        // Too few tokens to learn a rate from, so the time to refill the cache stays far above any pause.
        let usage = cached_tokens.map(|cached| json!({"prompt_tokens": 2, "cached_tokens": cached}));
        call.reply(200, &json!({"usage": usage})).await
    });
    let gateway = Gateway::over(&stubs, flags).await;
    gateway.metric_reaches("pointsman_worker_kv_capacity_tokens", 400_000.0).await;
    for letter in ["b", "a"] {
        assert_eq!(Reply::of(gateway.chat(&history(letter, 1))).await.status, 200);
    }
    let resident = tokio::spawn(Reply::of(gateway.chat(&history("a", 2)).header("x-block", "1")));
    eventually("it is sent", async || stubs[0].posts().len() == 3).await;
    (gateway, stubs, resident)
}

async fn waiting(gateway: &Gateway) -> JoinHandle<Reply> {
    let reply = tokio::spawn(Reply::of(gateway.chat(&history("b", 2)).header("x-request-id", "late")));
    eventually("it waits", async || gateway.metric(WAITING).await == 1.0).await;
    reply
}

#[tokio::test]
async fn a_session_without_room_waits_and_says_why_while_a_short_request_passes() {
    let behind_a_filter = ["--filter", "match_label", "--filter-set", "header=x-zone", "--filter-set", "label=zone"];
    for flags in [&behind_a_filter[..], &["--policy", "round_robin", "--enable-program-scheduling"]] {
        let (gateway, _stubs, resident) = full(flags, None).await;
        let late = waiting(&gateway).await;
        assert_eq!(Reply::of(gateway.chat(&chat(&"short ".repeat(600)))).await.status, 200);
        assert_eq!(
            gateway.metric("pointsman_filter_held_requests{filter=\"admit_sessions\",line=\"another").await,
            1.0
        );
        let step = gateway.decisions("late").await[0]["filters"].as_array().unwrap().last().cloned().unwrap();
        assert_eq!([&step["filter"], &step["line"]], ["admit_sessions", "another turn"]);
        let overview = Reply::of(gateway.admin(Method::GET, "/admin/overview")).await.json();
        assert_eq!(overview["waiting_sessions"]["another turn"], 1);
        assert!(overview["workers"][0]["resident_tokens"].as_u64().unwrap() >= 300_000);

        let swap = gateway.admin(Method::PUT, "/admin/policy").body(r#"{"policy": "least_wait"}"#);
        assert_eq!(Reply::of(swap).await.status, 200);
        eventually("it still waits", async || gateway.metric(WAITING).await == 1.0).await;
        resident.abort();
        assert_eq!(late.await.unwrap().status, 200);
        assert_eq!(gateway.metric(WAITING).await, 0.0);
    }
}

#[tokio::test]
async fn nothing_waits_when_it_is_off_for_another_policy_or_before_a_reply_shows_an_eviction() {
    for (flags, cached_tokens) in
        [(&["--session-admission", "off"][..], None), (&["--policy", "random"], None), (&[], Some(2))]
    {
        let (gateway, _stubs, _resident) = full(flags, cached_tokens).await;
        assert_eq!(Reply::of(gateway.chat(&history("b", 2))).await.status, 200);
        assert_eq!(gateway.metric("pointsman_waiting_sessions").await, 0.0);
    }
}

#[tokio::test]
async fn a_higher_priority_a_last_turn_and_a_one_off_prompt_do_not_wait_for_room() {
    let (gateway, _stubs, _resident) = full(&[], None).await;
    let urgent = gateway.chat(&history("b", 2)).header("x-priority", "1");
    let last =
        gateway.chat(&history("b", 3)).header("x-dynamo-session-id", "b").header("x-dynamo-session-final", "true");
    for request in [urgent, last, gateway.chat(&chat(&"c".repeat(500_000)))] {
        assert_eq!(Reply::of(request).await.status, 200);
    }
}

#[tokio::test]
async fn a_flush_frees_the_room_at_once() {
    let (gateway, _stubs, _resident) = full(&[], None).await;
    let late = waiting(&gateway).await;
    assert_eq!(gateway.manage("POST /flush_cache").await.status, 200);
    assert_eq!(late.await.unwrap().status, 200);
}

#[tokio::test]
async fn the_list_of_workers_says_why_admission_is_off_until_a_capacity_is_given() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    let first_line = async || gateway.typed(&["workers"]).await.ok().lines().next().unwrap().trim().to_owned();
    assert!(first_line().await.starts_with("Session admission is off: the engine does not report its KV capacity"));
    let id = gateway.manage("GET /workers").await.json()["workers"][0]["id"].take();
    let patch = format!("PATCH /workers/{}", id.as_str().unwrap());
    assert_eq!(gateway.manage_with(&patch, json!({"kv_capacity": -1})).await.status, 400);
    assert!(gateway.manage_with(&patch, json!({"kv_capacity": 50_000})).await.status < 300);
    assert_eq!(gateway.metric("pointsman_worker_kv_capacity_tokens").await, 50_000.0);
    assert!(first_line().await.starts_with("WORKER"), "{}", first_line().await);
}

#[tokio::test]
#[ignore = "needs Dynamo"]
async fn dynamos_frontend_is_recognised_and_tells_its_capacity() {
    let mut engine = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/mocker/engine.py"));
    engine.env("DYNAMO", setting("DYNAMO")).args(["--port", "0", "--blocks", "1000"]);
    let mut engine = engine.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(engine.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let gateway = Gateway::start(&["--worker-urls", &url, "--tenant-api-key", "a:key", "--max-priority", "5"]).await;
    gateway.metric_reaches("pointsman_worker_kv_capacity_tokens", 64_000.0).await;
    assert_eq!(gateway.manage("GET /workers").await.json()["workers"][0]["engine"], "dynamo");

    let body = json!({"model": "mock", "prompt": "word ".repeat(1000), "max_tokens": 2});
    for _ in 0..2 {
        let request = gateway.request(Method::POST, "/v1/completions").bearer_auth("key").header("x-priority", "1");
        assert_eq!(Reply::of(request.json(&body)).await.status, 200);
    }
    gateway.idle().await;
    assert!(gateway.metric("pointsman_worker_reported_cached_tokens_total").await > 900.0);
    // It stops when its input closes, which waiting does.
    engine.wait().unwrap();
}

#[tokio::test]
async fn a_waiting_session_is_served_at_the_hold_limit_and_at_shutdown() {
    let (gateway, _stubs, _resident) = full(&["--max-hold-secs", "0.5"], None).await;
    assert_eq!(Reply::of(gateway.chat(&history("b", 2))).await.status, 200);

    let (gateway, _stubs, _resident) = full(&[], None).await;
    let late = waiting(&gateway).await;
    kill_process(Pid::from_raw(gateway.process.id().cast_signed()).unwrap(), Signal::TERM).unwrap();
    assert_eq!(late.await.unwrap().status, 200);
}
