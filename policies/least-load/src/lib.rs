//! Picks the worker with the fewest requests in flight for its weight.

use pointsman_sdk::{Decision, Policy, Request, Workers, least_loaded};
use serde::Deserialize;

#[derive(Deserialize)]
struct LeastLoad;

impl Policy for LeastLoad {
    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, _: &Request, workers: &Workers) -> Decision {
        Decision::route(least_loaded(workers), "least_load")
    }
}

pointsman_sdk::export!(LeastLoad);

#[cfg(test)]
mod tests;
