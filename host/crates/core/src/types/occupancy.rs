//! Counts each tenant's entries in a table, so that a full table drops those of the tenants that have most.

use std::hash::Hash;

use foldhash::HashMap;
use lru::LruCache;

#[derive(Default)]
pub struct Occupancy {
    by_tenant: HashMap<u64, u64>,
    entries: u64,
    /// The sum of the counts' squares. Over `entries`, that is how many the tenant of a typical entry has.
    squares: u64,
}

impl Occupancy {
    pub fn add(&mut self, tenant: u64) {
        let count = self.by_tenant.entry(tenant).or_default();
        self.squares += 2 * *count + 1;
        self.entries += 1;
        *count += 1;
    }

    pub fn remove(&mut self, tenant: u64) {
        let Some(count) = self.by_tenant.get_mut(&tenant) else { return };
        *count -= 1;
        self.squares -= 2 * *count + 1;
        self.entries -= 1;
        if *count == 0 {
            self.by_tenant.remove(&tenant);
        }
    }

    /// The key of the least recently used entry whose tenant has at least half as many as is typical. Entries that
    /// are passed over count as just used, so that the next search does not meet them again.
    pub fn victim<K: Copy + Hash + Eq, V>(&self, table: &mut LruCache<K, V>, tenant: impl Fn(&V) -> u64) -> Option<K> {
        for _ in 0..table.len() {
            let (&key, entry) = table.peek_lru()?;
            let count = self.by_tenant.get(&tenant(entry)).copied().unwrap_or(0);
            if 2 * count * self.entries >= self.squares {
                return Some(key);
            }
            table.promote(&key);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_pushes_out_only_its_own_entries() {
        let (mut table, mut occupancy) = (LruCache::unbounded(), Occupancy::default());
        let tenants = (1..=20).chain([50; 100]).chain([99; 5000]);
        for (key, tenant) in tenants.enumerate() {
            table.put(key, tenant);
            occupancy.add(tenant);
            if table.len() > 1000 {
                let victim = occupancy.victim(&mut table, |tenant| *tenant).unwrap();
                occupancy.remove(table.pop(&victim).unwrap());
            }
        }
        assert!((0..120).all(|key| table.contains(&key)) && table.contains(&5119));
    }
}
