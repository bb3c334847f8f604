//! One worker's events: finds them, stays connected, and enters each batch once and in order.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use pointsman_core::cluster::{CacheFeed, Cluster};
use pointsman_core::fleet::Worker;
use pointsman_protocol::kv_events::{Batch, Endpoint, EventSource};
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep, timeout};

use super::finder::Finder;
use super::sequence::{Order, Sequence};
use super::tally::Tally;
use super::zmtp::{Connection, Role, TIMEOUT};
use crate::sources::miss::Miss;

/// How soon a change of the fleet is noticed.
pub const TICK: Duration = Duration::from_millis(100);
/// The back-off between tries doubles, from a tick up to this.
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// An engine that has no events is asked again after this, or when it comes back up.
const ASK_AGAIN: Duration = Duration::from_secs(300);
const ASK_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// An engine drops the rest of a replay that is read too slowly, which is then asked for again, for this long.
const LONGEST_REPLAY: Duration = Duration::from_secs(60);
const END_OF_REPLAY: u64 = u64::MAX;

pub struct Shared {
    pub cluster: Arc<Cluster>,
    pub finder: Finder,
    pub tally: Tally,
}

struct Subscription<'a> {
    shared: &'a Shared,
    worker: &'a Worker,
    feed: CacheFeed,
    sequence: Sequence,
    /// A replay has run ahead of the subscription, which will bring some of the same batches.
    overlaps: bool,
    /// What was last logged, so that a lasting fault is logged once.
    last_warning: String,
}

pub async fn run(shared: Arc<Shared>, worker: Arc<Worker>) {
    let given = shared.finder.given(&worker);
    let mut source = match given.clone() {
        Some(source) => source,
        None => await_source(&shared, &worker).await,
    };
    let feed = CacheFeed::new(shared.cluster.clone(), worker.clone());
    let mut subscription = Subscription {
        shared: &shared,
        worker: &worker,
        feed,
        sequence: Sequence::default(),
        overlaps: false,
        last_warning: String::new(),
    };

    let mut backoff = TICK;
    loop {
        let started = Instant::now();
        let Err(cause) = subscription.follow(&source).await;
        subscription.lost(&source, &cause);
        backoff = if started.elapsed() > MAX_BACKOFF { TICK } else { (backoff * 2).min(MAX_BACKOFF) };
        sleep(backoff).await;
        // An engine that picks its own ports has others after a restart.
        if given.is_none() && worker.engine.is_up() {
            match shared.finder.ask(&worker).await {
                Ok(told) => source = told,
                Err(Miss::Absent) => source = await_source(&shared, &worker).await,
                Err(Miss::Failed(_)) => {}
            }
        }
    }
}

async fn await_source(shared: &Shared, worker: &Worker) -> EventSource {
    let mut ask_at = Instant::now();
    let mut last_warning = String::new();
    loop {
        if !worker.engine.is_up() {
            ask_at = Instant::now();
        } else if Instant::now() >= ask_at {
            match shared.finder.ask(worker).await {
                Ok(source) => return source,
                Err(Miss::Absent) => ask_at = Instant::now() + ASK_AGAIN,
                Err(Miss::Failed(cause)) => {
                    ask_at = Instant::now() + ASK_AFTER_FAILURE;
                    if cause != last_warning {
                        tracing::warn!(worker = &*worker.name, cause, "KV events cannot be found");
                        last_warning = cause;
                    }
                }
            }
        }
        sleep(if Instant::now() < ask_at { MAX_BACKOFF / 2 } else { TICK }).await;
    }
}

/// Whatever comes before the number and the payload, such as a topic, is ignored.
fn numbered(frames: &[Vec<u8>]) -> Option<(u64, &[u8])> {
    let [.., number, payload] = frames else { return None };
    Some((u64::from_be_bytes(number[..].try_into().ok()?), payload))
}

