//! Which worker has each thing that an engine keeps for a client, such as a stored response.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::state::Cluster;
use crate::fleet::Worker;
use crate::peers::PeerEvent;

impl Cluster {
    pub fn note_stored(&self, name: &str, worker: &Worker) {
        let (name, worker) = (xxh3_64(name.as_bytes()), worker.id);
        self.put_stored(name, worker);
        self.tell_peers(|| PeerEvent::Stored { name, worker });
    }

    pub(super) fn put_stored(&self, name: u64, worker: u64) {
        let mut stored = self.stored.lock();
        stored.put(name, worker);
        if stored.len() > self.settings.max_sessions {
            stored.pop_lru();
        }
    }

    /// None if that is not known, or the worker has left the fleet.
    pub fn keeper_of(&self, name: &str) -> Option<Arc<Worker>> {
        let worker = *self.stored.lock().get(&xxh3_64(name.as_bytes()))?;
        self.fleet().by_id(worker)
    }
}
