//! Picks the least product of prefill work and batch size.
//!
//! ```text
//! cost = max(1, queued + uncached prompt tokens) × (requests in flight + 1) ÷ weight
//! ```
//!
//! A sum of the two would need a coefficient tuned to the workload. In a product, such a coefficient changes no choice.

use pointsman_sdk::{Decision, Policy, Request, Workers, least, per_weight};
use serde::Deserialize;

#[derive(Deserialize)]
struct LMetric;

impl Policy for LMetric {
    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let prompt = request.prompt_tokens();
        let (queued, cached, in_flight) = (workers.prefill_tokens(), workers.cached_tokens(), workers.in_flight());
        let count = queued.len();

        // At least one token, or a fully cached prompt would cost nothing however large the batch.
        let work: Vec<f64> = (0..count).map(|i| (queued[i] + prompt - cached[i]).max(1.0)).collect();
        let cost = per_weight((0..count).map(|i| work[i] * (in_flight[i] + 1.0)).collect(), &workers.weights());

        workers.annotate("prefill_work", &work);
        workers.annotate("cost", &cost);
        Decision::route(least(&cost), "least_product")
    }
}

pointsman_sdk::export!(LMetric);

#[cfg(test)]
mod tests;
