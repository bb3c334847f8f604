//! Picks the worker where the request adds the least waiting, its own and that of others.
//!
//! Every term is in milliseconds, from prefill rates that the gateway learns, so there is nothing to tune.

use pointsman_sdk::{Decision, Policy, Request, Workers, least, least_loaded, per_weight};
use serde::Deserialize;

/// A prefill delays this request, and also those that queue behind it or decode beside it.
const PREFILL_MULTIPLIER: f64 = 3.0;
/// What each request in flight costs a newcomer, by making the batch larger.
const MS_PER_REQUEST: f64 = 10.0;

#[derive(Deserialize)]
struct LeastWait;

impl Policy for LeastWait {
    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        // Another worker has done the prefill, so only the batch is left to compare.
        if workers.worker_type() == "decode" {
            return Decision::route(least_loaded(workers), "decode_load");
        }
        let prompt = request.prompt_tokens();
        let (cached, rate) = (workers.cached_tokens(), workers.prefill_rate());
        let each = 0..cached.len();

        let queue_ms = workers.prefill_wait_ms();
        let prefill_ms: Vec<f64> = each.clone().map(|i| (prompt - cached[i]) / rate[i]).collect();
        let load = per_weight(workers.in_flight(), &workers.weights());
        let cost: Vec<f64> =
            each.map(|i| queue_ms[i] + PREFILL_MULTIPLIER * prefill_ms[i] + MS_PER_REQUEST * load[i]).collect();

        workers.annotate("queue_ms", &queue_ms);
        workers.annotate("prefill_ms", &prefill_ms);
        workers.annotate("cost", &cost);
        Decision::route(least(&cost), "least_wait")
    }
}

pointsman_sdk::export!(LeastWait);

#[cfg(test)]
mod tests;
