//! Which workers are taken out of service, and which are not.

use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use super::{IN_TURN, NO_PROBES};
use crate::support::{Call, Gateway, MODEL, Stub, eventually, fleet};

const OPEN: &str = "pointsman_worker_breaker_open";
const HEALTHY: &str = "pointsman_worker_healthy";

#[tokio::test]
async fn probes_change_their_mind_only_after_a_run_of_results() {
    let (gateway, stubs) =
        fleet(1, &["--health-check-interval-secs", "0.01", "--health-check-timeout-secs", "60"]).await;
    let (arrived, mut probes) = mpsc::unbounded_channel();
    stubs[0].on_get(move |call| {
        let (answer, status) = oneshot::channel();
        if call.seen.target == "/health" {
            _ = arrived.send(answer);
        }
        async move { call.reply(status.await.unwrap_or(200), &json!({"data": [{"id": MODEL}]})).await }
    });
    let mut probe = probes.recv().await.unwrap();
    let mut states = String::new();
    for status in [500, 500, 200, 429, 429, 429, 503, 500, 500, 200, 500, 200, 200] {
        probe.send(status).unwrap();
        // The next probe starts only when this one has been counted.
        probe = probes.recv().await.unwrap();
        states.push(if gateway.metric(HEALTHY).await == 1.0 { 'U' } else { 'd' });
    }
    assert_eq!(states, "UUUUUUUUddddU");
}

#[tokio::test]
async fn a_4xx_is_passed_on_and_neither_retried_nor_counted() {
    let (gateway, stubs) = fleet(2, &IN_TURN).await;
    stubs[0].fail_with(400);
    let mut refused = 0;
    for _ in 0..20 {
        refused += usize::from(gateway.ask("a").await.error() == (400, "from_worker".into()));
    }
    assert_eq!([refused, stubs[0].posts().len(), stubs[1].posts().len()], [10; 3]);
    assert_eq!(gateway.metric(HEALTHY).await, 2.0);
}

#[tokio::test]
async fn a_busy_worker_is_passed_over_and_stays_in_service() {
    let (gateway, stubs) = fleet(2, &IN_TURN).await;
    for status in [429, 503] {
        stubs[0].fail_with(status);
        for _ in 0..20 {
            assert_eq!(gateway.ask("a").await.served_by(), stubs[1].port);
        }
    }
    assert!(stubs[0].posts().len() >= 20);
    assert_eq!(gateway.metric(HEALTHY).await, 2.0);
    stubs.iter().for_each(|stub| stub.say("HTTP/1.1 429 X\r\nretry-after: 7\r\ncontent-length: 0\r\n\r\n"));
    let reply = gateway.ask("a").await;
    assert_eq!((reply.status, reply.header("retry-after")), (429, "7"));
    gateway.idle().await;
}

#[tokio::test]
async fn requests_that_fail_on_every_worker_eject_nobody() {
    let (gateway, stubs) = fleet(3, &IN_TURN).await;
    // Enough of each to use up the retry budget.
    for status in [500, 502] {
        stubs.iter().for_each(|stub| stub.fail_with(status));
        for _ in 0..60 {
            assert_eq!(gateway.ask("bad").await.error(), (status, "from_worker".into()));
        }
    }
    stubs.iter().for_each(|stub| stub.say(""));
    for _ in 0..60 {
        assert_eq!(gateway.ask("bad").await.error(), (502, "worker_failed".into()));
    }
    assert_eq!(gateway.metric(HEALTHY).await, 3.0);
    assert!(gateway.logged("the worker keeps failing").is_empty());
}

#[tokio::test]
async fn a_worker_that_fails_what_others_serve_is_ejected() {
    let (gateway, stubs) = fleet(2, &["--policy", "round_robin", "--cb-timeout-duration-secs", "3600"]).await;
    stubs[0].fail_with(500);
    for _ in 0..30 {
        assert_eq!(gateway.ask("a").await.served_by(), stubs[1].port);
    }
    assert_eq!((stubs[0].posts().len(), gateway.metric(OPEN).await), (5, 1.0));

    stubs[0].on_post(Call::complete);
    stubs[1].stop().await;
    assert_eq!(gateway.ask("a").await.served_by(), stubs[0].port, "it is still the last resort");
}

#[tokio::test]
async fn an_ejected_worker_comes_back_once_it_serves() {
    let (gateway, stubs) = fleet(2, &["--policy", "round_robin", "--cb-timeout-duration-secs", "0.2"]).await;
    stubs[0].fail_with(500);
    eventually("its breaker has opened twice", async || {
        gateway.ask("a").await.served_by();
        gateway.logged("the worker keeps failing").len() >= 2
    })
    .await;
    stubs[0].on_post(Call::complete);
    eventually("it serves again", async || gateway.ask("a").await.served_by() == stubs[0].port).await;
    assert_eq!(gateway.metric(OPEN).await, 0.0);
}

#[tokio::test]
async fn refused_connections_mark_a_worker_down_without_a_probe() {
    let (gateway, stubs) = fleet(2, &[&IN_TURN[..], &NO_PROBES].concat()).await;
    stubs[0].stop().await;
    for _ in 0..10 {
        assert_eq!(gateway.ask("a").await.served_by(), stubs[1].port);
    }
    assert_eq!(gateway.metric("pointsman_retries_total").await, 3.0);
    assert_eq!(gateway.metric(HEALTHY).await, 1.0);
}

#[tokio::test]
async fn a_worker_that_is_dead_at_the_start_is_used_once_it_lives() {
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
    stubs[0].stop().await;
    let gateway = Gateway::start(&["--policy", "round_robin", "--worker-urls", &stubs[0].url(), &stubs[1].url()]).await;
    gateway.metric_reaches(HEALTHY, 1.0).await;
    assert_eq!(gateway.ask("a").await.served_by(), stubs[1].port);
    stubs[0].resume();
    eventually("it serves", async || gateway.ask("a").await.served_by() == stubs[0].port).await;
}

#[tokio::test]
async fn requests_leave_a_worker_that_has_stopped_answering_its_probes() {
    let probes = ["--health-check-interval-secs", "0.1", "--health-check-timeout-secs", "1"];
    let (gateway, stubs) = fleet(2, &[&IN_TURN[..], &probes].concat()).await;
    stubs[0].on_post(Call::abandoned);
    let stall = async {
        eventually("it has a request", async || !stubs[0].posts().is_empty()).await;
        stubs[0].stall_gets(true);
    };
    let (first, second, ()) = tokio::join!(gateway.ask("a"), gateway.ask("b"), stall);
    assert_eq!([first.served_by(), second.served_by()], [stubs[1].port; 2]);
    gateway.idle().await;
}
