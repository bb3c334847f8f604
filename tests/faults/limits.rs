//! Too many requests, too many bytes, too few file descriptors, and shutting down.

use std::process::{Command, Stdio};
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncWriteExt;

use super::{posts, rest};
use crate::support::{Call, Gateway, MODEL, Reply, Stub, chat, command, eventually, fleet, streamed_chat};

const QUEUED: &str = "pointsman_queued_requests";

impl Gateway {
    /// A stream whose first token has come.
    async fn begin_stream(&self) -> reqwest::Response {
        let mut response = self.chat(&streamed_chat("a")).send().await.unwrap();
        response.chunk().await.unwrap().unwrap();
        response
    }

    fn terminate(&self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
    }

    async fn exit_code(&mut self) -> Option<i32> {
        eventually("the gateway exits", async || self.process.try_wait().unwrap().is_some()).await;
        self.process.wait().unwrap().code()
    }
}

#[tokio::test]
async fn the_limit_holds_to_the_last_byte_with_a_queue_and_then_429() {
    let (gateway, stubs) = fleet(1, &["--max-concurrent-requests", "2", "--queue-size", "1"]).await;
    let gate = stubs[0].hold_streams();
    let streams = [gateway.begin_stream().await, gateway.begin_stream().await];
    let queued = tokio::spawn(Reply::of(gateway.chat(&streamed_chat("queued"))));
    gateway.metric_reaches(QUEUED, 1.0).await;
    let refused = gateway.ask("refused").await;
    assert_eq!((refused.error(), refused.header("retry-after")), ((429, "too_many_requests".into()), "1"));
    assert_eq!((posts(&stubs), gateway.get("/readiness").await.status), (2, 200));

    gate.add_permits(3);
    assert_eq!(queued.await.unwrap().status, 200);
    for stream in streams {
        assert_eq!(stream.text().await.unwrap(), "data: [DONE]\n\n");
    }
    gateway.idle().await;
}

#[tokio::test]
async fn a_place_in_the_queue_is_given_up_on_a_timeout() {
    let (gateway, stubs) = fleet(1, &["--max-concurrent-requests", "1", "--queue-timeout-secs", "0.1"]).await;
    let _gate = stubs[0].hold_streams();
    let _stream = gateway.begin_stream().await;
    assert_eq!(gateway.ask("a").await.error(), (429, "too_many_requests".into()));
    assert_eq!(gateway.metric(QUEUED).await, 0.0);
}

#[tokio::test]
async fn a_client_that_leaves_the_queue_frees_its_place() {
    let (gateway, stubs) = fleet(1, &["--max-concurrent-requests", "1", "--queue-timeout-secs", "3600"]).await;
    let _gate = stubs[0].hold_streams();
    let _stream = gateway.begin_stream().await;
    let queued = gateway.dial("POST /generate HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}").await;
    gateway.metric_reaches(QUEUED, 1.0).await;
    drop(queued);
    gateway.metric_reaches(QUEUED, 0.0).await;
}

#[tokio::test]
async fn bodies_share_one_budget() {
    let (gateway, stubs) = fleet(1, &["--max-payload-size", "1MiB", "--max-buffered-bytes", "1MiB"]).await;
    let large = "a".repeat(600 << 10);
    stubs[0].on_post(Call::abandoned);
    let first = tokio::spawn(gateway.chat(&chat(&large)).send());
    eventually("the worker has it", async || posts(&stubs) == 1).await;
    stubs[0].on_post(Call::complete);
    assert_eq!(gateway.ask(&large).await.error(), (429, "buffers_full".into()));
    gateway.ask("small").await.served_by();
    first.abort();
    gateway.idle().await;
    gateway.ask(&large).await.served_by();
}

#[tokio::test]
async fn slow_senders_time_out() {
    let (gateway, stubs) = fleet(1, &["--client-timeout-secs", "1"]).await;
    let head = "POST /generate HTTP/1.1\r\ncontent-length: 100000\r\n\r\n{";
    let [silent, in_headers, in_body] =
        [gateway.dial("").await, gateway.dial(&head[..30]).await, gateway.dial(head).await];
    let mut trickle = gateway.dial(head).await;
    eventually("a trickle is cut off", async || {
        tokio::time::sleep(Duration::from_millis(50)).await;
        trickle.write_all(b" ").await.is_err()
    })
    .await;
    assert!(rest(in_body).await.unwrap().starts_with("HTTP/1.1 408"));
    assert_eq!([rest(silent).await.unwrap(), rest(in_headers).await.unwrap()], ["", ""]);
    gateway.idle().await;
    assert_eq!(posts(&stubs), 0);
}

#[tokio::test]
async fn with_few_file_descriptors_clients_wait_and_no_worker_is_blamed() {
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await, Stub::start(MODEL).await];
    let (inner, mut shell) = (command(), Command::new("sh"));
    shell.args(["-c", r#"ulimit -n 64 && exec "$0" "$@""#]).arg(inner.get_program()).stdin(Stdio::null());
    shell.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.args(["--client-timeout-secs", "5", "--worker-urls"]).args(stubs.iter().map(Stub::url));
    let gateway = Gateway::from_command(&mut shell).await;
    gateway.all_healthy().await;
    let prompts: Vec<_> = (0..300).map(|n| n.to_string()).collect();
    for reply in join_all(prompts.iter().map(|prompt| gateway.ask(prompt))).await {
        reply.served_by();
    }
    assert_eq!(gateway.counted("pointsman_worker_failures_total").await, 0.0);
    assert_eq!(gateway.metric("pointsman_worker_healthy").await, 3.0);
}

#[tokio::test]
async fn sigterm_withdraws_readiness_finishes_streams_and_exits() {
    let (mut gateway, stubs) = fleet(1, &[]).await;
    let gate = stubs[0].hold_streams();
    let stream = gateway.begin_stream().await;
    stubs[0].on_post(Call::complete);
    gateway.terminate();
    eventually("new requests are refused", async || gateway.ask("a").await.error() == (503, "shutting_down".into()))
        .await;
    assert_eq!([gateway.get("/readiness").await.status, gateway.get("/liveness").await.status], [503, 200]);
    gate.add_permits(1);
    assert_eq!(stream.text().await.unwrap(), "data: [DONE]\n\n");
    assert_eq!(gateway.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_stream_that_outlasts_the_grace_period_is_visibly_cut() {
    let (mut gateway, stubs) = fleet(1, &["--shutdown-grace-period-secs", "0.2"]).await;
    let _gate = stubs[0].hold_streams();
    let stream = gateway.begin_stream().await;
    gateway.terminate();
    assert!(stream.text().await.is_err());
    assert_eq!(gateway.exit_code().await, Some(0));
}

#[tokio::test]
async fn requests_are_served_during_the_delay_and_a_second_signal_ends_it() {
    let (mut gateway, _stubs) = fleet(1, &["--shutdown-delay-secs", "3600"]).await;
    gateway.terminate();
    eventually("readiness is withdrawn", async || gateway.get("/readiness").await.status == 503).await;
    gateway.ask("a").await.served_by();
    gateway.terminate();
    assert_eq!(gateway.exit_code().await, Some(1));
}
