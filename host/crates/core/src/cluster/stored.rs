//! Shares the table of stored things with the other replicas.

use super::state::Cluster;
use crate::cluster::replicas::{ReplicaEvent, StoredEntry};

impl Cluster {
    /// Enters what this gateway has seen, and tells the other replicas.
    pub fn note_stored(&self, entry: StoredEntry) {
        self.stored.put(entry);
        self.tell_replicas(|| ReplicaEvent::Stored(entry));
    }

    /// A replica that knows the name answers, and the table then has it.
    pub fn ask_replicas_for(&self, name: u128) {
        self.tell_replicas(|| ReplicaEvent::StoredWanted(name));
    }

    pub(super) fn answer_replicas(&self, name: u128) {
        if let Some(entry) = self.stored.get(name) {
            self.tell_replicas(|| ReplicaEvent::Stored(entry));
        }
    }
}
