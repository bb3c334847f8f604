//! What each worker has been sent and has not finished.

use std::sync::Arc;

use crate::types::{BySlot, Millis, Slot, Time, Tokens};

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub in_flight: u32,
    pub sessions: u32,
    pub prefill_tokens: Tokens,
    pub active_tokens: Tokens,
    /// What other replicas may be sending it at this moment. It is a guess, and no part of the counts.
    pub unheard_tokens: u32,
    /// Counts this gateway's reservations, and wraps. A commit compares it with the snapshot's.
    pub reservations: u32,
    /// Tokens a millisecond.
    pub prefill_rate: f64,
    /// When the worker began on the oldest of its `prefill_tokens`.
    pub prefilling_since: Time,
}

/// A prefill that is overdue is still not done: this share of it is always taken to remain.
const LEAST_REMAINING: f64 = 0.02;

impl Load {
    pub fn prefill_wait(&self, now: Time) -> Millis {
        if self.prefill_tokens == Tokens::ZERO {
            return Millis::ZERO;
        }
        let whole = Millis(self.prefill_tokens.as_f64() / self.prefill_rate);
        (whole - (now - self.prefilling_since)).max(whole * LEAST_REMAINING)
    }

    pub(crate) fn reserve(&mut self, prompt: Tokens, prefill: Tokens, now: Time) {
        if self.prefill_tokens == Tokens::ZERO {
            self.prefilling_since = now;
        }
        self.in_flight += 1;
        self.reservations = self.reservations.wrapping_add(1);
        self.active_tokens += prompt;
        self.prefill_tokens += prefill;
    }

    /// Whether this gateway has put load on the worker that `seen` lacks.
    pub(crate) fn has_outgrown(&self, seen: &Self) -> bool {
        self.reservations != seen.reservations
            && (self.in_flight > seen.in_flight
                || self.active_tokens > seen.active_tokens
                || self.prefill_tokens > seen.prefill_tokens)
    }
}

/// A copy that is further behind is made afresh.
const LOGGED_CHANGES: usize = 64;

/// Every worker's load, with a log of the last changes, so that bringing a copy up to date costs the same
/// however large the fleet is.
pub struct LoadTable {
    loads: BySlot<Load>,
    log: [Slot; LOGGED_CHANGES],
    changes: usize,
}

/// A scheduler's copy of the table. Snapshots share it.
#[derive(Default)]
pub struct LoadCopy {
    pub loads: Arc<BySlot<Load>>,
    changes: usize,
}

impl Default for LoadTable {
    fn default() -> Self {
        Self { loads: BySlot::default(), log: [Slot(0); LOGGED_CHANGES], changes: 0 }
    }
}

impl LoadTable {
    pub fn all(&self) -> &BySlot<Load> {
        &self.loads
    }

    pub fn change(&mut self, slot: Slot) -> &mut Load {
        self.log[self.changes % LOGGED_CHANGES] = slot;
        self.changes += 1;
        self.loads.grow_to(slot, Load::default)
    }

    pub fn update(&self, copy: &mut LoadCopy) {
        let loads = Arc::make_mut(&mut copy.loads);
        let behind = self.changes - copy.changes;
        if behind > LOGGED_CHANGES.min(loads.len()) || loads.len() != self.loads.len() {
            Vec::clone_from(loads, &self.loads);
        } else {
            for slot in (copy.changes..self.changes).map(|change| self.log[change % LOGGED_CHANGES]) {
                loads[slot] = self.loads[slot];
            }
        }
        copy.changes = self.changes;
    }
}

impl LoadCopy {
    /// Only for a slot that has just changed in the table, which the next update will then put right.
    pub fn change(&mut self, slot: Slot) -> &mut Load {
        &mut Arc::make_mut(&mut self.loads)[slot]
    }
}
