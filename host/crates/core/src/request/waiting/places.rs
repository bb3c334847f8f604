//! Keeps the place of a held request whose client has left, since the client may have timed out and be about to try again.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};

use lru::LruCache;
use parking_lot::Mutex;

use crate::types::{Millis, Time};

/// Longer than clients back off.
const KEPT_FOR: Millis = Millis(120_000.0);
/// Four times the default queue. Past this, the oldest place is forgotten.
const MAX_PLACES: NonZeroUsize = NonZeroUsize::new(16_384).expect("it is above zero");

#[derive(Clone, Copy)]
struct Place {
    since: Time,
    until: Time,
}

pub struct Places {
    /// By the request's fingerprint.
    kept: Mutex<LruCache<u64, Place>>,
    has_any: AtomicBool,
}

impl Default for Places {
    fn default() -> Self {
        Self { kept: Mutex::new(LruCache::sparse(MAX_PLACES)), has_any: AtomicBool::new(false) }
    }
}

impl Places {
    /// Whether any place is kept. Takes no lock, so that most requests need none.
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed)
    }

    /// The request had waited from `since` until `left`.
    pub fn keep(&self, fingerprint: u64, since: Time, left: Time) {
        let mut kept = self.kept.lock();
        let earlier = kept.peek(&fingerprint).filter(|place| place.until > left).map(|place| place.since);
        kept.put(fingerprint, Place { since: earlier.unwrap_or(since).min(since), until: left + KEPT_FOR });
        self.has_any.store(true, Ordering::Relaxed);
    }

    /// When the request began to wait, if its place has been kept.
    pub fn find(&self, fingerprint: u64, now: Time) -> Option<Time> {
        let mut kept = self.kept.lock();
        while kept.peek_lru().is_some_and(|(_, place)| place.until <= now) {
            kept.pop_lru();
        }
        self.has_any.store(!kept.is_empty(), Ordering::Relaxed);
        kept.peek(&fingerprint).filter(|place| place.until > now).map(|place| place.since)
    }

    /// The request has had its turn.
    pub fn forget(&self, fingerprint: u64) {
        self.kept.lock().pop(&fingerprint);
    }
}
