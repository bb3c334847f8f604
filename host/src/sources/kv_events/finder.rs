//! Where a worker's events are: as the operator gives it, or as its engine tells.

use std::time::Duration;

use pointsman_core::fleet::{Address, Worker};
use pointsman_protocol::engines::{self, vllm};
use pointsman_protocol::kv_events::{Endpoint, EventSource};
use tokio::sync::Semaphore;

use crate::net::EngineClient;
use crate::sources::miss::{Miss, read_first};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A fleet that comes up at once must not take a file descriptor for each worker.
const CONCURRENT_QUESTIONS: usize = 16;

#[derive(Default)]
pub struct Given {
    pub events: Vec<(Address, Endpoint)>,
    pub replay: Vec<(Address, Endpoint)>,
}

/// The endpoint that is given for the worker's own rank, or else the one for its whole engine.
fn given_for(given: &[(Address, Endpoint)], worker: &Worker) -> Option<Endpoint> {
    let named = |rank| given.iter().rfind(|(address, _)| address.base == worker.engine.base && address.rank == rank);
    if let Some((_, own)) = named(worker.rank()) {
        return Some(own.clone());
    }
    let (_, of_engine) = named(None)?;
    of_engine.of_rank(worker.rank()?)
}

pub struct Finder {
    client: EngineClient,
    given: Given,
    questions: Semaphore,
}

impl Finder {
    pub fn new(client: EngineClient, given: Given) -> Self {
        Self { client, given, questions: Semaphore::new(CONCURRENT_QUESTIONS) }
    }

    pub fn given(&self, worker: &Worker) -> Option<EventSource> {
        Some(EventSource { events: given_for(&self.given.events, worker)?, replay: self.given_replay(worker) })
    }

    /// The engine always binds the replay endpoint, so a wildcard stands for its host.
    fn given_replay(&self, worker: &Worker) -> Option<Endpoint> {
        let replay = given_for(&self.given.replay, worker)?;
        if replay.is_wildcard() { replay.seen_from_outside(&worker.engine.base.host) } else { Some(replay) }
    }

    pub async fn ask(&self, worker: &Worker) -> Result<EventSource, Miss> {
        let _permit = self.questions.acquire().await;
        let asked = engines::starting_with(worker.engine.dialect()).find(|dialect| !dialect.event_sources.is_empty());
        let mut ranks = read_first(&self.client, worker, asked.unwrap_or(&vllm::VLLM).event_sources, TIMEOUT).await?;

        let failed = |cause: &str| Miss::Failed(cause.to_owned());
        let source = match worker.rank() {
            _ if ranks.is_empty() => return Err(Miss::Absent),
            Some(rank) => ranks.remove(&rank),
            None if ranks.len() > 1 => return Err(failed("each of its ranks has a cache of its own; give --dp-aware")),
            None => ranks.into_values().next(),
        };
        let EventSource { events, replay } =
            source.ok_or_else(|| failed("its engine publishes events for other ranks, but names none for this one"))?;

        let outside = |endpoint: Endpoint| endpoint.seen_from_outside(&worker.engine.base.host);
        let replay = self.given_replay(worker).or_else(|| outside(replay?));
        let events =
            outside(events).ok_or_else(|| failed("it publishes on an ipc:// path of another machine; use tcp://"))?;
        Ok(EventSource { events, replay })
    }
}
