//! Keeps in the state folder what requests leave behind, so that a restart forgets none of it.

mod counters;
mod file;
mod stored;

use std::sync::Arc;

use pointsman_core::cluster::Cluster;

pub use counters::CounterJournal;

use super::storage::Folder;
use crate::tasks::Tasks;

/// Enters what an earlier run has kept in the folder, and keeps there all that is entered from now on.
pub fn keep(cluster: &Arc<Cluster>, folder: &Folder, tasks: &Tasks) -> anyhow::Result<Arc<CounterJournal>> {
    stored::keep(cluster, folder, tasks)?;
    CounterJournal::start(&cluster.counters, folder, tasks)
}
