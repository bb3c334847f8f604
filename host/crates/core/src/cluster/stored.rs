//! Which worker has each thing that an engine keeps for a client, such as a stored response, and whose it is.

use std::sync::OnceLock;

use lru::LruCache;
use parking_lot::Mutex;

use super::state::Cluster;
use crate::peers::{PeerEvent, StoredEntry};

type Journal = Box<dyn Fn(StoredEntry) + Send + Sync>;

pub(super) struct StoredTable {
    /// By name.
    entries: Mutex<LruCache<u128, StoredEntry>>,
    journal: OnceLock<Journal>,
}

impl StoredTable {
    pub fn new() -> Self {
        Self { entries: Mutex::new(LruCache::unbounded()), journal: OnceLock::new() }
    }
}

impl Cluster {
    /// Enters what this gateway has seen, and tells the other replicas.
    pub fn note_stored(&self, entry: StoredEntry) {
        self.put_stored(entry);
        self.tell_peers(|| PeerEvent::Stored(entry));
    }

    /// Enters what another replica or an earlier run has seen.
    pub fn put_stored(&self, entry: StoredEntry) {
        let mut entries = self.stored.entries.lock();
        let before = entries.put(entry.name, entry);
        if entries.len() > self.settings.max_sessions {
            entries.pop_lru();
        }
        if let Some(journal) = self.stored.journal.get()
            && entry.must_outlast_restart
            && before != Some(entry)
        {
            journal(entry);
        }
    }

    pub fn stored(&self, name: u128) -> Option<StoredEntry> {
        self.stored.entries.lock().get(&name).copied()
    }

    /// A replica that knows the name answers, and [`Cluster::stored`] then has it.
    pub fn ask_replicas_for(&self, name: u128) {
        self.tell_peers(|| PeerEvent::StoredWanted(name));
    }

    pub(super) fn answer_replicas(&self, name: u128) {
        if let Some(entry) = self.stored(name) {
            self.tell_peers(|| PeerEvent::Stored(entry));
        }
    }

    /// From now on, `journal` gets each new entry that must outlast a restart, in order. It must not block.
    pub fn journal_stored(&self, journal: impl Fn(StoredEntry) + Send + Sync + 'static) {
        self.stored.journal.get_or_init(|| Box::new(journal));
    }

    /// All such entries, the least recently used first.
    pub fn lasting_stored(&self) -> Vec<StoredEntry> {
        let entries = self.stored.entries.lock();
        entries.iter().rev().map(|(_, entry)| *entry).filter(|entry| entry.must_outlast_restart).collect()
    }
}
