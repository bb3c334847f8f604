//! What each worker has been sent and has not finished.

use std::sync::Arc;

use crate::types::{BySlot, Millis, Slot, Time, Tokens};

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub in_flight: u32,
    pub sessions: u32,
    pub prefill_tokens: Tokens,
    pub active_tokens: Tokens,
    /// The sessions that are resident in its cache, and their tokens.
    pub resident_sessions: u32,
    pub resident_tokens: Tokens,
    /// The tokens of sessions that have left, and that the engine would evict only after a resident one.
    pub leaving_tokens: Tokens,
    /// What the worker's cache holds, or zero if that is unknown.
    pub kv_capacity: Tokens,
    /// What other replicas may be sending the worker at this moment. This is a guess, and no part of the counts.
    pub unheard_tokens: u32,
    /// Counts this gateway's reservations, and wraps. A commit compares it with the snapshot's.
    pub reservations: u32,
    /// Tokens a millisecond.
    pub prefill_rate: f64,
    /// When the worker began on the oldest of its `prefill_tokens`.
    pub prefilling_since: Time,
}

/// What is left of a prefill that takes `whole` milliseconds. One that is overdue is still not done.
#[inline]
pub(crate) fn prefill_left(whole: f64, elapsed: f64) -> f64 {
    const LEAST_REMAINING: f64 = 0.02;
    let left = whole - elapsed;
    let least = whole * LEAST_REMAINING;
    if left > least { left } else { least }
}

impl Load {
    fn prefill_ms(&self) -> f64 {
        if self.prefill_tokens == Tokens::ZERO { 0.0 } else { self.prefill_tokens.as_f64() / self.prefill_rate }
    }

    pub fn prefill_wait(&self, now: Time) -> Millis {
        Millis(prefill_left(self.prefill_ms(), (now - self.prefilling_since).0))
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
const LOGGED_CHANGES: usize = 512;

/// Every worker's load, with a log of the last changes, so that bringing a copy up to date costs the same
/// however large the fleet is.
pub struct LoadTable {
    loads: BySlot<Load>,
    log: [Slot; LOGGED_CHANGES],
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
        let behind = self.changes - copy.changes;
        if behind > LOGGED_CHANGES.min(self.loads.len()) || copy.len() != self.loads.len() {
            copy.resize(self.loads.len());
            for slot in self.loads.slots() {
                copy.set(slot, self.loads[slot]);
            }
        } else {
            for change in copy.changes..self.changes {
                let slot = self.log[change % LOGGED_CHANGES];
                copy.set(slot, self.loads[slot]);
            }
        }
        copy.changes = self.changes;
    }
}

/// A figure that policies read for all their candidates at once.
#[derive(Clone, Copy)]
pub enum Column {
    InFlight,
    PrefillTokens,
    ActiveTokens,
    Sessions,
    UnheardTokens,
    PrefillRate,
    /// The time for all the prefill tokens, and when the worker began on them.
    PrefillMs,
    PrefillingSinceMs,
    ResidentSessions,
    ResidentTokens,
    KvCapacity,
    LeavingTokens,
}

const COLUMNS: usize = 12;

/// The loads by column, so that a policy gets each with one copy.
#[derive(Clone, Default)]
pub struct LoadColumns(Vec<f64>);

impl LoadColumns {
    /// The loads are by slot.
    pub(crate) fn new(loads: &[Load]) -> Arc<Self> {
        let mut copy = LoadCopy::default();
        copy.resize(loads.len());
        for (slot, load) in (0..).zip(loads) {
            copy.set(Slot(slot), *load);
        }
        copy.columns
    }

    /// By slot.
    pub fn of(&self, column: Column) -> &[f64] {
        let slots = self.0.len() / COLUMNS;
        &self.0[column as usize * slots..][..slots]
    }
}

/// A scheduler's copy of the table.
#[derive(Default)]
pub struct LoadCopy {
    rows: BySlot<Load>,
    /// Snapshots share these columns.
    pub columns: Arc<LoadColumns>,
    changes: usize,
}

impl LoadCopy {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    fn resize(&mut self, slots: usize) {
        self.rows.resize(slots, Load::default());
        Arc::make_mut(&mut self.columns).0.resize(slots * COLUMNS, 0.0);
    }

    pub fn get(&self, slot: Slot) -> Load {
        self.rows[slot]
    }

    /// Outside an update, only for a slot that has just changed in the table, which the next update will put right.
    pub fn set(&mut self, slot: Slot, load: Load) {
        let values: [f64; COLUMNS] = [
            load.in_flight.into(),
            load.prefill_tokens.as_f64(),
            load.active_tokens.as_f64(),
            load.sessions.into(),
            load.unheard_tokens.into(),
            load.prefill_rate,
            load.prefill_ms(),
            if load.prefill_tokens == Tokens::ZERO { f64::MIN } else { load.prefilling_since.as_ms() },
            load.resident_sessions.into(),
            load.resident_tokens.as_f64(),
            load.kv_capacity.as_f64(),
            load.leaving_tokens.as_f64(),
        ];
        self.rows[slot] = load;
        let cells = Arc::make_mut(&mut self.columns).0[slot.index()..].iter_mut().step_by(self.rows.len());
        for (cell, value) in cells.zip(values) {
            *cell = value;
        }
    }
}
