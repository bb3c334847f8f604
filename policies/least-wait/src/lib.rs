//! Picks the worker where the request causes the least waiting, for itself and for other requests.
//!
//! The request's own wait is the worker's queue plus its prefill. The wait of other requests is counted in tokens. The
//! prefill rates that the gateway learns turn tokens into time, so the rule is the same on fast and slow engines.
//!
//! For each worker, `cached` is the tokens of the prompt that it has cached, `load` is its requests in flight ÷ its
//! weight, and `rate` is the tokens that it prefills in a millisecond. `most` and `fewest` are the highest and the
//! lowest `cached` among the workers. The lowest `cost` wins, and a tie is broken at random.
//!
//! ```text
//! ms_per_token = 1 ÷ clamp(mean of all rates, from rate ÷ RATE_NOISE to rate × RATE_NOISE)
//! crowding     = (load + 1) ÷ (mean of all loads + 1)
//!
//! prefill_ms   = ms_per_token × (prompt − cached)
//! others_ms    = ms_per_token × ( crowding × miss_weight × (most − cached)
//!                               + crowding × hot_weight × (most − fewest)
//!                               + tokens_per_request × load
//!                               − home_weight × (cached − fewest), on the worker that last served this session )
//!
//! cost         = queue_ms + prefill_ms + others_ms + engine_ms + unheard_ms + adapter_ms + penalty_ms
//! ```
//!
//! The last four terms are usually zero:
//!
//! - `engine_ms` is for load that only the engine knows of; see [`reported`].
//! - `unheard_ms` is for the tokens that other replicas may be sending to the worker right now.
//! - `adapter_ms` is for `adapter_tokens`, where the request's LoRA adapter is not loaded.
//! - `penalty_ms` is the sum of the filters' preferences.
//!
//! When even the best worker is busy, a long prompt is held, so that shorter ones can go first.
//! In the decode pool only the size of the batch matters; see [`decode_load`].

mod reported;

use std::iter::zip;

use pointsman_sdk::{Decision, Policy, Request, Workers, fold, in_range, least, per_weight};
use serde::Deserialize;

/// Learned rates within this factor of the mean differ by chance. Following them would send all long prompts to one
/// worker.
const RATE_NOISE: f64 = 1.25;

/// About one step of an engine's prefill. A shorter prompt or queue is not worth putting in order.
const CHUNK_TOKENS: f64 = 2048.0;
/// A shorter queue is not worth holding a request for, since waking and sending the request takes nearly as long.
const MIN_QUEUE_MS: f64 = 10.0;
/// The longest that a prompt is held, whatever `patience` says.
const MAX_HELD_MS: f64 = 30_000.0;
/// Past these counts, requests queue at the workers, since every held request is decided again and again.
const MAX_HELD_PER_WORKER: usize = 4;
const MAX_HELD: usize = 128;

#[derive(Deserialize)]
#[serde(default)]
struct LeastWait {
    /// A token computed here though another worker has it stalls this batch, and evicts what others need.
    miss_weight: f64,
    /// A popular prefix attracts more requests. This term grows with crowding, so the prefix is copied to idle workers.
    hot_weight: f64,
    /// A session's history is of no use to other sessions, so a copy on a second worker would be wasted.
    home_weight: f64,
    /// Decoding beside one more request costs about as much as prefilling this many tokens.
    tokens_per_request: f64,
    /// Loading a LoRA adapter costs about as much as prefilling this many tokens, and may push out another.
    adapter_tokens: f64,
    /// A prompt is held for at most this many times its own prefill, so that a long one never starves.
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

        let prompt = request.prompt_tokens();
        let home = workers.session_home();
        let cached = workers.cached_tokens();
        let rates = workers.prefill_rate();
        let queue_ms = workers.prefill_wait_ms();
        let weights = workers.weights();
        let load = per_weight(workers.in_flight(), &weights);
        let (mean_rate, mean_load) = (mean(&rates), mean(&load));
        let (fewest, most) = (fold(&cached, prompt, smaller), fold(&cached, 0.0, larger));

        // The loops over workers have no branches, so that the compiler does two workers in a step.
        let trusted_rate = |rate: f64| smaller(larger(mean_rate, rate / RATE_NOISE), rate * RATE_NOISE);
        let ms_per_token: Vec<f64> = rates.iter().map(|&rate| 1.0 / trusted_rate(rate)).collect();
        let prefill_ms: Vec<f64> = zip(&cached, &ms_per_token).map(|(cached, ms)| (prompt - cached) * ms).collect();

