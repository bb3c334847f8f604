//! Carries the replicas' messages through one stream on a Valkey or Redis server.
//!
//! Each replica appends its own and reads everyone's. What the stream still holds is the history from which a new
//! replica warms up. No decision waits for any of this.

mod history;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisResult};
use tokio::time::{sleep, timeout};

use crate::routing::{Replicas, Router};
use crate::throttle::Throttle;
use history::{EntryId, History, KEPT_MS};

/// The number changes if a message ever changes in a way that older replicas cannot skip.
const STREAM: &str = "pointsman:replicas:1";
/// Longer than a read blocks. A server that takes this long is as good as down.
const PATIENCE: Duration = Duration::from_secs(3);
const BLOCK_MS: u64 = 1000;
const RETRY_AFTER: Duration = Duration::from_millis(500);
const ENTRIES_AT_ONCE: usize = 256;
/// Under heavy traffic, writes and reads are each spaced by this, and carry more.
const SPACING: Duration = Duration::from_millis(1);

/// The answer to XREAD: streams, their entries, and each entry's names and values.
type Streams = Option<Vec<(String, Vec<(String, Vec<(String, Vec<u8>)>)>)>>;

struct Link {
    router: Arc<Router>,
    replicas: Arc<Replicas>,
    client: Client,
    history: Mutex<History>,
    connected: IntGauge,
    sent_bytes: IntCounter,
    dropped: IntCounter,
}

/// Shares the router's state until the process ends.
pub fn share_state(router: &Arc<Router>, client: Client) -> prometheus::Result<()> {
    let metrics = &router.metrics;
    let dropped = metrics.counter("pointsman_share_dropped_total", "News that was not sent, or could not be read")?;
    let others = metrics.gauge("pointsman_share_replicas", "Other replicas that are being heard")?;
    let link = Link {
        router: router.clone(),
        replicas: router.share(dropped.clone()),
        client,
        history: Mutex::default(),
        connected: metrics.gauge("pointsman_share_connected", "1 while state is being shared")?,
        sent_bytes: metrics.counter("pointsman_share_sent_bytes_total", "Messages to the other replicas")?,
        dropped,
    };
    tokio::spawn(async move {
        let expire = async {
            loop {
                others.set(link.replicas.expire(&link.router) as i64);
                sleep(RETRY_AFTER).await;
            }
        };
        tokio::join!(link.keep_up(), expire)
    });
    Ok(())
}

fn pace() -> Throttle {
    Throttle::new(1.0 / SPACING.as_secs_f64(), 200.0)
}

impl Link {
    async fn keep_up(&self) {
        let server = self.client.get_connection_info().addr();
        let mut warnings = Throttle::new(1.0 / 60.0, 1.0);
        loop {
            let Err(cause) = self.exchange().await;
            let was_connected = self.connected.get() == 1;
            self.connected.set(0);
            if warnings.admit(self.router.clock.now_ms()).is_some() || was_connected {
                let cause = format!("{cause}");
                tracing::warn!(%server, cause, "state is not being shared; this replica routes on what it knows");
            }
            sleep(RETRY_AFTER).await;
        }
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(PATIENCE));
        self.client.get_multiplexed_async_connection_with_config(&config.set_response_timeout(Some(PATIENCE))).await
    }

    async fn exchange(&self) -> anyhow::Result<Infallible> {
        // A blocking read holds its connection.
        let (mut writer, mut reader) = (self.connect().await?, self.connect().await?);
        self.replicas.start_over();
        self.send(&mut writer).await?;
        self.connected.set(1);
        tracing::info!(server = %self.client.get_connection_info().addr(), "state is being shared");
        tokio::select! {
            failure = self.write(&mut writer) => failure,
            failure = self.read(&mut reader) => failure,
        }
    }

    /// Sends what there is to tell, and returns when there will be more.
    async fn send(&self, writer: &mut MultiplexedConnection) -> anyhow::Result<f64> {
        let (message, again_ms) = self.replicas.compose(&self.router);
        let Some(message) = message else { return Ok(again_ms) };
        let oldest = self.history.lock().oldest_wanted().to_string();
        let mut commands = redis::pipe();
        commands.cmd("XADD").arg(STREAM).arg(&["MINID", "~", &oldest, "*", "m"]).arg(&message);
        // A deployment that is gone leaves nothing behind.
        commands.cmd("PEXPIRE").arg(STREAM).arg(KEPT_MS).ignore();
        let (id,): (String,) = commands.query_async(writer).await.inspect_err(|_| self.dropped.inc())?;
        self.history.lock().wrote(id.parse()?, self.router.clock.now_ms());
        self.sent_bytes.inc_by(message.len() as u64);
        Ok(again_ms)
    }

    async fn write(&self, writer: &mut MultiplexedConnection) -> anyhow::Result<Infallible> {
        let (clock, mut pace) = (&self.router.clock, pace());
        loop {
            let wait_ms = self.send(writer).await? - clock.now_ms();
            if wait_ms > 0.0 {
                _ = timeout(Duration::from_secs_f64(wait_ms / 1e3), self.replicas.bell.notified()).await;
                if pace.admit(clock.now_ms()).is_none() {
                    sleep(SPACING).await;
                }
            }
        }
    }

    async fn read(&self, reader: &mut MultiplexedConnection) -> anyhow::Result<Infallible> {
        let (clock, mut pace) = (&self.router.clock, pace());
        // History about workers that have not been found yet would be wasted.
        while !self.router.fleet.roster().workers.iter().any(|worker| worker.is_healthy()) {
            sleep(Duration::from_millis(50)).await;
        }
        loop {
            let after = self.history.lock().last_read().to_string();
            let mut command = redis::cmd("XREAD");
            command.arg(("COUNT", ENTRIES_AT_ONCE, "BLOCK", BLOCK_MS, "STREAMS", STREAM, after));
            let streams: Streams = command.query_async(reader).await?;
            let entries = streams.and_then(|mut streams| streams.pop()).unwrap_or_default().1;
            let has_more = entries.len() == ENTRIES_AT_ONCE;
            for (id, mut fields) in entries {
                let id: EntryId = id.parse().context("the server sent a strange id")?;
                let message = fields.pop().unwrap_or_default().1;
                let age_ms = self.history.lock().read(id, message.len(), clock.now_ms());
                if self.replicas.receive(&self.router, &message, age_ms).is_err() {
                    self.dropped.inc();
                }
                tokio::task::coop::consume_budget().await;
            }
            if !has_more && pace.admit(clock.now_ms()).is_none() {
                sleep(SPACING).await;
            }
        }
    }
}
