//! Keeps replicas that decide at the same instant from all choosing the same worker.
//!
//! Each replica measures how often the others' placements cross its own on the way. The workers are dealt out among the
//! replicas, and those of the others are shown as having that much more to prefill. Without bursts, that amount is
//! zero.

use std::sync::Arc;

use crate::cluster::accounting::LoadTable;
use crate::fleet::Worker;
use crate::types::Millis;

/// The weight of each placement that is heard, so that about the last 50 count.
const LEARNING: f64 = 0.02;
/// The mean is multiplied by this at each heartbeat, so that the end of all traffic is noticed.
const FADE: f64 = 0.95;
/// Ages are known to the millisecond, and do not include a message's way to the server.
const SLACK: Millis = Millis(1.0);
/// An older placement is history, or comes after an outage.
const MAX_AGE: Millis = Millis(250.0);

#[derive(Default)]
pub struct Contention {
    /// The mean over the others' placements: their uncached tokens if they crossed one of ours, else 0.
    tokens: f64,
}

impl Contention {
    /// `quiet` is the time since this replica's own last placement.
    pub fn heard(&mut self, uncached: f64, age: Millis, quiet: Millis) {
        if age < MAX_AGE {
            let crossed = if quiet < age + SLACK { uncached } else { 0.0 };
            self.tokens += LEARNING * (crossed - self.tokens);
        }
    }

    /// This replica is number `place` of `count`, in an order on which they all agree.
    pub fn deal(&mut self, workers: &[Arc<Worker>], place: usize, count: usize, loads: &mut LoadTable) {
        self.tokens *= FADE;
        let mut dealt: Vec<_> = workers.iter().map(|worker| (worker.spec.pool, worker.id, worker.slot())).collect();
        dealt.sort_unstable();
        for (turn, (.., slot)) in dealt.into_iter().enumerate() {
            loads.change(slot).unheard_tokens = if turn % count == place { 0 } else { self.tokens as u32 };
        }
    }
}