impl Subscription<'_> {
    async fn follow(&mut self, source: &EventSource) -> io::Result<Infallible> {
        let listener = match &source.events {
            Endpoint::Tcp { host, port } if source.events.is_wildcard() => {
                TcpListener::bind((if host == "*" { "0.0.0.0" } else { host }, *port)).await?
            }
            events => return self.listen(Connection::dial(events, Role::Subscriber).await?, source).await,
        };
        let mut connection = Connection::accept(&listener).await?;
        loop {
            // A publisher that connects while another seems to be there has taken its place.
            let mut next = pin!(Connection::accept(&listener));
            connection = tokio::select! {
                newer = &mut next => newer?,
                Err(cause) = self.listen(connection, source) => {
                    self.lost(source, &cause);
                    next.await?
                }
            };
        }
    }

    async fn listen(&mut self, mut events: Connection, source: &EventSource) -> io::Result<Infallible> {
        self.overlaps = false;
        let is_current = self.catch_up(source).await;
        // Otherwise only the next batch can tell whether the blocks that we know of are still there.
        let mut is_live = is_current || self.sequence.next == 0;
        self.feed.set_live(is_live);
        self.last_warning.clear();
        let worker = &*self.worker.name;
        let endpoint = source.events.to_string();
        tracing::info!(worker, endpoint, replay = is_current, "subscribed to KV events");

        loop {
            let frames = events.receive().await?;
            match numbered(&frames) {
                Some((number, payload)) => self.arrive(number, payload, source).await,
                None => self.bad_frame("it has no sequence number"),
            }
            if !is_live {
                is_live = true;
                self.feed.set_live(true);
            }
        }
    }

    async fn arrive(&mut self, number: u64, payload: &[u8], source: &EventSource) {
        match self.sequence.classify(number, payload) {
            Order::Repeat => return,
            Order::Old if self.overlaps => return,
            Order::Restart | Order::Old => self.restart(),
            Order::Next | Order::Gap => {}
        }
        self.overlaps = false;
        if number > self.sequence.next {
            self.shared.tally.gaps.inc();
            self.catch_up(source).await;
        }
        if number >= self.sequence.next {
            self.enter(number, payload);
        }
    }

    /// Says whether the engine has replayed all that it has.
    async fn catch_up(&mut self, source: &EventSource) -> bool {
        let Some(replay) = &source.replay else { return false };
        let rounds = async {
            while !self.replay(replay).await? {}
            io::Result::Ok(())
        };
        let outcome = timeout(LONGEST_REPLAY, rounds).await.unwrap_or_else(|late| Err(late.into()));
        self.overlaps = true;
        if let Err(cause) = &outcome {
            self.warn(format!("the replay from {replay} failed: {cause}"));
        }
        outcome.is_ok()
    }

    /// Asks from the last batch that we have, which shows whether this is still the engine that sent it.
    /// False if there is more to ask for.
    async fn replay(&mut self, endpoint: &Endpoint) -> io::Result<bool> {
        let mut connection = Connection::dial(endpoint, Role::Dealer).await?;
        let start = self.sequence.next;
        connection.ask_from(start.saturating_sub(1)).await?;
        let mut is_first = true;
        loop {
            let frames = match timeout(TIMEOUT, connection.receive()).await {
                Err(_) if self.sequence.next > start => return Ok(false),
                frames => frames??,
            };
            let (number, payload) = numbered(&frames).ok_or_else(|| io::Error::other("a reply has no number"))?;
            let order = match number {
                END_OF_REPLAY if is_first && start > 0 => Order::Restart,
                END_OF_REPLAY => return Ok(true),
                _ => self.sequence.classify(number, payload),
            };
            match order {
                Order::Repeat | Order::Old => {}
                Order::Restart if start == 0 => return Err(io::Error::other("its batches are out of order")),
                Order::Restart => {
                    self.restart();
                    return Ok(false);
                }
                Order::Gap if self.sequence.next > start => return Ok(false),
                Order::Next | Order::Gap => self.enter(number, payload),
            }
            is_first = false;
        }
    }

    fn enter(&mut self, number: u64, payload: &[u8]) {
        let tally = &self.shared.tally;
        if number == 0 {
            self.feed.begin();
        } else if number > self.sequence.next && self.sequence.next > 0 {
            tally.clears.with_label_values(&["gap"]).inc();
            self.feed.lose_track();
            self.warn("events were lost and not replayed, so what was known of the cache is forgotten".into());
        }
        self.sequence.take(number, payload);
        let batch = Batch::parse(payload);
        tally.entered(&self.feed.apply(&batch.events));
        if let Some(flaw) = batch.flaw {
            self.bad_frame(flaw);
        }
    }

    fn restart(&mut self) {
        tracing::info!(worker = &*self.worker.name, "the engine's KV events have started over");
        self.shared.tally.clears.with_label_values(&["restart"]).inc();
        self.sequence = Sequence::default();
        self.feed.restart();
    }

    fn bad_frame(&mut self, cause: impl std::fmt::Display) {
        self.shared.tally.bad_frames.inc();
        self.feed.fall_behind();
        self.warn(format!("a message is skipped: {cause}"));
    }

    fn lost(&mut self, source: &EventSource, cause: &io::Error) {
        if cause.kind() == ErrorKind::InvalidData {
            self.shared.tally.bad_frames.inc();
        }
        self.feed.set_live(false);
        self.warn(format!("there is no connection to {}, so the estimate is used: {cause}", source.events));
    }

    fn warn(&mut self, cause: String) {
        if cause != self.last_warning && self.shared.tally.may_warn(self.shared.cluster.now()) {
            tracing::warn!(worker = &*self.worker.name, cause, "trouble with KV events");
            self.last_warning = cause;
        }
    }
}
