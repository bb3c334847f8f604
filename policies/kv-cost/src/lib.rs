//! Dynamo's cost function: the blocks that a worker would have to prefill, plus those it would hold.
//!
//! The cost has three terms, each counted in blocks, and is divided by the worker's weight:
//!
//! - `prefill`: the tokens that wait to be prefilled on the worker, plus this prompt.
//! - `decode`: the prompts of the worker's requests in flight, plus this prompt.
//! - `credit`: the tokens of this prompt that the worker has cached, × `overlap_score_credit`.
//!
//! | Branch            | Cost                              | Applies                                                  |
//! |-------------------|-----------------------------------|----------------------------------------------------------|
//! | `prefill_cost`    | max(0, prefill − credit) + decode | With `track_prefill_tokens`, outside the decode pool     |
//! | `decode_affinity` | max(0, decode − credit)           | Without it, outside the prefill pool, if there is credit |
//! | `decode_load`     | decode                            | Otherwise                                                |
//!
//! With a `temperature` above 0 the worker is drawn at random, with the odds
//! exp(−(cost − lowest cost) ÷ ((highest cost − lowest cost) × temperature)).

use pointsman_sdk::{Decision, Policy, Request, Workers, draw, in_range, least, per_weight};
use serde::Deserialize;

/// Only the scale of the annotations depends on this; the choice does not.
const BLOCK_TOKENS: f64 = 16.0;

#[derive(Debug, Deserialize)]
#[serde(default)]
struct KvCost {
    /// How many blocks of cost a cached block takes off. At 0 the cache is ignored.
    overlap_score_credit: f64,
    /// Whether prefill work counts.
    track_prefill_tokens: bool,
    /// At 0 the cheapest worker wins. The higher it is, the more often a costlier one is drawn.
    temperature: f64,
}

impl Default for KvCost {
    fn default() -> Self {
        Self { overlap_score_credit: 1.0, track_prefill_tokens: true, temperature: 0.0 }
    }
}

impl Policy for KvCost {
    fn check(&self) -> Result<(), String> {
        in_range("overlap_score_credit", self.overlap_score_credit, 0.0..=1e6)?;
        in_range("temperature", self.temperature, 0.0..=1e6)
    }

    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let (cost, branch) = self.cost(request.prompt_tokens(), workers);
        let cost = per_weight(cost, &workers.weights());
        workers.annotate("cost", &cost);
        let index = if self.temperature > 0.0 { draw(&softmax(&cost, self.temperature)) } else { least(&cost) };
        Decision::route(index, branch)
    }
}

impl KvCost {
    /// Each worker's cost in blocks, and the name of the formula.
    fn cost(&self, prompt: f64, workers: &Workers) -> (Vec<f64>, &'static str) {
        let decode = blocks(workers, "decode_blocks", workers.active_tokens(), |active| active + prompt);
        let credit =
            || blocks(workers, "credit_blocks", workers.cached_tokens(), |cached| cached * self.overlap_score_credit);
        let pool = workers.worker_type();

        // With no prefill to take it from, the credit comes off the blocks held.
        if pool != "prefill" && !self.track_prefill_tokens && self.overlap_score_credit > 0.0 {
            let cost = decode.iter().zip(credit()).map(|(decode, credit)| (decode - credit).max(0.0));
            return (cost.collect(), "decode_affinity");
        }
        if pool == "decode" || !self.track_prefill_tokens {
            return (decode, "decode_load");
        }
        let prefill = blocks(workers, "prefill_blocks", workers.prefill_tokens(), |queued| queued + prompt);
        let credit = credit();
        let cost = (0..decode.len()).map(|index| (prefill[index] - credit[index]).max(0.0) + decode[index]);
        (cost.collect(), "prefill_cost")
    }
}

/// One term of the cost, in blocks, annotated under `name`.
fn blocks(workers: &Workers, name: &str, column: Vec<f64>, tokens: impl Fn(f64) -> f64) -> Vec<f64> {
    let blocks: Vec<f64> = column.into_iter().map(|value| tokens(value) / BLOCK_TOKENS).collect();
    workers.annotate(name, &blocks);
    blocks
}

/// Odds that fall with cost. Costs are first scaled to 0..1, so a temperature means the same at any load.
fn softmax(cost: &[f64], temperature: f64) -> Vec<f64> {
    let min = cost.iter().copied().fold(f64::INFINITY, f64::min);
    let max = cost.iter().copied().fold(min, f64::max);
    let odds = |cost: f64| if cost > min { (-(cost - min) / (max - min) / temperature).exp() } else { 1.0 };
    cost.iter().copied().map(odds).collect()
}

pointsman_sdk::export!(KvCost);

#[cfg(test)]
mod tests;
