//! Which worker has each thing that an engine keeps for a client, such as a stored response, and whose it is.

use std::sync::OnceLock;

use lru::LruCache;
use parking_lot::Mutex;

use crate::cluster::replicas::StoredEntry;
use crate::types::Occupancy;

type Journal = Box<dyn Fn(StoredEntry) + Send + Sync>;

pub struct StoredTable {
    entries: Mutex<Entries>,
    limit: usize,
    journal: OnceLock<Journal>,
}

struct Entries {
    by_name: LruCache<u128, StoredEntry>,
    occupancy: Occupancy,
}

impl StoredTable {
    pub(crate) fn new(limit: usize) -> Self {
        let entries = Entries { by_name: LruCache::unbounded(), occupancy: Occupancy::default() };
        Self { entries: Mutex::new(entries), limit, journal: OnceLock::new() }
    }

    /// Enters what another replica or an earlier run has seen.
    pub fn put(&self, entry: StoredEntry) {
        let Entries { by_name, occupancy } = &mut *self.entries.lock();
        if by_name.get(&entry.name).is_some_and(|known| *known == entry || known.noted_ms > entry.noted_ms) {
            return;
        }

        occupancy.add(entry.owner);
        let mut dropped = by_name.put(entry.name, entry);
        if by_name.len() > self.limit {
            dropped = occupancy.victim(by_name, |entry| entry.owner).and_then(|name| by_name.pop(&name));
        }
        if let Some(dropped) = dropped {
            occupancy.remove(dropped.owner);
        }

        if let Some(journal) = self.journal.get()
            && entry.must_outlast_restart
        {
            journal(entry);
        }
    }

    pub fn get(&self, name: u128) -> Option<StoredEntry> {
        self.entries.lock().by_name.get(&name).copied()
    }

    /// From now on, `journal` gets each new entry that must outlast a restart, in order. It must not block.
    pub fn set_journal(&self, journal: impl Fn(StoredEntry) + Send + Sync + 'static) {
        self.journal.get_or_init(|| Box::new(journal));
    }

    /// All entries, the least recently used first.
    pub(crate) fn all(&self) -> Vec<StoredEntry> {
        self.entries.lock().by_name.iter().rev().map(|(_, entry)| *entry).collect()
    }

    /// The entries that must outlast a restart.
    pub fn lasting(&self) -> Vec<StoredEntry> {
        self.all().into_iter().filter(|entry| entry.must_outlast_restart).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_entry_holds_in_any_order_and_the_table_is_bounded() {
        let entry = |name, noted_ms| StoredEntry {
            name,
            owner: 1,
            worker: Some(noted_ms),
            noted_ms,
            must_outlast_restart: true,
        };
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..50 {
            let (table, mut times) = (StoredTable::new(2), [1, 2, 3, 4]);
            rng.shuffle(&mut times);
            for time in times {
                table.put(entry(7, time));
            }
            assert_eq!(table.get(7), Some(entry(7, 4)));
            table.put(entry(8, 1));
            table.put(entry(9, 1));
            assert_eq!(table.lasting(), [entry(8, 1), entry(9, 1)]);
        }
    }
}
