//! Which worker has each thing that an engine keeps for a client, such as a stored response, and whose it is.

use std::sync::OnceLock;

use lru::LruCache;
use parking_lot::Mutex;

use crate::peers::StoredEntry;

type Journal = Box<dyn Fn(StoredEntry) + Send + Sync>;

pub struct StoredTable {
    /// By name.
    entries: Mutex<LruCache<u128, StoredEntry>>,
    limit: usize,
    journal: OnceLock<Journal>,
}

impl StoredTable {
    pub(crate) fn new(limit: usize) -> Self {
        Self { entries: Mutex::new(LruCache::unbounded()), limit, journal: OnceLock::new() }
    }

    /// Enters what another replica or an earlier run has seen.
    pub fn put(&self, entry: StoredEntry) {
        let mut entries = self.entries.lock();
        let before = entries.put(entry.name, entry);
        if entries.len() > self.limit {
            entries.pop_lru();
        }
        if let Some(journal) = self.journal.get()
            && entry.must_outlast_restart
            && before != Some(entry)
        {
            journal(entry);
        }
    }

    pub fn get(&self, name: u128) -> Option<StoredEntry> {
        self.entries.lock().get(&name).copied()
    }

    /// From now on, `journal` gets each new entry that must outlast a restart, in order. It must not block.
    pub fn set_journal(&self, journal: impl Fn(StoredEntry) + Send + Sync + 'static) {
        self.journal.get_or_init(|| Box::new(journal));
    }

    /// All such entries, the least recently used first.
    pub fn lasting(&self) -> Vec<StoredEntry> {
        self.entries.lock().iter().rev().map(|(_, entry)| *entry).filter(|entry| entry.must_outlast_restart).collect()
    }
}
