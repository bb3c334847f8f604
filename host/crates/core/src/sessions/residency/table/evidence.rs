//! Compares what each returning turn finds cached, by its reply or its engine's counters, with what it should have
//! found.

use pointsman_protocol::gauges::CacheHits;

use super::Residency;
use crate::request::turn::{Ending, Turn};
use crate::sessions::residency::evictions::{Comeback, Expected};
use crate::sessions::residency::session::Session;
use crate::types::{Slot, Time, Tokens};

/// A worker with this many times its capacity resident cannot have all of it in GPU memory, by any error of ours.
const OVERFULL: f64 = 1.5;
/// A shorter history is within the error of turning text into tokens.
const LEAST_HISTORY: u32 = 256;

impl Residency {
    /// Notes what a turn should cost the worker. `session` is the turn's session, if that was last served there.
    pub(super) fn expect(
        &mut self,
        turn: &Turn,
        session: Option<&Session>,
        slot: Slot,
        capacity: Tokens,
    ) -> Option<Comeback> {
        let cache = &mut self.caches[slot];
        let shared = cache.footprint.held_by_others(&turn.marks, session.map_or(&[], |session| session.part().marks));
        let known = if session.is_some() { turn.kept.max(shared) } else { shared };
        cache.counters.sent(turn.tokens.into(), turn.tokens.saturating_sub(known).into());

        let session = session?;
        if capacity == Tokens::ZERO || turn.kept < LEAST_HISTORY {
            return None;
        }
        let others = cache.footprint.tokens().as_f64() - f64::from(session.part().tokens);
        let entered_since = if session.stay.is_some() { 0 } else { cache.footprint.entered - session.left_at };
        let expected = match &session.stay {
            Some(stay) if stay.overflows == cache.overflows => Expected::Kept,
            _ if others >= OVERFULL * capacity.as_f64() || entered_since >= capacity.0 => Expected::Evicted,
            _ => Expected::Unsure,
        };

        let comeback = Comeback {
            model: turn.model,
            tokens: turn.kept.into(),
            share: f64::from(turn.kept) / f64::from(turn.tokens),
            expected,
            is_probe: cache.has_queue && others + f64::from(turn.tokens) > capacity.as_f64(),
        };
        cache.counters.began(&comeback);
        self.habits.entry(turn.model).or_default().evictions.began(&comeback);
        Some(comeback)
    }

    pub(super) fn judge(&mut self, turn: Comeback, slot: Slot, ending: Ending, now: Time) {
        let found = ending.cached_share.map(|cached| (f64::from(cached) / turn.share).min(1.0));
        let counters = &mut self.caches[slot].counters;
        if found.is_none() && !ending.was_refused && counters.defer(turn) {
            return;
        }
        counters.judged(&turn, found.unwrap_or(1.0));
        self.habits.entry(turn.model).or_default().evictions.ended(&turn, found, now);
    }

    /// For a prompt that is too short to be a turn.
    pub fn expect_short(&mut self, slot: Slot, prompt: Tokens, new: Tokens) {
        self.caches[slot].counters.sent(prompt.as_f64(), new.as_f64());
    }

    pub fn shows_restart(&self, slot: Slot, hits: CacheHits) -> bool {
        self.caches[slot].counters.shows_restart(hits)
    }

    pub fn note_queue(&mut self, slot: Slot, has_queue: bool) {
        self.caches[slot].has_queue = has_queue;
    }

    /// `active_tokens` are those of the worker's requests in flight.
    pub fn note_hits(&mut self, slot: Slot, hits: CacheHits, active_tokens: Tokens, now: Time) {
        for (turn, found) in self.caches[slot].counters.report(hits, active_tokens.as_f64()) {
            self.habits.entry(turn.model).or_default().evictions.ended(&turn, Some(found), now);
        }
    }

    /// Whether the model's sessions have been losing their histories even when they had room.
    pub fn is_holding_useless(&self, model: u64, now: Time) -> bool {
        self.habits.get(&model).is_some_and(|habits| habits.evictions.is_holding_useless(now))
    }
}
