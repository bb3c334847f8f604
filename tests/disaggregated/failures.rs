//! A leg that fails takes the other with it.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::Semaphore;

use super::{ENGINES, Engine, Pools};
use crate::support::{CHAT, Call, Reply, Stub, chat, eventually, streamed_chat};

#[derive(Clone, Copy, Debug)]
enum Mishap {
    Status(u16),
    Close,
    Reset,
    /// Closes after its headers and half a body.
    HalfReply,
    ErrorEvent,
}

impl Mishap {
    async fn befall(self, mut call: Call) -> Call {
        match self {
            Self::Status(status) => call.reply(status, &json!({"error": {"code": "from_worker"}})).await,
            Self::Close => call.close(),
            Self::Reset => call.reset(),
            Self::HalfReply => {
                call.start_stream().await;
                call.chunk("data: {").await;
                call.close()
            }
            Self::ErrorEvent => {
                call.start_stream().await;
                call.chunk("data: {\"error\":{\"code\":\"from_worker\"}}\n\n").await;
                call.end_stream().await
            }
        }
    }

    /// What a client must get when there is no other worker.
    fn check(self, reply: &Reply) {
        match self {
            Self::Status(status) => assert_eq!(reply.error(), (status, "from_worker".into())),
            Self::ErrorEvent => assert!(reply.body.starts_with(b"data: {\"error\""), "{reply:?}"),
            _ => assert_eq!(reply.error(), (502, "worker_failed".into()), "{self:?}"),
        }
    }
}

const MISHAPS: [Mishap; 6] =
    [Mishap::Status(400), Mishap::Status(500), Mishap::Status(503), Mishap::Close, Mishap::Reset, Mishap::HalfReply];

/// Has the stub wait for a peer that never comes. Each request gives a permit to the first semaphore
/// when it arrives, and to the second when it is cancelled.
fn wait_in_vain(stub: &Stub) -> [Arc<Semaphore>; 2] {
    let signals = [0, 0].map(|permits| Arc::new(Semaphore::new(permits)));
    let shared = signals.clone();
    stub.on_post(move |call| {
        let [arrived, cancelled] = shared.clone();
        async move {
            arrived.add_permits(1);
            let call = call.abandoned().await;
            cancelled.add_permits(1);
            call
        }
    });
    signals
}

#[tokio::test]
async fn a_concurrent_leg_that_fails_cancels_the_other_and_its_error_comes_at_once() {
    let pools = Pools::start(Engine::Sglang, 1, &["--upstream-pool-idle-timeout-secs", "0"]).await;
    for (failing, other) in [(&pools.prefill[0], &pools.decode[0]), (&pools.decode[0], &pools.prefill[0])] {
        for mishap in MISHAPS.into_iter().chain([Mishap::ErrorEvent]) {
            let [arrived, cancelled] = wait_in_vain(other);
            failing.on_post(move |call| {
                let arrived = arrived.clone();
                async move {
                    arrived.acquire().await.unwrap().forget();
                    mishap.befall(call).await
                }
            });
            mishap.check(&pools.gateway.post(CHAT, &streamed_chat("a")).await);
            eventually("the other leg is cancelled", async || cancelled.available_permits() == 1).await;
            pools.gateway.idle().await;
        }
    }
}

#[tokio::test]
async fn a_sequential_leg_that_fails_gives_its_error_and_starts_no_other() {
    let pools = Pools::start(Engine::Vllm, 1, &[]).await;
    for mishap in &MISHAPS[..5] {
        pools.decode[0].on_post(|call| mishap.befall(call));
        mishap.check(&pools.gateway.post(CHAT, &chat("a")).await);
    }
    let decoded = pools.decode[0].posts().len();
    for mishap in MISHAPS {
        pools.prefill[0].on_post(move |call| mishap.befall(call));
        mishap.check(&pools.gateway.post(CHAT, &chat("a")).await);
    }
    assert_eq!(pools.decode[0].posts().len(), decoded);
    pools.gateway.idle().await;
}

#[tokio::test]
async fn a_failed_leg_is_retried_on_a_fresh_pair() {
    for engine in ENGINES {
        let flags = ["--prefill-policy", "round_robin", "--decode-policy", "round_robin", "--disable-circuit-breaker"];
        let pools = Pools::start(engine, 2, &flags).await;
        let is_served = async || {
            for _ in 0..4 {
                let reply = pools.gateway.post(CHAT, &chat("a")).await;
                assert_eq!(reply.served_by(), pools.decode[1].port);
                assert_eq!(reply.json()["prefilled_by"], pools.prefill[1].port);
            }
        };
        for mishap in &MISHAPS[1..5] {
            pools.prefill[0].on_post(|call| mishap.befall(call));
            pools.decode[0].on_post(|call| mishap.befall(call));
            is_served().await;
        }
        assert!(pools.prefill[0].posts().len() >= 4 && pools.decode[0].posts().len() >= 4);
        pools.prefill[0].stop().await;
        pools.decode[0].stop().await;
        is_served().await;
        pools.gateway.idle().await;
    }
}

#[tokio::test]
async fn a_leg_that_stalls_times_out() {
    for engine in ENGINES {
        let pools = Pools::start(engine, 1, &["--first-byte-timeout-secs", "0.5"]).await;
        pools.prefill[0].on_post(Call::abandoned);
        assert_eq!(pools.gateway.post(CHAT, &chat("a")).await.error(), (504, "worker_timeout".into()));
        pools.gateway.idle().await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_cancels_every_running_leg() {
    for (engine, legs) in [(Engine::Vllm, 1), (Engine::Sglang, 2)] {
        let pools = Pools::start(engine, 1, &[]).await;
        let signals = [wait_in_vain(&pools.prefill[0]), wait_in_vain(&pools.decode[0])];
        let count = |which: usize| signals.iter().map(|pair| pair[which].available_permits()).sum::<usize>();
        let client = tokio::spawn(pools.gateway.chat(&chat("a")).send());
        eventually("the legs run", async || count(0) == legs).await;
        assert_eq!(pools.gateway.metric("pointsman_worker_in_flight").await, legs as f64);
        client.abort();
        eventually("they are cancelled", async || count(1) == legs).await;
        pools.gateway.idle().await;
    }
}

#[tokio::test]
async fn readiness_needs_both_pools_and_no_prefill_starts_without_a_decode() {
    for engine in ENGINES {
        let pools = Pools::start(engine, 1, &["--health-check-interval-secs", "0.1", "--worker-wait-secs", "0"]).await;
        for (name, stub) in [("prefill", &pools.prefill[0]), ("decode", &pools.decode[0])] {
            assert_eq!(pools.gateway.get("/readiness").await.status, 200);
            stub.stop().await;
            pools.gateway.metric_reaches("pointsman_worker_healthy", 1.0).await;
            let readiness = pools.gateway.get("/readiness").await;
            assert!(readiness.status == 503 && readiness.json()["reason"].as_str().unwrap().contains(name));
            assert_eq!(pools.gateway.post(CHAT, &chat("a")).await.error(), (503, "no_healthy_worker".into()));
            stub.resume();
            pools.gateway.all_healthy().await;
        }
        assert!(pools.prefill[0].posts().is_empty() && pools.decode[0].posts().is_empty());
    }
}
