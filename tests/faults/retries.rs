//! When a request is sent again, and when it is not.

use std::time::Instant;

use futures_util::future::join_all;

use super::{IN_TURN, NO_PROBES, posts};
use crate::support::{Call, eventually, fleet};

const KEEP_CONNECTIONS: [&str; 2] = ["--upstream-pool-idle-timeout-secs", "3600"];

#[tokio::test]
async fn every_failure_before_the_first_byte_moves_to_another_worker() {
    let (gateway, stubs) = fleet(2, &["--policy", "round_robin", "--disable-circuit-breaker"]).await;
    let moves = async |what: &str| {
        let before = stubs[0].posts().len();
        for _ in 0..2 {
            assert_eq!(gateway.ask("a").await.served_by(), stubs[1].port, "{what}");
        }
        assert!(stubs[0].posts().len() > before, "{what}");
    };
    for bytes in ["", "HTTP/1.1 200 OK\r\ncontent-le", "not HTTP\r\n\r\n", "HTTP/1.1 504 X\r\n\r\n"] {
        stubs[0].say(bytes);
        moves(bytes).await;
    }
    stubs[0].on_post(async |call: Call| call.reset());
    moves("a reset").await;
    gateway.idle().await;
}

#[tokio::test]
async fn one_request_tries_only_as_many_workers_as_allowed() {
    for (flags, tries) in [(&["--retry-max-retries", "2"][..], 3), (&["--disable-retries"], 1)] {
        let (gateway, stubs) = fleet(5, flags).await;
        stubs.iter().for_each(|stub| stub.fail_with(500));
        assert_eq!(gateway.ask("a").await.error(), (500, "from_worker".into()));
        assert_eq!(posts(&stubs), tries);
    }
}

#[tokio::test]
async fn a_failing_fleet_is_not_sent_every_request_again_and_other_retries_go_on() {
    let (gateway, stubs) = fleet(4, &IN_TURN).await;
    stubs.iter().for_each(|stub| stub.fail_with(500));
    let started = Instant::now();
    for _ in 0..200 {
        assert_eq!(gateway.ask("a").await.status, 500);
    }
    let (retries, budget) = (posts(&stubs) - 200, 36.0 + 5.0 * started.elapsed().as_secs_f64());
    assert!(retries >= 30 && retries as f64 <= budget, "{retries} retries on a budget of {budget}");

    stubs[0].fail_with(503);
    stubs[1].say("");
    stubs[2..].iter().for_each(|stub| stub.on_post(Call::complete));
    for _ in 0..8 {
        gateway.ask("a").await.served_by();
    }
}

#[tokio::test]
async fn all_the_requests_of_a_crashed_worker_move_however_many_they_are() {
    let (gateway, stubs) = fleet(2, &IN_TURN).await;
    stubs[0].on_post(Call::abandoned);
    let crash = async {
        eventually("all are placed", async || posts(&stubs) == 200).await;
        stubs[0].stop().await;
    };
    let (replies, ()) = tokio::join!(join_all((0..200).map(|_| gateway.ask("a"))), crash);
    assert!(replies.iter().all(|reply| reply.served_by() == stubs[1].port));
    gateway.idle().await;
}

#[tokio::test]
async fn a_connection_is_reused_after_a_plain_reply_and_after_a_stream() {
    let (gateway, stubs) = fleet(1, &KEEP_CONNECTIONS).await;
    gateway.ask("a").await;
    stubs[0].hold_streams().add_permits(2);
    gateway.ask("b").await;
    gateway.ask("c").await;
    assert_eq!(stubs[0].posts().iter().map(|seen| seen.reuses).collect::<Vec<_>>(), [0, 1, 2]);
}

#[tokio::test]
async fn a_reused_connection_that_closes_unanswered_is_a_counted_resend_and_no_failure() {
    let (gateway, stubs) = fleet(1, &[&KEEP_CONNECTIONS[..], &["--cb-failure-threshold", "1"]].concat()).await;
    stubs[0].on_post(async |call: Call| if call.seen.reuses > 0 { call.close() } else { call.complete().await });
    for _ in 0..10 {
        gateway.ask("a").await.served_by();
    }
    assert_eq!(posts(&stubs), 19);
    assert_eq!(gateway.counted(r#"pointsman_retries_total{cause="closed_connection"}"#).await, 9.0);
    assert_eq!(gateway.counted("pointsman_worker_failures_total").await, 0.0);
    assert_eq!(gateway.metric("pointsman_worker_breaker_open").await, 0.0);
}

#[tokio::test]
async fn what_may_have_run_is_not_sent_again_without_retries_or_to_a_control_route() {
    for (flag, path) in [
        ("--disable-retries", crate::support::CHAT),
        ("--allow-engine-control", "/update_weights_from_disk"),
        ("--allow-engine-control", "/abort_request"),
        ("--allow-engine-control", "/v1/responses/resp_1/cancel"),
    ] {
        let (gateway, stubs) = fleet(1, &[&KEEP_CONNECTIONS[..], &[flag]].concat()).await;
        gateway.ask("leaves a connection open").await.served_by();
        stubs[0].on_post(async |call: Call| call.close());
        assert_eq!(gateway.post(path, &crate::support::chat("a")).await.status, 502, "{path}");
        assert_eq!(posts(&stubs), 2, "{path}");
    }
}

#[tokio::test]
async fn a_request_that_kills_engines_is_stopped_by_the_retry_limit() {
    let flags = [&KEEP_CONNECTIONS[..], &IN_TURN, &NO_PROBES, &["--retry-max-retries", "1"]].concat();
    let (gateway, stubs) = fleet(4, &flags).await;
    for stub in &stubs {
        gateway.ask("leaves a connection open").await.served_by();
        assert!(stub.posts().len() <= 1);
    }
    stubs.iter().for_each(|stub| stub.on_post(Call::abandoned));
    let die = join_all(stubs.iter().map(async |stub| {
        eventually("it gets the request", async || stub.posts().len() > 1).await;
        stub.stop().await;
    }));
    tokio::select! {
        reply = gateway.ask("poison") => assert_eq!(reply.error(), (502, "worker_failed".into())),
        _ = die => panic!("it reached every worker"),
    }
    assert_eq!(posts(&stubs), 4 + 2);
}
