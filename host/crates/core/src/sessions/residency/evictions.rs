//! What one model's engines are seen to do with sessions' histories, and so whether holding sessions can gain anything.
//!
//! Holding gains nothing if the engines keep histories that our count says they have no room for, as when they offload
//! them. Nor does it if they lose histories that did have room, as when they have no prefix cache or others fill it.

use crate::types::{Millis, Time};

/// A turn that finds less than this share of its history cached has been evicted.
const KEPT_SHARE: f64 = 0.75;
/// The least weight of one turn in a mean.
const STEP: f64 = 1.0 / 8.0;
/// Until so many turns have shown whether a full worker evicts, the question is open.
const ENOUGH_TURNS: u32 = 4;
/// While the question is open and so many turns are finding out behind an engine's queue, others may as well wait for
/// the answer.
const ENOUGH_PROBES: u32 = 2;
/// Holding stops when so many turns in a row had room and found less than [`USELESS_SHARE`] of their history.
const USELESS_TURNS: u32 = 8;
const USELESS_SHARE: f64 = 0.25;
/// Holding that has stopped is tried again after this long.
const TRY_AGAIN: Millis = Millis(600_000.0);

/// What our count says of a history when its session comes back to it.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    /// The history has had room all along.
    Kept,
    Unsure,
    /// The worker has had far more to keep than fits.
    Evicted,
}

/// A turn that has gone back to its worker, and will show what became of its history.
#[derive(Clone, Copy)]
pub struct Comeback {
    pub model: u64,
    /// The tokens of that history, and their share of the prompt.
    pub tokens: f64,
    pub share: f64,
    pub expected: Expected,
    /// The turn had no room, and its engine had a queue.
    pub is_probe: bool,
}

#[derive(Default)]
pub struct Evictions {
    /// None until a reply or an engine reports cached tokens.
    share: Option<f64>,
    turns: u32,
    probes: u32,
    useless_turns: u32,
    useless_until: Time,
}

impl Evictions {
    /// Of the turns that found out whether a full worker keeps a session, the share that found it gone.
    pub fn share(&self) -> Option<f64> {
        let is_open = self.turns < ENOUGH_TURNS && self.probes >= ENOUGH_PROBES;
        self.share.map(|share| if is_open { share.max(0.5) } else { share })
    }

    pub fn is_holding_useless(&self, now: Time) -> bool {
        now < self.useless_until
    }

    /// Cached tokens are being reported, so evictions would be seen.
    pub fn can_be_seen(&mut self) {
        self.share.get_or_insert(0.0);
    }

    pub fn began(&mut self, turn: &Comeback) {
        self.probes += u32::from(turn.is_probe);
    }

    /// `found` is the share of its history that the turn found cached, if that is known.
    pub fn ended(&mut self, turn: &Comeback, found: Option<f64>, now: Time) {
        self.probes = self.probes.saturating_sub(turn.is_probe.into());
        let Some(found) = found else { return };
        let was_evicted = found < KEPT_SHARE;
        if turn.expected == Expected::Kept {
            self.useless_turns = if found < USELESS_SHARE { self.useless_turns + 1 } else { 0 };
            if self.useless_turns >= USELESS_TURNS {
                self.useless_until = now + TRY_AGAIN;
                self.useless_turns = 0;
            }
        } else if was_evicted || turn.expected == Expected::Evicted {
            self.turns = self.turns.saturating_add(1);
            let step = STEP.max(1.0 / (f64::from(self.turns) + 5.0));
            let share = self.share.get_or_insert(0.0);
            *share += (f64::from(u8::from(was_evicted)) - *share) * step;
        }
    }
}
