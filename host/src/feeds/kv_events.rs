//! Subscribes to the engines' KV cache events: one subscription for each worker, all on one thread of their own.

mod endpoint;
mod sequence;
mod sources;
mod subscription;
mod tally;
mod zmtp;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

pub use endpoint::Endpoint;
pub use sources::Given;
use sources::Source;
use tally::Tally;

use super::gauges::Miss;
use crate::fleet::{Roster, Worker};
use crate::net::EngineClient;
use crate::routing::Router;

/// How soon a change of the fleet is noticed.
const TICK: Duration = Duration::from_millis(100);
/// A fleet that comes up at once must not take a file descriptor for each worker.
const CONCURRENT_QUESTIONS: usize = 16;

struct Shared {
    router: Arc<Router>,
    client: EngineClient,
    given: Given,
    tally: Tally,
    questions: Semaphore,
}

impl Shared {
    async fn ask(&self, worker: &Worker) -> Result<Source, Miss> {
        let _turn = self.questions.acquire().await;
        self.given.ask(&self.client, worker).await
    }
}

/// Follows whatever is in the fleet, from now on.
pub fn start(router: Arc<Router>, client: EngineClient, given: Given) -> anyhow::Result<()> {
    let (tally, questions) = (Tally::new(&router.metrics)?, Semaphore::new(CONCURRENT_QUESTIONS));
    let shared = Arc::new(Shared { router, client, given, tally, questions });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::Builder::new().name("kv-events".into()).spawn(move || runtime.block_on(supervise(shared)))?;
    Ok(())
}

async fn supervise(shared: Arc<Shared>) {
    let mut tasks: HashMap<usize, (Arc<Worker>, JoinHandle<()>)> = HashMap::new();
    let (mut followed, mut warned_at) = (Arc::<Roster>::default(), HashMap::new());
    loop {
        let roster = shared.router.fleet.roster();
        if !Arc::ptr_eq(&roster, &followed) {
            let wanted: HashMap<_, _> = roster.workers.iter().map(|worker| (worker.slot(), worker)).collect();
            let stays = |old: &Worker| wanted.get(&old.slot()).is_some_and(|new| new.spec.address == old.spec.address);
            for (_, (_, task)) in tasks.extract_if(|_, (worker, _)| !stays(worker)).collect::<Vec<_>>() {
                // Its blocks must have left the ledger before another task enters any under that slot.
                task.abort();
                _ = task.await;
            }
            for (slot, worker) in wanted {
                let spawn = || tokio::spawn(subscription::run(shared.clone(), worker.clone()));
                tasks.entry(slot).or_insert_with(|| (worker.clone(), spawn()));
            }
            followed = roster;
        }
        shared.tally.review(shared.router.review_events(), &mut warned_at);
        tokio::time::sleep(TICK).await;
    }
}
