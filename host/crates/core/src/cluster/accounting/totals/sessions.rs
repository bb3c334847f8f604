//! Changes the session tables, and keeps the workers' loads in step with them.

use pointsman_protocol::prompt::Blocks;

use super::Accounting;
use crate::cache::Fork;
use crate::cluster::accounting::load::Load;
use crate::fleet::Candidates;
use crate::request::turn::{Ending, Turn};
use crate::sessions::Sessions;
use crate::sessions::residency::{Owner, Residency};
use crate::types::{Millis, Slot, Time, Tokens};

impl Accounting {
    /// The worker's cache is empty. Every table that knows what it holds hears that here.
    pub fn reset_cache(&mut self, slot: Slot) {
        self.index.forget(slot);
        self.events.doubt(slot);
        self.reset_residency(slot);
    }

    pub(super) fn reset_residency(&mut self, slot: Slot) {
        self.change_residency(|residency| residency.reset(slot));
        self.releases += 1;
    }

    pub fn sessions(&self) -> &Sessions {
        &self.sessions
    }

    pub fn change_sessions(&mut self, change: impl FnOnce(&mut Sessions)) {
        change(&mut self.sessions);
        for (slot, count) in self.sessions.take_changes() {
            self.loads.change(slot).sessions = count;
        }
    }

    pub fn residency(&self) -> &Residency {
        &self.residency
    }

    pub fn change_residency<T>(&mut self, change: impl FnOnce(&mut Residency) -> T) -> T {
        let result = change(&mut self.residency);
        self.publish_residency();
        result
    }

    fn publish_residency(&mut self) {
        for (slot, resident) in self.residency.take_changes() {
            let load = self.loads.change(slot);
            load.resident_sessions = resident.sessions;
            load.resident_tokens = resident.tokens;
            load.leaving_tokens = resident.leaving_tokens;
        }
    }

    /// Finds the session that a turn continues. One that opens a conversation continues none.
    pub fn recognise(&mut self, turn: &mut Turn, blocks: &Blocks, fork: Option<Fork>, is_opening: bool, now: Time) {
        self.residency.recognise(turn, blocks, fork, is_opening, now);
    }

    /// For each candidate, the resident tokens that must make way for the turn. None if all are 0.
    pub fn yielding_tokens(&self, turn: &Turn, candidates: &Candidates) -> Option<Vec<f64>> {
        let yielding = |&slot: &Slot| self.residency.yielding(turn, slot, self.loads.all()[slot].kv_capacity);
        let tokens: Vec<_> = candidates.slots.iter().map(yielding).collect();
        tokens.iter().any(|tokens| *tokens > 0.0).then_some(tokens)
    }

    pub fn begin_turn(&mut self, owner: Owner, turn: &Turn, slot: Slot, sent: Time) {
        let Load { kv_capacity, leaving_tokens, .. } = self.loads.all()[slot];
        self.change_residency(|residency| residency.begin(owner, turn, slot, kv_capacity, sent));
        self.releases += u64::from(self.loads.all()[slot].leaving_tokens < leaving_tokens);
    }

    pub fn end_turn(&mut self, owner: Owner, ending: Ending, at: Time) {
        let refill = |slot| {
            let Load { kv_capacity, prefill_rate, .. } = self.loads.all()[slot];
            let capacity = if kv_capacity > Tokens::ZERO { kv_capacity.as_f64() } else { self.index.capacity(slot) };
            Millis(capacity / prefill_rate)
        };
        self.residency.end(owner, ending, refill, at);
        self.publish_residency();
        self.releases += 1;
    }

    /// The client has ended the session with this hash of a name.
    pub fn finish_session(&mut self, name: u64) {
        self.change_sessions(|sessions| sessions.finish(name));
        self.change_residency(|residency| residency.finish(name));
        self.releases += 1;
    }
}
