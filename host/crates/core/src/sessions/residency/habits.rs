//! What is learned of one model's sessions: how long they pause, and so how long they stay resident.

use super::evictions::Evictions;
use crate::types::{Millis, Time};

/// Pauses are counted in steps of 9%, from a millisecond to over two hours.
const STEPS_PER_DOUBLING: f64 = 8.0;
const STEPS: usize = 184;
/// The counts are halved after so many turns, so about twice as many matter.
const TURNS_PER_HALVING: u32 = 512;
/// Once there is that much to go on, the window is worked out only at every so many turns.
const TURNS_PER_UPDATE: u32 = 32;
/// Where fewer sessions than this come back, those that do are chance.
const LEAST_RETURNING: f64 = 1.0 / 3.0;

/// The pauses that follow turns. They are counted in tokens, since both the room that a session takes and the work
/// that it saves go by its size.
struct Pauses {
    /// The sessions that came back, by the length of their pause.
    returned: [f64; STEPS],
    /// The turns that ended, whether or not their sessions came back.
    ended: f64,
    turns: u32,
    window: Millis,
}

impl Default for Pauses {
    fn default() -> Self {
        Self { returned: [0.0; STEPS], ended: 0.0, turns: 0, window: Millis::ZERO }
    }
}

impl Pauses {
    /// The wait for a session that pays best. A session that comes back within it saves its prefill. Waiting costs its
    /// share of the cache for that time, and a whole cache for the time `refill` is worth one prefill of all of it.
    fn best_window(&self, refill: Millis) -> Millis {
        let all = self.ended.max(self.returned.iter().sum());
        let mut back = 0.0;
        let mut waited = 0.0;
        let mut best_gain = 0.0;
        let mut best_window = Millis::ZERO;
        for (step, tokens) in self.returned.iter().enumerate().filter(|(_, tokens)| **tokens > 0.0) {
            let ms = ((step + 1) as f64 / STEPS_PER_DOUBLING).exp2();
            back += tokens;
            waited += tokens * ms;
            let gain = back * refill.0 - waited - (all - back) * ms;
            if gain > best_gain && back >= all * LEAST_RETURNING {
                best_gain = gain;
                best_window = Millis(ms);
            }
        }
        best_window
    }

    fn halve(&mut self) {
        for tokens in &mut self.returned {
            *tokens /= 2.0;
        }
        self.ended /= 2.0;
    }
}

#[derive(Default)]
pub struct Habits {
    /// Kept apart, since a first turn may be a request that stands alone.
    after_first_turn: Pauses,
    after_later_turns: Pauses,
    /// The time that the model's workers take to prefill their whole cache.
    refill: Millis,
    pub evictions: Evictions,
}

impl Habits {
    /// How long a session stays resident after that many turns.
    pub fn window(&self, turns: u32, now: Time) -> Millis {
        if self.evictions.is_holding_useless(now) {
            return Millis::ZERO;
        }
        let first = self.after_first_turn.window;
        if turns > 1 { first.max(self.after_later_turns.window) } else { first }
    }

    fn pauses_after(&mut self, turns: u32) -> &mut Pauses {
        if turns > 1 { &mut self.after_later_turns } else { &mut self.after_first_turn }
    }

    pub fn turn_ended(&mut self, turns: u32, tokens: u32, refill: Millis) {
        self.refill = if self.refill == Millis::ZERO { refill } else { self.refill * 0.9 + refill * 0.1 };

        let refill = self.refill;
        let pauses = self.pauses_after(turns);
        pauses.ended += f64::from(tokens);
        pauses.turns = pauses.turns.wrapping_add(1);
        if pauses.turns.is_multiple_of(TURNS_PER_HALVING) {
            pauses.halve();
        }
        if pauses.turns.is_multiple_of(TURNS_PER_UPDATE) {
            pauses.window = pauses.best_window(refill);
        }
    }

    pub fn came_back(&mut self, turns: u32, tokens: u32, pause: Millis) {
        let refill = self.refill;
        let pauses = self.pauses_after(turns);
        let step = (pause.0.log2() * STEPS_PER_DOUBLING) as usize;
        pauses.returned[step.min(STEPS - 1)] += f64::from(tokens);
        if pauses.turns < TURNS_PER_HALVING {
            pauses.window = pauses.best_window(refill);
        }
    }

    pub fn refill(&self) -> Millis {
        self.refill
    }
}
