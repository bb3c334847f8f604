//! Sends prompts that begin alike to the same worker, unless that worker is overloaded.
//!
//! The start of the prompt is hashed to a key, and each key ranks the workers in an order of its own.
//! The request goes to the first worker in that order whose load is within bounds. Nothing is
//! remembered, so replicas of the gateway agree without talking.

use pointsman_sdk::{Decision, LoadBound, Policy, Request, Workers};
use pointsman_sdk::{first_choice, in_range, least_loaded, prompt_key};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(default)]
struct PrefixHash {
    /// How much of the prompt makes the key: this many tokens, or four times as many characters.
    prefix_token_count: u32,
    /// A worker is passed over when it has more than this many times the average load...
    load_factor: f64,
    /// ...and more than this many requests above the average.
    balance_abs_threshold: f64,
}

impl Default for PrefixHash {
    fn default() -> Self {
        Self { prefix_token_count: 256, load_factor: 1.25, balance_abs_threshold: 10.0 }
    }
}

impl Policy for PrefixHash {
    fn check(&self) -> Result<(), String> {
        in_range("prefix_token_count", self.prefix_token_count, 1.0..=1e6)?;
        in_range("load_factor", self.load_factor, 1.0..=1e9)?;
        in_range("balance_abs_threshold", self.balance_abs_threshold, 0.0..=1e12)
    }

    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let Some(key) = prompt_key(request, self.prefix_token_count) else {
            return Decision::route(least_loaded(workers), "no_routing_key");
        };
        let (ids, mut weights, in_flight) = (workers.ids(), workers.weights(), workers.in_flight());
        let bound = LoadBound::new(&in_flight, &weights, self.load_factor, self.balance_abs_threshold);
        let home = first_choice(key, &ids, &weights);
        if in_flight[home] <= bound.limit(weights[home]) {
            return Decision::route(home, "ring_hit");
        }

        // The key's next choice, rather than the least loaded worker, so that a hot prefix warms few caches.
        let limits: Vec<f64> = weights.iter().map(|&weight| bound.limit(weight)).collect();
        workers.annotate("load_limit", &limits);
        for (index, weight) in weights.iter_mut().enumerate() {
            if in_flight[index] > limits[index] {
                *weight = 0.0;
            }
        }
        Decision::route(first_choice(key, &ids, &weights), "load_balance_walk")
    }
}

pointsman_sdk::export!(PrefixHash);

#[cfg(test)]
mod tests;
