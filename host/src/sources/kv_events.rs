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

async fn supervise(shared: Arc<Shared>, tasks: Tasks) {
    let mut subscriptions: HashMap<Slot, (Arc<Worker>, AbortOnDropHandle<()>)> = HashMap::new();
    let (mut version, mut warned_at) = (None, HashMap::new());
    loop {
        let fleet = shared.cluster.fleet();
        if version.replace(fleet.version()) != version {
            let fleet = fleet.snapshot();
            let wanted: HashMap<_, _> = fleet.workers.iter().map(|worker| (worker.slot(), worker)).collect();
            let stays = |old: &Worker| wanted.get(&old.slot()).is_some_and(|new| new.spec.address == old.spec.address);
            for (_, (_, task)) in subscriptions.extract_if(|_, (worker, _)| !stays(worker)).collect::<Vec<_>>() {
                // Its blocks must have left the index before another task enters any under that slot.
                task.abort();
                _ = task.await;
            }
            for (slot, worker) in wanted {
                let spawn = || tasks.spawn_job("kv-events", subscription::run(shared.clone(), worker.clone()));
                subscriptions.entry(slot).or_insert_with(|| (worker.clone(), spawn()));
            }
        }
        shared.tally.review(shared.cluster.review_events(), &mut warned_at);
        tokio::time::sleep(TICK).await;
    }
}
