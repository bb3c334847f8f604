//! Follows the longest cached prefix if it is long enough and its worker is not overloaded.
//! Any other request goes to the least loaded worker.

use pointsman_sdk::{Decision, LoadBound, Policy, Request, Workers, highest, in_range, least, least_among, per_weight};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(default)]
struct CacheAware {
    /// A cached prefix is followed when it is more than this fraction of the prompt.
    cache_threshold: f64,
    /// The worker that has the prefix is passed over when it has more than this many requests above the average...
    balance_abs_threshold: f64,
    /// ...and more than this many times the average.
    balance_rel_threshold: f64,
}

impl Default for CacheAware {
    fn default() -> Self {
        Self { cache_threshold: 0.3, balance_abs_threshold: 64.0, balance_rel_threshold: 1.5 }
    }
}

impl Policy for CacheAware {
    fn check(&self) -> Result<(), String> {
        in_range("cache_threshold", self.cache_threshold, 0.0..=1.0)?;
        in_range("balance_abs_threshold", self.balance_abs_threshold, 0.0..=1e12)?;
        in_range("balance_rel_threshold", self.balance_rel_threshold, 1.0..=1e9)
    }

    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let prompt = request.prompt_tokens().max(1.0);
        let matched: Vec<f64> = workers.cached_tokens().into_iter().map(|cached| cached / prompt).collect();
        let (in_flight, weights) = (workers.in_flight(), workers.weights());
        let load = per_weight(in_flight.clone(), &weights);
        workers.annotate("match_ratio", &matched);
        workers.annotate("load", &load);

        let longest = matched[highest(&matched)];
        if longest <= self.cache_threshold {
            return Decision::route(least(&load), "min_load_fallback");
        }
        let holder = least_among(&load, |index| matched[index] == longest);
        let bound = LoadBound::new(&in_flight, &weights, self.balance_rel_threshold, self.balance_abs_threshold);
        if in_flight[holder] > bound.limit(weights[holder]) {
            return Decision::route(least(&load), "spill");
        }
        Decision::route(holder, "tree_match")
    }
}

pointsman_sdk::export!(CacheAware);

#[cfg(test)]
mod tests;
