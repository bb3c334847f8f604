//! Gives each worker its turn, as often as its weight says.
//!
//! A counter would skip and repeat workers whenever the list changes, as it does for a retry. Instead
//! picture a clock on which a worker of weight 1 has a turn at 0, 1, 2, and one of weight 2 at 0, 0.5, 1.
//! Each request takes the next turn, so the last one taken is all there is to remember.

use std::collections::HashMap;

use pointsman_sdk::{Decision, Policy, Request, Workers, hash, per_weight};
use serde::Deserialize;

/// The most rotations remembered. Past this many, all rotations start again, which costs each at most one round.
const MAX_ROTATIONS: usize = 16_384;

#[derive(Default, Deserialize)]
struct RoundRobin {
    /// Each model and pool rotates by itself, so that one model's traffic cannot take another's turns.
    #[serde(skip)]
    last_turns: HashMap<u64, Turn>,
}

/// Turns are ordered by time, and then by worker id.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Turn {
    time: f64,
    id: u64,
}

impl Turn {
    /// The first turn after `self` of the worker `id`, which has a turn every `period`.
    fn next_of(self, id: u64, period: f64) -> Turn {
        // Rounding can put this estimate a round early, so up to three are tried.
        let round = (self.time / period).floor();
        let turn = |later: f64| Turn { time: (round + later) * period, id };
        [turn(0.0), turn(1.0)].into_iter().find(|&turn| turn > self).unwrap_or(turn(2.0))
    }
}

impl Policy for RoundRobin {
    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let rotation = hash((workers.worker_type() + &request.model().unwrap_or_default()).as_bytes());
        if self.last_turns.len() >= MAX_ROTATIONS && !self.last_turns.contains_key(&rotation) {
            self.last_turns.clear();
        }
        // Rotations start at different places, or every model's first request would meet on one worker.
        let last = self.last_turns.entry(rotation).or_insert(Turn { time: 0.0, id: rotation });

        let ids = workers.ids();
        let periods = per_weight(vec![1.0; ids.len()], &workers.weights());
        let turns: Vec<Turn> = ids.iter().zip(periods).map(|(&id, period)| last.next_of(id, period)).collect();
        workers.annotate("next_turn", &turns.iter().map(|turn| turn.time).collect::<Vec<_>>());

        let next = (1..turns.len()).fold(0, |next, index| if turns[index] < turns[next] { index } else { next });
        *last = turns[next];
        Decision::route(next, "next_turn")
    }
}

pointsman_sdk::export!(RoundRobin);

#[cfg(test)]
mod tests;
