//! Carries the replicas' messages through one stream on a Valkey or Redis server.
//!
//! Each replica appends its own and reads everyone's. What the stream still holds is the history from which a new
//! replica warms up. No decision waits for any of this.

mod counters;
mod history;

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use pointsman_core::cluster::{Cluster, Replicas};
use pointsman_core::types::{Millis, Throttle, Time};
use prometheus::{IntCounter, IntGauge};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisResult};
use tokio::time::{Instant, sleep, timeout};

use crate::metrics::Metrics;
use crate::net::Occasional;
use counters::KeptCounters;
use history::{EntryId, History, KEPT_MS};

/// The number changes if a message ever changes in a way that older replicas cannot skip.
const STREAM: &str = "pointsman:replicas:1";
/// Longer than a read blocks. A server that takes this long is as good as down.
const TIMEOUT: Duration = Duration::from_secs(3);
const BLOCK_MS: u64 = 1000;
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// A read takes fewer entries while the link is too slow for so many.
const MAX_ENTRIES_AT_ONCE: usize = 256;
const SLOW_READ: Duration = Duration::from_millis(300);
/// The time limit for a read. One entry may have most of a megabyte.
const READ_TIMEOUT: Duration = Duration::from_secs(15);
/// A replica that has been behind for this long gives up on the history, and goes on from the present.
const LONGEST_BEHIND: Duration = Duration::from_secs(60);
/// Until a worker is up there is nothing to catch up on. After this long, that counts as being connected.
const FIRST_WORKER_TIMEOUT: Duration = Duration::from_secs(1);
/// Under heavy traffic, writes and reads are each spaced by this, and carry more.
const SPACING: Duration = Duration::from_millis(1);

/// An entry of the stream: its id, and its fields' names and values.
type Entry = (String, Vec<(String, Vec<u8>)>);
/// The answer to XREAD.
type Streams = Option<Vec<(String, Vec<Entry>)>>;

pub struct Link {
    cluster: Arc<Cluster>,
    replicas: Replicas,
    counters: KeptCounters,
    others: IntGauge,
    client: Client,
    history: Mutex<History>,
    connected: IntGauge,
    sent_bytes: IntCounter,
    dropped: IntCounter,
}

fn pace() -> Throttle {
    Throttle::new(1.0 / SPACING.as_secs_f64(), 200.0)
}

impl Link {
    pub fn new(cluster: Arc<Cluster>, client: Client, metrics: &Metrics) -> prometheus::Result<Self> {
        let replicas = Replicas::new(cluster.clone(), fastrand::u64(..));
        let connected = metrics.gauge("pointsman_share_connected", "1 while state is being shared, and is current")?;
        let server = client.get_connection_info().addr();
        let warning = format!(
            "Valkey or Redis at {server} is not answering as it should, so limits and caches count this replica alone. The log has the error."
        );
        metrics.warnings.show_unless(&connected, warning);
        Ok(Self {
            counters: KeptCounters::new(&cluster.counters, replicas.signal().clone()),
            replicas,
            cluster,
            client,
            history: Mutex::default(),
            others: metrics.gauge("pointsman_share_replicas", "Other replicas that are being heard")?,
            connected,
            sent_bytes: metrics.counter("pointsman_share_sent_bytes_total", "Messages to the other replicas")?,
            dropped: metrics
                .counter("pointsman_share_dropped_total", "Events that were not sent, or could not be read")?,
        })
    }

    /// Shares state for ever.
    pub async fn run(self) {
        let expire = async {
            loop {
                self.others.set(self.replicas.expire() as i64);
                self.dropped.inc_by(self.replicas.take_dropped());
                sleep(RETRY_AFTER).await;
            }
        };
        tokio::join!(self.keep_up(), expire);
    }

    async fn keep_up(&self) {
        let server = self.client.get_connection_info().addr();
        let warnings = Occasional::default();
        loop {
            let Err(cause) = self.exchange().await;
            let was_connected = self.connected.get() == 1;
            self.connected.set(0);
            if warnings.is_due() || was_connected {
                let cause = format!("{cause}");
                tracing::warn!(%server, cause, "state is not being shared; this replica routes on what it knows");
            }
            sleep(RETRY_AFTER).await;
        }
    }

