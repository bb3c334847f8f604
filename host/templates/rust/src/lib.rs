//! Routes to the worker with the least work for its weight.

use pointsman_sdk::{Decision, Policy, Request, Workers, in_range, least, per_weight};
use serde::Deserialize;

/// The fields are the operator's settings.
#[derive(Deserialize)]
#[serde(default)]
struct LeastWork {
    /// The price of a request in flight, in tokens.
    request_tokens: f64,
    /// The URL of a worker to drain.
    avoid: Option<String>,
}

impl Default for LeastWork {
    fn default() -> Self {
        Self { request_tokens: 500.0, avoid: None }
    }
}

impl Policy for LeastWork {
    fn check(&self) -> Result<(), String> {
        in_range("request_tokens", self.request_tokens, 0.0..=1e9)
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let prompt = request.prompt_tokens();
        let queued = workers.prefill_tokens();
        let cached = workers.cached_tokens();
        let in_flight = workers.in_flight();

        let work = (0..queued.len()).map(|i| queued[i] + prompt - cached[i] + self.request_tokens * in_flight[i]);
        let mut cost = per_weight(work.collect(), &workers.weights());

        if self.avoid.is_some() {
            for (cost, url) in cost.iter_mut().zip(workers.label("url")) {
                if url == self.avoid {
                    *cost += 1e15;
                }
            }
        }

        workers.annotate("cost", &cost);
        Decision::route(least(&cost), "least_work")
    }
}

pointsman_sdk::export!(LeastWork);

#[cfg(test)]
mod tests {
    use pointsman_sdk::testing::{assert_always_routes, routed};

    use super::*;

    #[test]
    fn always_routes() {
        assert_always_routes(&mut LeastWork::default());
    }

    #[test]
    fn a_cached_prompt_outweighs_a_little_load() {
        let request = Request::default().with_prompt_tokens(4000);
        let workers = Workers::new(2).with_in_flight([0, 2]).with_cached_tokens([0, 3000]);
        assert_eq!(routed(&mut LeastWork::default(), &request, &workers), 1);
    }

    #[test]
    fn an_avoided_worker_is_passed_over() {
        let mut policy: LeastWork = pointsman_sdk::configure(r#"{"avoid": "http://a"}"#).unwrap();
        let workers = Workers::new(2).with_in_flight([0, 9]).with_label("url", [Some("http://a"), Some("http://b")]);
        assert_eq!(routed(&mut policy, &Request::default(), &workers), 1);
    }
}
