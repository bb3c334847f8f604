//! An engine's KV memory. Running requests pin their blocks, and what is left keeps the prompts that were used last.

use std::collections::HashMap;

use lru::LruCache;

use crate::trace::Row;

/// A block that running requests have.
struct Pinned {
    holders: u32,
    size: u32,
}

/// All sizes are in tokens.
pub struct KvMemory {
    pinned: HashMap<u64, Pinned>,
    /// The other blocks, with their sizes.
    cached: LruCache<u64, u32>,
    /// The pinned blocks, and room for the output of running requests.
    in_use: u64,
    in_cache: u64,
    /// Zero stands for an engine with prefix caching off, and memory to spare.
    capacity: u64,
}

fn block_size(row: &Row) -> u32 {
    (row.block.tokens.round() as u32).max(1)
}

fn output_size(row: &Row) -> u64 {
    (row.output_tokens - 1).next_multiple_of(block_size(row)).into()
}

impl KvMemory {
    pub fn new(capacity: u64) -> Self {
        Self { pinned: HashMap::new(), cached: LruCache::unbounded(), in_use: 0, in_cache: 0, capacity }
    }

    /// From 0 to 1. As in real engines, what is only cached counts as free.
    pub fn usage(&self) -> f64 {
        (self.in_use as f64 / self.capacity.max(1) as f64).min(1.0)
    }

    /// Returns how many of the prompt's tokens need no computing; the last always does. None if there is no room for it
    /// beside the running requests.
    pub fn pin(&mut self, row: &Row) -> Option<u32> {
        if self.capacity == 0 {
            return Some(0);
        }
        let size = block_size(row);
        let new = row.blocks.iter().filter(|block| !self.pinned.contains_key(block)).count();
        let needed = new as u64 * u64::from(size) + output_size(row);
        if !self.pinned.is_empty() && self.in_use + needed > self.capacity {
            return None;
        }

        let hits = row
            .blocks
            .iter()
            .take_while(|block| self.pinned.contains_key(block) || self.cached.contains(block))
            .count();
        for &block in &row.blocks {
            if let Some(cached_size) = self.cached.pop(&block) {
                self.in_cache -= u64::from(cached_size);
            }
            self.pinned.entry(block).or_insert(Pinned { holders: 0, size }).holders += 1;
        }
        self.in_use += needed;
        self.evict();
        Some(((hits as f64 * f64::from(row.block.tokens)) as u32).min(row.input_tokens - 1))
    }

    pub fn release(&mut self, row: &Row) {
        if self.capacity == 0 {
            return;
        }
        self.in_use -= output_size(row);
        // In reverse, so that a prompt's tail is evicted before its head.
        for &block in row.blocks.iter().rev() {
            let Some(pinned) = self.pinned.get_mut(&block) else { continue };
            pinned.holders -= 1;
            if pinned.holders == 0 {
                let size = pinned.size;
                self.pinned.remove(&block);
                self.in_use -= u64::from(size);
                self.in_cache += u64::from(size);
                self.cached.put(block, size);
            }
        }
        self.evict();
    }

    /// Serves a request while no other runs, and returns its cached tokens.
    pub fn pass(&mut self, row: &Row) -> u32 {
        let Some(cached_tokens) = self.pin(row) else { return 0 };
        self.release(row);
        cached_tokens
    }

    pub fn forget_cached(&mut self) {
        self.cached.clear();
        self.in_cache = 0;
    }

    fn evict(&mut self) {
        while self.in_use + self.in_cache > self.capacity
            && let Some((_, size)) = self.cached.pop_lru()
        {
            self.in_cache -= u64::from(size);
        }
    }
}
