//! Picks the worker where the request adds the least waiting, its own and that of others.
//!
//! Its own is the worker's queue plus its prefill. That of others is counted in tokens, and turned into
//! time by the prefill rates that the gateway learns, so the rule is the same on fast and slow engines.
//! When even the best worker is busy, a long prompt is held, so that shorter ones can go first.

mod reported;

use pointsman_sdk::{Decision, Policy, Request, Workers, fold, in_range, least, per_weight};
use serde::Deserialize;

/// Learned rates this close to the mean differ by chance, and following them would herd long prompts.
const RATE_NOISE: f64 = 1.25;

/// About one step of an engine's prefill. A shorter prompt or queue is not worth putting in order.
const CHUNK_TOKENS: f64 = 2048.0;
/// Nor is a wait that is little more than the time to wake a request and send it.
const LEAST_WAIT_MS: f64 = 10.0;
/// Whatever its patience, a prompt yields for at most this long.
const MAX_HELD_MS: f64 = 30_000.0;
/// Past these, requests queue at the workers, since every held one is decided again and again.
const MAX_HELD_PER_WORKER: usize = 4;
const MAX_HELD: usize = 128;

#[derive(Deserialize)]
#[serde(default)]
struct LeastWait {
    /// A token computed here though another worker has it stalls this batch, and evicts what others need.
    miss_weight: f64,
    /// A prefix draws more of its kind, so on a crowded worker it is worth less. This spreads a hot one.
    hot_weight: f64,
    /// What a session has at home is its own, and a copy elsewhere would serve nobody else.
    home_weight: f64,
    /// Decoding beside one more request costs about as much as prefilling this many tokens.
    tokens_per_request: f64,
    /// Loading a LoRA adapter costs about as much as prefilling this many tokens, and may push out another.
    adapter_tokens: f64,
    /// A prompt yields for at most this many times its own prefill, so that a long one never starves.
    patience: f64,
    /// The first mean rate seen. Until replies move it, rates and waits may be mere guesses.
    #[serde(skip)]
    first_rate: Option<f64>,
}

impl Default for LeastWait {
    fn default() -> Self {
        Self {
            miss_weight: 4.0,
            hot_weight: 1.5,
            home_weight: 4.0,
            tokens_per_request: 1000.0,
            adapter_tokens: 4000.0,
            patience: 10.0,
            first_rate: None,
        }
    }
}

impl Policy for LeastWait {
    fn check(&self) -> Result<(), String> {
        in_range("miss_weight", self.miss_weight, 0.0..=1e6)?;
        in_range("hot_weight", self.hot_weight, 0.0..=1e6)?;
        in_range("home_weight", self.home_weight, 0.0..=1e6)?;
        in_range("tokens_per_request", self.tokens_per_request, 1.0..=1e9)?;
        in_range("adapter_tokens", self.adapter_tokens, 0.0..=1e9)?;
        in_range("patience", self.patience, 0.0..=1e6)
    }

    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let Self { miss_weight, hot_weight, home_weight, tokens_per_request, patience, .. } = *self;
        let adapter = request.adapter().map(|_| self.adapter_cost(workers));
        // Another worker has done the prefill, so only the batch is left to compare.
        if workers.worker_type() == "decode" {
            return Decision::route(least(&decode_load(workers, adapter, tokens_per_request)), "decode_load");
        }
        let (prompt, home) = (request.prompt_tokens(), workers.session_home());
        let (cached, rates, queue_ms) = (workers.cached_tokens(), workers.prefill_rate(), workers.prefill_wait_ms());
        let weights = workers.weights();
        let load = per_weight(workers.in_flight(), &weights);
        let (mean_rate, mean_load) = (mean(&rates), mean(&load));
        let (fewest, most) = (fold(&cached, prompt, smaller), fold(&cached, 0.0, larger));

