//! Subscribes to the engines' KV cache events: one subscription for each worker, all on one thread of their own.

mod finder;
mod sequence;
mod subscription;
mod tally;
mod zmtp;

use std::collections::HashMap;
use std::sync::Arc;

use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::Worker;
use pointsman_core::types::Slot;
use tokio_util::task::AbortOnDropHandle;

use finder::Finder;
pub use finder::Given;
use subscription::{Shared, TICK};
use tally::Tally;

use crate::metrics::Metrics;
use crate::net::EngineClient;
use crate::tasks::Tasks;

/// Returns the work of a thread that follows whatever is in the fleet, for ever.
pub fn subscriber(
    cluster: Arc<Cluster>,
    client: EngineClient,
    given: Given,
    metrics: &Metrics,
    tasks: Tasks,
) -> anyhow::Result<impl FnOnce() + use<>> {
    let shared = Arc::new(Shared { cluster, finder: Finder::new(client, given), tally: Tally::new(metrics)? });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(move || runtime.block_on(supervise(shared, tasks)))
}

/// The task that follows one worker's events.
struct Subscriber {
    worker: Arc<Worker>,
    task: AbortOnDropHandle<()>,
}

async fn supervise(shared: Arc<Shared>, tasks: Tasks) {
    let mut subscribers = HashMap::new();
    let mut followed_version = None;
    let mut warned_at = HashMap::new();
    loop {
        let version = shared.cluster.fleet().version();
        if followed_version != Some(version) {
            followed_version = Some(version);
            follow_fleet(&mut subscribers, &shared, &tasks).await;
        }
        shared.tally.review(shared.cluster.review_events(), &mut warned_at);
        tokio::time::sleep(TICK).await;
    }
}

/// Stops the subscribers of the workers that have left, and starts one for each worker that has none.
async fn follow_fleet(subscribers: &mut HashMap<Slot, Subscriber>, shared: &Arc<Shared>, tasks: &Tasks) {
    let fleet = shared.cluster.fleet().snapshot();
    let wanted: HashMap<_, _> = fleet.workers.iter().map(|worker| (worker.slot(), worker)).collect();
    let stays = |old: &Worker| wanted.get(&old.slot()).is_some_and(|new| new.spec.address == old.spec.address);
    let gone: Vec<_> = subscribers.extract_if(|_, subscriber| !stays(&subscriber.worker)).collect();
    for (_, subscriber) in gone {
        // The worker's blocks must have left the index before another task enters any under that slot.
        subscriber.task.abort();
        _ = subscriber.task.await;
    }

    for (slot, worker) in wanted {
        subscribers.entry(slot).or_insert_with(|| Subscriber {
            worker: worker.clone(),
            task: tasks.spawn_job("kv-events", subscription::run(shared.clone(), worker.clone())),
        });
    }
}