        let per_mean_load = 1.0 / (mean_load + 1.0);
        let others_tokens = zip(load, &cached).map(|(load, cached)| {
            let crowding = (load + 1.0) * per_mean_load;
            crowding * (miss_weight * (most - cached) + hot_weight * (most - fewest)) + tokens_per_request * load
        });
        let mut others_ms: Vec<f64> = zip(others_tokens, &ms_per_token).map(|(tokens, ms)| tokens * ms).collect();
        if let Some(home) = home.map(|home| home as usize) {
            others_ms[home] -= home_weight * (cached[home] - fewest) * ms_per_token[home];
        }

        let own_ms = zip(&queue_ms, &prefill_ms).map(|(queue, prefill)| queue + prefill);
        let mut cost: Vec<f64> = zip(own_ms, &others_ms).map(|(own, others)| own + others).collect();
        workers.annotate("queue_ms", &queue_ms);
        workers.annotate("prefill_ms", &prefill_ms);
        workers.annotate("others_ms", &others_ms);

        // The remaining terms are usually absent.
        let unheard = (workers.highest_gauge("unheard-tokens") > 0.0).then(|| workers.gauge("unheard-tokens", 0.0));
        let engine = reported::tokens(workers, &weights, prompt, tokens_per_request);
        for (name, tokens) in [("engine_ms", engine), ("unheard_ms", unheard), ("adapter_ms", adapter)] {
            let Some(tokens) = tokens else { continue };
            let term_ms: Vec<f64> = zip(&tokens, &ms_per_token).map(|(tokens, ms)| tokens * ms).collect();
            add(&mut cost, &term_ms);
            workers.annotate(name, &term_ms);
        }
        if let Some(penalty_ms) = workers.penalty_ms() {
            add(&mut cost, &penalty_ms);
            workers.annotate("penalty_ms", &penalty_ms);
        }
        workers.annotate("cost", &cost);

        let best = least(&cost);
        let first_rate = *self.first_rate.get_or_insert(mean_rate);
        let is_measured = mean_rate != first_rate;
        let is_busy = queue_ms[best] > MIN_QUEUE_MS.max(CHUNK_TOKENS / rates[best]);
        let is_long = prompt - cached[best] > CHUNK_TOKENS;
        if is_measured && is_busy && is_long && may_hold(request, cost.len(), patience * prefill_ms[best]) {
            // The gateway offers the lowest number first, so the shortest prefill gets the next free worker.
            return Decision::Hold(prefill_ms[best]);
        }
        Decision::route(best, "least_wait")
    }
}

impl LeastWait {
    /// For each worker, the cost in tokens of loading the request's adapter there.
    fn adapter_cost(&self, workers: &Workers) -> Vec<f64> {
        workers
            .adapter_loaded()
            .into_iter()
            .map(|is_loaded| if is_loaded { 0.0 } else { self.adapter_tokens })
            .collect()
    }
}

/// Each worker's requests in flight ÷ its weight. The engine's, the adapter's and the filters' costs are added as
/// further requests, at `tokens_per_request` each.
fn decode_load(workers: &Workers, adapter: Option<Vec<f64>>, tokens_per_request: f64) -> Vec<f64> {
    let weights = workers.weights();
    let mut load = per_weight(workers.in_flight(), &weights);
    for tokens in [reported::tokens(workers, &weights, 0.0, tokens_per_request), adapter].into_iter().flatten() {
        for (load, tokens) in zip(&mut load, tokens) {
            *load += tokens / tokens_per_request;
        }
    }
    if let Some(penalty_ms) = workers.penalty_ms() {
        let requests_per_ms = mean(&workers.prefill_rate()) / tokens_per_request;
        for (load, ms) in zip(&mut load, penalty_ms) {
            *load += ms * requests_per_ms;
        }
    }
    workers.annotate("load", &load);
    load
}

fn may_hold(request: &Request, worker_count: usize, longest_ms: f64) -> bool {
    worker_count > 1
        && request.can_hold()
        && request.held_ms() < MAX_HELD_MS.min(longest_ms)
        && (request.others_held() as usize) < MAX_HELD.min(MAX_HELD_PER_WORKER * worker_count)
        // Only streams show when a worker comes free. Holding on an estimate would leave it idle.
        && request.field("/stream").is_some_and(|stream| stream == "true")
}

fn add(totals: &mut [f64], terms: &[f64]) {
    for (total, term) in zip(totals, terms) {
        *total += term;
    }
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
