//! How often each kind of session comes back in time, which tells an agent's first turn from a prompt that stands alone.

use std::num::NonZeroUsize;

use lru::LruCache;

/// Past this, the least recently used kind is forgotten.
const MAX_KINDS: NonZeroUsize = NonZeroUsize::new(16_384).expect("it is above zero");
/// One session says little of its kind.
const LEAST_TURNS: f32 = 2.0;
/// The counts are halved at so many turns.
const MOST_TURNS: f32 = 64.0;

#[derive(Default)]
struct Counts {
    turns: f32,
    returned: f32,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    kind: u64,
    is_first_turn: bool,
}

impl Key {
    fn new(kind: u64, turns: u32) -> Self {
        Self { kind, is_first_turn: turns <= 1 }
    }
}

pub struct Returns {
    counts: LruCache<Key, Counts>,
}

impl Default for Returns {
    fn default() -> Self {
        Self { counts: LruCache::sparse(MAX_KINDS) }
    }
}

impl Returns {
    /// A session has come back or has ceased to be resident, whichever happened first.
    pub fn count_turn(&mut self, kind: u64, turns: u32) {
        let counts = self.counts.get_or_insert_mut(Key::new(kind, turns), Counts::default);
        counts.turns += 1.0;
        if counts.turns >= MOST_TURNS {
            counts.turns /= 2.0;
            counts.returned /= 2.0;
        }
    }

    pub fn count_return(&mut self, kind: u64, turns: u32) {
        self.counts.get_or_insert_mut(Key::new(kind, turns), Counts::default).returned += 1.0;
    }

    /// The share of sessions of that kind that come back after so many turns.
    pub fn share(&self, kind: u64, turns: u32) -> Option<f64> {
        let counts = self.counts.peek(&Key::new(kind, turns)).filter(|counts| counts.turns >= LEAST_TURNS)?;
        Some(f64::from(counts.returned / counts.turns).min(1.0))
    }
}
