//! The most recent decisions.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::decision::{Decision, Stamp};
use crate::types::{Clock, Time};

/// The oldest decisions go when either is reached. The bytes hold about 300 at 1,024 workers.
const MAX_DECISIONS: usize = 10_000;
const MAX_BYTES: usize = 16 << 20;

struct Entry {
    /// So that a search touches nothing but the buffer itself.
    id_hash: u64,
    bytes: usize,
    decision: Arc<Decision>,
}

#[derive(Default)]
struct Recent {
    entries: VecDeque<Entry>,
    bytes: usize,
    totals: Totals,
}

/// Over all the decisions that chose a worker.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub placements: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

#[derive(Default)]
pub struct DecisionLog {
    recent: Mutex<Recent>,
    written: AtomicU64,
    /// The revision of the rules that are live. The driver sets it.
    pub revision: AtomicU64,
}

impl DecisionLog {
    pub(crate) fn write(&self, mut decision: Decision, clock: &Clock) -> Arc<Decision> {
        decision.stamp = Stamp {
            number: self.written.fetch_add(1, Relaxed),
            unix_ms: clock.unix_ms(Time::from_ms(decision.seen.facts.now_ms)),
            revision: self.revision.load(Relaxed),
        };
        if tracing::enabled!(tracing::Level::DEBUG) {
            decision.log();
        }

        let id_hash = xxh3_64(decision.request_id().as_bytes());
        let bytes = decision.bytes();
        let decision = Arc::new(decision);

        let mut recent = self.recent.lock();
        if let Some(cached) = decision.cached_tokens() {
            recent.totals.placements += 1;
            recent.totals.prompt_tokens += decision.prompt_tokens.0;
            recent.totals.cached_tokens += cached;
        }
        recent.bytes += bytes;
        while recent.entries.len() >= MAX_DECISIONS || recent.bytes > MAX_BYTES {
            let Some(oldest) = recent.entries.pop_front() else { break };
            recent.bytes -= oldest.bytes;
        }
        recent.entries.push_back(Entry { id_hash, bytes, decision: decision.clone() });
        decision
    }

    pub fn totals(&self) -> Totals {
        self.recent.lock().totals
    }

    /// Newest first.
    pub fn newest(&self, limit: usize) -> Vec<Arc<Decision>> {
        self.recent.lock().entries.iter().rev().take(limit).map(|entry| entry.decision.clone()).collect()
    }

    /// The newest `limit` decisions for a request id, oldest first.
    pub fn of_request(&self, request_id: &str, limit: usize) -> Vec<Arc<Decision>> {
        let id_hash = xxh3_64(request_id.as_bytes());
        let is_match = |entry: &&Entry| entry.id_hash == id_hash && entry.decision.request_id() == request_id;
        let recent = self.recent.lock();
        let mut found: Vec<_> =
            recent.entries.iter().rev().filter(is_match).take(limit).map(|entry| entry.decision.clone()).collect();
        found.reverse();
        found
    }
}
