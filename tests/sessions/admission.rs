//! How admission is switched, and what it shows. The simulator's tests cover its rule over time.

use http::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::task::JoinHandle;

use crate::support::{Gateway, MODEL, Reply, Stub, chat, eventually};

const WAITING: &str = "pointsman_waiting_sessions";

/// 300,000 tokens, of a capacity of 400,000.
fn history(letter: &str, turn: usize) -> serde_json::Value {
    chat(&letter.repeat(1_200_000 + turn * 1000))
}

/// One session is on its second turn, which stays in flight, so the next has no room.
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
    assert_eq!(Reply::of(gateway.chat(&history("a", 1))).await.status, 200);
    let resident = tokio::spawn(Reply::of(gateway.chat(&history("a", 2)).header("x-block", "1")));
    eventually("it is sent", async || stubs[0].posts().len() == 2).await;
    (gateway, stubs, resident)
}

async fn waiting(gateway: &Gateway) -> JoinHandle<Reply> {
    let reply = tokio::spawn(Reply::of(gateway.chat(&history("b", 1)).header("x-request-id", "late")));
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
        assert_eq!(gateway.metric("pointsman_filter_held_requests{filter=\"admit_sessions\",line=\"room").await, 1.0);
        let step = gateway.decisions("late").await[0]["filters"].as_array().unwrap().last().cloned().unwrap();
        assert_eq!([&step["filter"], &step["line"]], ["admit_sessions", "room in a cache"]);
        let overview = Reply::of(gateway.admin(Method::GET, "/admin/overview")).await.json();
        assert_eq!(overview["waiting_sessions"]["room in a cache"], 1);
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
        assert_eq!(Reply::of(gateway.chat(&history("b", 1))).await.status, 200);
        assert_eq!(gateway.metric("pointsman_waiting_sessions").await, 0.0);
    }
}

#[tokio::test]
async fn a_waiting_session_is_served_at_the_hold_limit_and_at_shutdown() {
    let (gateway, _stubs, _resident) = full(&["--max-hold-secs", "0.5"], None).await;
    assert_eq!(Reply::of(gateway.chat(&history("b", 1))).await.status, 200);

    let (gateway, _stubs, _resident) = full(&[], None).await;
    let late = waiting(&gateway).await;
    kill_process(Pid::from_raw(gateway.process.id().cast_signed()).unwrap(), Signal::TERM).unwrap();
    assert_eq!(late.await.unwrap().status, 200);
}
