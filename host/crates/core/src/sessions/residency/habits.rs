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

/// In tokens, since both the room that a session takes and the work that it saves go by its size.
struct Pauses {
    returned: [f64; STEPS],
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
        let (mut back, mut waited, mut best) = (0.0, 0.0, (0.0, 0.0));
        for (step, tokens) in self.returned.iter().enumerate().filter(|(_, tokens)| **tokens > 0.0) {
            let ms = ((step + 1) as f64 / STEPS_PER_DOUBLING).exp2();
            (back, waited) = (back + tokens, waited + tokens * ms);
            let gain = back * refill.0 - waited - (all - back) * ms;
            if gain > best.0 && back >= all * LEAST_RETURNING {
                best = (gain, ms);
            }
        }
        Millis(best.1)
    }
}

#[derive(Default)]
pub struct Habits {
    /// After a first turn, which may be a request that stands alone, and after later ones.
    pauses: [Pauses; 2],
    /// The time that its workers take to prefill their whole cache.
    refill: Millis,
    pub evictions: Evictions,
}

impl Habits {
    /// How long a session stays resident after that many turns.
    pub fn window(&self, turns: u32, now: Time) -> Millis {
        if self.evictions.is_holding_useless(now) {
            return Millis::ZERO;
        }
        let [first, later] = self.pauses.each_ref().map(|it| it.window);
        if turns > 1 { first.max(later) } else { first }
    }

    pub fn turn_ended(&mut self, turns: u32, tokens: u32, refill: Millis) {
        self.refill = if self.refill == Millis::ZERO { refill } else { self.refill * 0.9 + refill * 0.1 };
        let pauses = &mut self.pauses[usize::from(turns > 1)];
        (pauses.ended, pauses.turns) = (pauses.ended + f64::from(tokens), pauses.turns.wrapping_add(1));
        if pauses.turns.is_multiple_of(TURNS_PER_HALVING) {
            pauses.returned.iter_mut().chain([&mut pauses.ended]).for_each(|count| *count /= 2.0);
        }
        if pauses.turns.is_multiple_of(TURNS_PER_UPDATE) {
            pauses.window = pauses.best_window(self.refill);
        }
    }

    pub fn came_back(&mut self, turns: u32, tokens: u32, pause: Millis) {
        let pauses = &mut self.pauses[usize::from(turns > 1)];
        pauses.returned[((pause.0.log2() * STEPS_PER_DOUBLING) as usize).min(STEPS - 1)] += f64::from(tokens);
        if pauses.turns < TURNS_PER_HALVING {
            pauses.window = pauses.best_window(self.refill);
        }
    }

    pub fn refill(&self) -> Millis {
        self.refill
    }
}