    async fn connect(&self, response_timeout: Duration) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT));
        self.client
            .get_multiplexed_async_connection_with_config(&config.set_response_timeout(Some(response_timeout)))
            .await
    }

    async fn exchange(&self) -> anyhow::Result<Infallible> {
        // A blocking read holds its connection.
        let mut writer = self.connect(TIMEOUT).await?;
        let mut reader = self.connect(READ_TIMEOUT).await?;
        self.replicas.start_over();
        self.send(&mut writer).await?;
        tracing::info!(server = %self.client.get_connection_info().addr(), "state is being shared");
        tokio::select! {
            failure = self.write(&mut writer) => failure,
            failure = self.read(&mut reader) => failure,
        }
    }

    /// Sends what there is to tell, and returns when there will be more.
    async fn send(&self, writer: &mut MultiplexedConnection) -> anyhow::Result<Time> {
        let (message, again) = self.replicas.compose();
        let Some(message) = message else { return Ok(again) };
        let oldest = self.history.lock().oldest_wanted().to_string();
        let mut commands = redis::pipe();
        commands.cmd("XADD").arg(STREAM).arg(&["MINID", "~", &oldest, "*", "m"]).arg(&message);
        // A deployment that is gone leaves nothing behind.
        commands.cmd("PEXPIRE").arg(STREAM).arg(KEPT_MS).ignore();
        self.counters.update(&mut commands, self.cluster.clock().unix_ms(self.cluster.now()));

        let sent: RedisResult<(String,)> = commands.query_async(writer).await;
        if sent.is_err() {
            self.dropped.inc();
        }
        let (id,) = sent?;
        self.history.lock().wrote(id.parse()?, self.cluster.now().as_ms());
        self.sent_bytes.inc_by(message.len() as u64);
        Ok(again)
    }

    async fn write(&self, writer: &mut MultiplexedConnection) -> anyhow::Result<Infallible> {
        let signal = self.replicas.signal();
        let mut pace = pace();
        loop {
            let wait = self.send(writer).await? - self.cluster.now();
            if wait > Millis::ZERO {
                let woken = poll_fn(|cx| {
                    signal.set_waker(cx.waker());
                    if signal.take() { Poll::Ready(()) } else { Poll::Pending }
                });
                _ = timeout(wait.to_duration(), woken).await;
                if pace.admit(self.cluster.now()).is_none() {
                    sleep(SPACING).await;
                }
            }
        }
    }

    async fn read(&self, reader: &mut MultiplexedConnection) -> anyhow::Result<Infallible> {
        self.counters.exchange(reader).await?;
        self.await_first_worker().await;

        let mut pace = pace();
        let mut count = 1;
        let mut current_at = Instant::now();
        loop {
            let after = self.history.lock().last_read().to_string();
            let asked = Instant::now();
            let mut command = redis::cmd("XREAD");
            command.arg(("COUNT", count, "BLOCK", BLOCK_MS, "STREAMS", STREAM, after));
            let streams: Streams = command.query_async(reader).await?;
            let (_, entries) = streams.and_then(|mut streams| streams.pop()).unwrap_or_default();
            let has_more = entries.len() == count;
            let is_current = self.enter(entries).await? < Replicas::SILENCE || !has_more;
            self.connected.set(is_current.into());

            if has_more {
                count = if asked.elapsed() < SLOW_READ { count * 2 } else { count / 2 }.clamp(1, MAX_ENTRIES_AT_ONCE);
            } else if pace.admit(self.cluster.now()).is_none() {
                sleep(SPACING).await;
            }

            if is_current {
                current_at = Instant::now();
            } else if current_at.elapsed() >= LONGEST_BEHIND {
                tracing::warn!(
                    "the link to the server is too slow to read all the shared history; the rest is skipped"
                );
                self.history.lock().skip_to_present();
                self.counters.exchange(reader).await?;
                current_at = Instant::now();
            }
        }
    }

    /// History about workers that have not been found yet would be wasted.
    async fn await_first_worker(&self) {
        let began = Instant::now();
        while !self.cluster.fleet().engines().iter().any(|worker| worker.engine.is_up()) {
            self.connected.set((began.elapsed() >= FIRST_WORKER_TIMEOUT).into());
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Takes in the entries' messages, and returns the age of the last.
    async fn enter(&self, entries: Vec<Entry>) -> anyhow::Result<Millis> {
        let mut age = Millis::ZERO;
        for (id, mut fields) in entries {
            let id: EntryId = id.parse().context("the server sent a strange id")?;
            let (_, message) = fields.pop().unwrap_or_default();
            age = Millis(self.history.lock().read(id, message.len(), self.cluster.now().as_ms()));
            if self.replicas.receive(&message, age).is_err() {
                self.dropped.inc();
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(age)
    }
}
