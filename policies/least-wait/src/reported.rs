//! The cost of what only the engines know: requests that others sent, and KV memory that is full.
//!
//! Of the engine's gauges, `external` is the requests that others sent, `waiting` is the length of its queue, and
//! `usage` is its KV usage, from 0 to 1. An unknown gauge counts as 0.
//!
//! ```text
//! tight    = max(KV_TIGHT, lowest usage among the workers + KV_MARGIN)
//! fullness = clamp((usage − tight) ÷ KV_RAMP, from 0 to 1)
//! tokens   = (tokens_per_request × external + TOKENS_PER_WAITING × min(waiting, external)) ÷ weight
//!          + fullness × (FULL_TOKENS + FULL_WEIGHT × prompt)
//! ```

use std::iter::zip;

use pointsman_sdk::{Workers, fold, per_weight};

use crate::{larger, smaller};

/// A request that waits in the engine is ahead of this one, with its whole prompt still to do.
const TOKENS_PER_WAITING: f64 = 4000.0;
/// From this usage on a prompt may have to wait for memory. `KV_RAMP` further on, it surely does.
const KV_TIGHT: f64 = 0.9;
const KV_RAMP: f64 = 0.08;
/// Only usage this far above the emptiest worker's counts. When all are full, moving only loses caches.
const KV_MARGIN: f64 = 0.1;
/// The cost of waiting for memory to come free.
const FULL_TOKENS: f64 = 32_000.0;
/// The further cost of each prompt token: enough to outweigh a cached prefix, which a full engine evicts.
const FULL_WEIGHT: f64 = 6.0;

/// Each worker's cost in tokens. None when the engines report nothing that the gateway does not know.
pub fn tokens(workers: &Workers, weights: &[f64], prompt: f64, tokens_per_request: f64) -> Option<Vec<f64>> {
    if workers.highest_gauge("external") == 0.0 && workers.highest_gauge("kv-usage") <= KV_TIGHT {
        return None;
    }
    let (external, usage) = (workers.gauge("external", 0.0), workers.gauge("kv-usage", 0.0));
    let external_tokens = zip(workers.gauge("waiting", 0.0), &external)
        .map(|(waiting, &external)| tokens_per_request * external + TOKENS_PER_WAITING * smaller(waiting, external));
    let mut tokens = per_weight(external_tokens.collect(), weights);

    let tight = larger(KV_TIGHT, fold(&usage, 1.0, smaller) + KV_MARGIN);
    for (tokens, usage) in zip(&mut tokens, &usage) {
        let fullness = smaller(larger((usage - tight) / KV_RAMP, 0.0), 1.0);
        *tokens += fullness * (FULL_TOKENS + FULL_WEIGHT * prompt);
    }
    Some(tokens)
}
