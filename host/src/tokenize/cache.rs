//! Keeps the ids of recent pieces of text, under the pieces' hashes. A piece is kept once, whatever came before it.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

/// About 2,500 conversations of 12,000 tokens. Past it, the least recently used pieces go.
const MAX_BYTES: usize = 128 << 20;
/// The list node, the table slot and the counts of the `Arc`.
const ENTRY_BYTES: usize = 96;

pub struct Cache {
    max_bytes: usize,
    kept: Mutex<Kept>,
}

struct Kept {
    pieces: LruCache<u128, Arc<[u32]>>,
    bytes: usize,
}

impl Default for Cache {
    fn default() -> Self {
        Self::new(MAX_BYTES)
    }
}

fn cost(ids: &[u32]) -> usize {
    ENTRY_BYTES + size_of_val(ids)
}

impl Cache {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, kept: Mutex::new(Kept { pieces: LruCache::unbounded(), bytes: 0 }) }
    }

    pub fn get(&self, key: u128) -> Option<Arc<[u32]>> {
        self.kept.lock().pieces.get(&key).cloned()
    }

    pub fn put(&self, key: u128, ids: Arc<[u32]>) {
        let mut kept = self.kept.lock();
        kept.bytes += cost(&ids);
        if let Some(replaced) = kept.pieces.put(key, ids) {
            kept.bytes -= cost(&replaced);
        }
        while kept.bytes > self.max_bytes
            && let Some((_, oldest)) = kept.pieces.pop_lru()
        {
            kept.bytes -= cost(&oldest);
        }
    }

    #[cfg(test)]
    pub fn bytes(&self) -> usize {
        self.kept.lock().bytes
    }
}
