//! Draws two workers at random and picks the less loaded.
//!
//! That balances nearly as well as comparing them all, and gateways that cannot see each other's
//! requests do not all rush to the one worker that looks idle.

use pointsman_sdk::{Decision, Policy, Request, Workers, draw, per_weight};
use serde::Deserialize;

#[derive(Deserialize)]
struct PowerOfTwo;

impl Policy for PowerOfTwo {
    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, _: &Request, workers: &Workers) -> Decision {
        let mut odds = workers.weights();
        if odds.len() == 1 {
            return Decision::route(0, "only_worker");
        }
        let load = per_weight(workers.in_flight(), &odds);
        let first = draw(&odds);
        odds[first] = 0.0;
        let second = draw(&odds);

        let mut drawn = vec![0.0; odds.len()];
        (drawn[first], drawn[second]) = (1.0, 1.0);
        workers.annotate("drawn", &drawn);
        workers.annotate("load", &load);
        Decision::route(if load[second] < load[first] { second } else { first }, "better_of_two")
    }
}

pointsman_sdk::export!(PowerOfTwo);

#[cfg(test)]
mod tests;
