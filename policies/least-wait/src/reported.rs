//! The cost of what only the engines know: requests that others sent, and KV memory that is full.

use pointsman_sdk::{Workers, fold, per_weight};

use crate::{larger, smaller};

/// A request that waits in the engine is ahead of this one, with its whole prompt still to do.
const TOKENS_PER_WAITING: f64 = 4000.0;
/// From this usage on a prompt may have to wait for memory. `KV_RAMP` further on, it surely does.
const KV_TIGHT: f64 = 0.9;
const KV_RAMP: f64 = 0.08;
/// Only usage this far above the emptiest worker's counts. When all are full, moving only loses caches.
const KV_MARGIN: f64 = 0.1;
/// The wait for memory to come free,
const FULL_TOKENS: f64 = 32_000.0;
/// and more for each token that needs it: enough to outweigh a cached prefix, which full memory evicts.
const FULL_WEIGHT: f64 = 6.0;

/// In tokens, for each worker. None when the engines report nothing that the gateway does not know.
pub fn tokens(workers: &Workers, weights: &[f64], prompt: f64, tokens_per_request: f64) -> Option<Vec<f64>> {
    if workers.highest_gauge("external") == 0.0 && workers.highest_gauge("kv-usage") <= KV_TIGHT {
        return None;
    }
    let (external, usage) = (workers.gauge("external", 0.0), workers.gauge("kv-usage", 0.0));
    let mut tokens = workers.gauge("waiting", 0.0);
    for (waiting, &external) in tokens.iter_mut().zip(&external) {
        *waiting = tokens_per_request * external + TOKENS_PER_WAITING * smaller(*waiting, external);
    }
    let mut tokens = per_weight(tokens, weights);
    let tight = larger(KV_TIGHT, fold(&usage, 1.0, smaller) + KV_MARGIN);
    for (tokens, usage) in tokens.iter_mut().zip(&usage) {
        *tokens += smaller(larger((usage - tight) / KV_RAMP, 0.0), 1.0) * (FULL_TOKENS + FULL_WEIGHT * prompt);
    }
    Some(tokens)
}
