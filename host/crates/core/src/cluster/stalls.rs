//! Finds an engine that passes its probes and opens streams, but makes no token.
//!
//! When clients give up before the gateway's own timeout, they are the only sign of it, and they may just be
//! impatient. So a worker on which several have given up, and which has sent nothing meanwhile, is only suspected.
//! The next requests go to other workers. If one of them is served within the time that those clients waited, the
//! worker is at fault. If it is not, the clients were impatient, and nothing counts against anyone.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::fleet::{Breaker, Fleet, Worker};
use crate::types::{Millis, Time};

/// Clients that must give up in a row.
const ABANDONED_TO_SUSPECT: u32 = 3;
/// A shorter wait shows nothing.
const LEAST_WAIT: Millis = Millis(250.0);
/// A wait below this many times what was expected shows nothing either.
const MARGIN: f64 = 2.0;
/// Clients that gave up longer ago are forgotten, and a suspicion that no other request has tested lapses.
const MEMORY: Millis = Millis(600_000.0);
const SUSPECTED_FOR: Millis = Millis(60_000.0);
/// Each unstreamed reply fades the slowest so far by this much, so the slowest of about the last 50 counts.
const FADE: f64 = 0.98;

/// One request's wait for its first token, or unstreamed for its reply.
pub struct Wait<'a> {
    pub worker: &'a Arc<Worker>,
    pub sent: Time,
    pub now: Time,
    pub is_streamed: bool,
    /// The prefill that had to be done first.
    pub tokens: f64,
    /// The worker's [`Worker::progress`] when the request was sent.
    pub progress: u64,
}

struct Abandoned {
    worker: Arc<Worker>,
    progress: u64,
    count: u32,
    longest_wait: Millis,
    fewest_tokens: f64,
    last: Time,
    suspected_since: Option<Time>,
}

impl Abandoned {
    /// Whether this wait on another worker shows how the abandoned requests would have done there.
    fn is_tested_by(&self, wait: &Wait<'_>) -> bool {
        let suspect = &self.worker;
        let other = wait.worker;
        self.suspected_since.is_some_and(|since| wait.sent >= since)
            && other.id != suspect.id
            && other.spec.pool == suspect.spec.pool
            && other.base_model().is_some_and(|model| suspect.serves(&model))
    }
}

#[derive(Default)]
pub struct Stalls {
    /// By worker id.
    abandoned: Mutex<HashMap<u64, Abandoned>>,
    has_suspects: AtomicBool,
    /// The bits of the slowest recent unstreamed reply's milliseconds.
    slowest_reply: AtomicU64,
}

impl Stalls {
    pub fn slowest_reply(&self) -> Millis {
        Millis(f64::from_bits(self.slowest_reply.load(Relaxed)))
    }

    /// A client has given up. `prefill_rate` is the worker's. Returns the worker if it is now found at fault.
    pub fn abandoned(&self, fleet: &Fleet, wait: &Wait<'_>, prefill_rate: f64) -> Option<Arc<Worker>> {
        let worker = wait.worker;
        let waited = wait.now - wait.sent;
        if waited < LEAST_WAIT {
            return None;
        }
        let mut all = self.abandoned.lock();
        // This request did no better than those on the suspects, which clears them.
        self.clear(fleet, &mut all, |record| record.is_tested_by(wait));

        let generation = if wait.is_streamed { 0.0 } else { self.slowest_reply().0 };
        let is_unexplained = waited.0 > MARGIN * (wait.tokens / prefill_rate).max(generation)
            && (wait.is_streamed || generation > 0.0)
            && worker.progress() == wait.progress
            && !worker.engine.state().is_excused();
        if !is_unexplained {
            return None;
        }
        if matches!(worker.breaker(), Breaker::HalfOpen { successes: 0 }) {
            return Some(worker.clone());
        }

        self.clear(fleet, &mut all, |record| record.worker.id == worker.id && record.progress != wait.progress);
        let known = all.entry(worker.id).or_insert_with(|| Abandoned {
            worker: worker.clone(),
            progress: wait.progress,
            count: 0,
            longest_wait: waited,
            fewest_tokens: wait.tokens,
            last: wait.now,
            suspected_since: None,
        });
        known.count += 1;
        known.last = wait.now;
        known.longest_wait = known.longest_wait.max(waited);
        known.fewest_tokens = known.fewest_tokens.min(wait.tokens);
        if known.count >= ABANDONED_TO_SUSPECT && known.suspected_since.is_none() {
            known.suspected_since = Some(wait.now);
            self.has_suspects.store(true, Relaxed);
            fleet.set_may_be_stalled(worker, true);
        }
        None
    }

    /// A request has its first token, or its reply. Returns the workers that this shows to be at fault.
    pub fn served(&self, fleet: &Fleet, wait: &Wait<'_>) -> Vec<Arc<Worker>> {
        let waited = wait.now - wait.sent;
        if !wait.is_streamed {
            let faded = self.slowest_reply().0 * FADE;
            self.slowest_reply.store(faded.max(waited.0).to_bits(), Relaxed);
        }
        if !self.has_suspects.load(Relaxed) {
            return Vec::new();
        }
        let mut at_fault = Vec::new();
        self.clear(fleet, &mut self.abandoned.lock(), |record| {
            let has_recovered = record.worker.progress() != record.progress;
            // A shorter prompt than theirs would be quicker anywhere.
            let as_if_theirs = waited * (record.fewest_tokens / wait.tokens.max(1.0)).max(1.0);
            if !has_recovered && record.is_tested_by(wait) && as_if_theirs < record.longest_wait {
                at_fault.push(record.worker.clone());
            }
            has_recovered || record.is_tested_by(wait)
        });
        at_fault
    }

    pub fn expire(&self, fleet: &Fleet, now: Time) {
        self.clear(fleet, &mut self.abandoned.lock(), |record| {
            record.worker.progress() != record.progress
                || now - record.last > MEMORY
                || record.suspected_since.is_some_and(|since| now - since > SUSPECTED_FOR)
        });
    }

    fn clear(&self, fleet: &Fleet, all: &mut HashMap<u64, Abandoned>, mut is_over: impl FnMut(&Abandoned) -> bool) {
        for (_, over) in all.extract_if(|_, record| is_over(record)) {
            fleet.set_may_be_stalled(&over.worker, false);
        }
        self.has_suspects.store(all.values().any(|record| record.suspected_since.is_some()), Relaxed);
    }
}