        let ms_per_token = |rate: f64| 1.0 / smaller(larger(mean_rate, rate / RATE_NOISE), rate * RATE_NOISE);
        // Each of these loops is without branches, so that the compiler does two workers in a step.
        let per_token: Vec<f64> = rates.iter().map(|&rate| ms_per_token(rate)).collect();
        let prefill_ms: Vec<f64> = cached.iter().zip(&per_token).map(|(cached, ms)| (prompt - cached) * ms).collect();
        let (mut others_ms, per_mean_load) = (load, 1.0 / (mean_load + 1.0));
        for ((load, cached), ms) in others_ms.iter_mut().zip(&cached).zip(&per_token) {
            let crowding = (*load + 1.0) * per_mean_load;
            let cache = crowding * (miss_weight * (most - cached) + hot_weight * (most - fewest));
            *load = (cache + tokens_per_request * *load) * ms;
        }
        if let Some(home) = home.map(|home| home as usize) {
            others_ms[home] -= home_weight * (cached[home] - fewest) * per_token[home];
        }
        let mut cost: Vec<f64> =
            queue_ms.iter().zip(&prefill_ms).zip(&others_ms).map(|((a, b), c)| a + b + c).collect();
        workers.annotate("queue_ms", &queue_ms);
        workers.annotate("prefill_ms", &prefill_ms);
        workers.annotate("others_ms", &others_ms);
        // All three are usually absent.
        let unheard = (workers.highest_gauge("unheard-tokens") > 0.0).then(|| workers.gauge("unheard-tokens", 0.0));
        let engine = reported::tokens(workers, &weights, prompt, tokens_per_request);
        for (name, tokens) in [("engine_ms", engine), ("unheard_ms", unheard), ("adapter_ms", adapter)] {
            let Some(tokens) = tokens else { continue };
            let ms: Vec<f64> = tokens.iter().zip(&per_token).map(|(tokens, ms)| tokens * ms).collect();
            cost.iter_mut().zip(&ms).for_each(|(cost, ms)| *cost += ms);
            workers.annotate(name, &ms);
        }
        if let Some(penalty_ms) = workers.penalty_ms() {
            cost.iter_mut().zip(&penalty_ms).for_each(|(cost, ms)| *cost += ms);
            workers.annotate("penalty_ms", &penalty_ms);
        }
        workers.annotate("cost", &cost);

        let best = least(&cost);
        let is_measured = *self.first_rate.get_or_insert(mean_rate) != mean_rate;
        let is_busy = queue_ms[best] > LEAST_WAIT_MS.max(CHUNK_TOKENS / rates[best]);
        let is_long = prompt - cached[best] > CHUNK_TOKENS;
        if is_measured && is_busy && is_long && may_hold(request, cost.len(), patience * prefill_ms[best]) {
            return Decision::Hold(prefill_ms[best]);
        }
        Decision::route(best, "least_wait")
    }
}

impl LeastWait {
    /// In tokens, for each worker.
    fn adapter_cost(&self, workers: &Workers) -> Vec<f64> {
        workers
            .adapter_loaded()
            .into_iter()
            .map(|is_loaded| if is_loaded { 0.0 } else { self.adapter_tokens })
            .collect()
    }
}

/// Requests for each unit of weight, with all other costs counted as so many more.
fn decode_load(workers: &Workers, adapter: Option<Vec<f64>>, tokens_per_request: f64) -> Vec<f64> {
    let weights = workers.weights();
    let mut load = per_weight(workers.in_flight(), &weights);
    for tokens in [reported::tokens(workers, &weights, 0.0, tokens_per_request), adapter].into_iter().flatten() {
        load.iter_mut().zip(tokens).for_each(|(load, tokens)| *load += tokens / tokens_per_request);
    }
    if let Some(penalty_ms) = workers.penalty_ms() {
        let requests_per_ms = mean(&workers.prefill_rate()) / tokens_per_request;
        load.iter_mut().zip(penalty_ms).for_each(|(load, ms)| *load += ms * requests_per_ms);
    }
    workers.annotate("load", &load);
    load
}

fn may_hold(request: &Request, workers: usize, longest_ms: f64) -> bool {
    workers > 1
        && request.can_hold()
        && request.held_ms() < MAX_HELD_MS.min(longest_ms)
        && (request.others_held() as usize) < MAX_HELD.min(MAX_HELD_PER_WORKER * workers)
        // Only streams show when a worker comes free. Holding on an estimate would leave it idle.
        && request.field("/stream").is_some_and(|stream| stream == "true")
}

fn mean(values: &[f64]) -> f64 {
    fold(values, 0.0, |a, b| a + b) / values.len() as f64
}

/// In WebAssembly, `f64::min` and `f64::max` are calls, which would be most of the loops above.
fn smaller(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

fn larger(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

pointsman_sdk::export!(LeastWait);

#[cfg(test)]
mod tests;
