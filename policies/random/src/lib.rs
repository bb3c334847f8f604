//! Draws a worker at random, each as often as its weight says.

use pointsman_sdk::{Decision, Policy, Request, Workers, draw};
use serde::Deserialize;

#[derive(Deserialize)]
struct Random;

impl Policy for Random {
    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, _: &Request, workers: &Workers) -> Decision {
        let odds = workers.weights();
        workers.annotate("odds", &odds);
        Decision::route(draw(&odds), "random")
    }
}

pointsman_sdk::export!(Random);

#[cfg(test)]
mod tests;
