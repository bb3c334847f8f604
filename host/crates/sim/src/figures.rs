//! What became of each request, and what that sums up to.

use serde::Serialize;

use crate::engine::EngineModel;
use crate::memory::KvMemory;
use crate::trace::Row;

#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub arrived_ms: f64,
    /// None if the request was refused.
    pub served: Option<Served>,
}

/// Times count from the request's arrival. A real reply may not show the first token, or the cached tokens.
#[derive(Clone, Copy)]
pub struct Served {
    pub worker: u32,
    pub cached_tokens: Option<u32>,
    /// Fewer than its row has, if a rule has capped them.
    pub output_tokens: u32,
    pub ttft_ms: Option<f64>,
    pub total_ms: f64,
}

/// Sums up the requests that were served. What is not known is NaN, and in JSON null.
#[derive(Clone, Serialize)]
pub struct Figures {
    /// The share of prompt tokens that came from a cache.
    pub hit_rate: f64,
    pub ttft_ms: Spread,
    /// Time per output token after the first.
    pub tpot_ms: f64,
    pub total_ms: Spread,
}

#[derive(Clone, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
    /// From 0 to 100.
    #[serde(skip)]
    pub percentiles: Vec<f64>,
}

/// The position among so many sorted values of the one at a percentile.
pub(crate) fn rank(count: usize, percent: f64) -> usize {
    ((count as f64 * percent / 100.0).ceil() as usize).max(1) - 1
}

impl Spread {
    pub fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let at = |percent: u8| values.get(rank(values.len(), percent.into())).copied().unwrap_or(f64::NAN);
        let percentiles = (0..=100).map(at).collect();
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Self { mean, p50: at(50), p95: at(95), p99: at(99), max: at(100), percentiles }
    }
}

impl Figures {
    /// None when nothing was served.
    pub fn of<'a>(all: impl Iterator<Item = (&'a Row, &'a Outcome)>) -> Option<Self> {
        let all: Vec<_> = all.filter_map(|(row, outcome)| Some((row, outcome.served?))).collect();
        if all.is_empty() {
            return None;
        }

        // Each ratio is over the requests for which its figure is known.
        let sum = |part: fn(&Row, &Served) -> Option<f64>| {
            all.iter().filter_map(|(row, served)| part(row, served)).sum::<f64>()
        };
        let cached_tokens = sum(|_, served| served.cached_tokens.map(f64::from));
        let prompt_tokens = sum(|row, served| served.cached_tokens.map(|_| row.input_tokens.into()));
        let decode_ms = sum(|_, served| Some(served.total_ms - served.ttft_ms?));
        let later_tokens = sum(|_, served| served.ttft_ms.map(|_| (served.output_tokens - 1).into()));
        Some(Self {
            hit_rate: cached_tokens / prompt_tokens,
            ttft_ms: Spread::of(all.iter().filter_map(|(_, served)| served.ttft_ms).collect()),
            tpot_ms: decode_ms / later_tokens,
            total_ms: Spread::of(all.iter().map(|(_, served)| served.total_ms).collect()),
        })
    }
}

/// What no policy can beat: one unbounded cache, and an idle engine for every request. A reply is as short as a rule has
/// cut it in any of the `runs`.
///
/// A real engine can have more cached than a trace shows: what came before the recording, its chat template, and its own
/// replies. So a recorded request has at least the cached tokens that it really had.
pub fn limit(engine: EngineModel, rows: &[Row], runs: &[&[Outcome]]) -> Vec<Outcome> {
    let mut cache = KvMemory::new(u64::MAX);
    let serve = |(at, row): (usize, &Row)| {
        let measured = row.details().measured.as_ref().and_then(|measured| measured.cached_tokens).unwrap_or(0);
        let cached = engine.cached_tokens(row, cache.pass(row)).max(measured.min(row.input_tokens));
        let outputs = runs.iter().filter_map(|run| run[at].served).map(|served| served.output_tokens);
        let output_tokens = outputs.fold(row.output_tokens, u32::min);
        let reply = engine.alone(row.input_tokens, cached.min(row.input_tokens - 1), output_tokens);
        let served = Served {
            worker: 0,
            cached_tokens: Some(cached),
            output_tokens,
            ttft_ms: Some(reply.first_ms),
            total_ms: reply.last_ms,
        };
        Outcome { arrived_ms: row.at_ms, served: Some(served) }
    };
    rows.iter().enumerate().map(serve).collect()
}

/// What a recording says became of its requests.
pub fn measured(rows: &[Row]) -> Vec<Outcome> {
    let of = |row: &Row| {
        let measured = row.details().measured.as_ref();
        let served = measured.map(|measured| Served {
            worker: 0,
            cached_tokens: measured.cached_tokens.map(|tokens| tokens.min(row.input_tokens)),
            output_tokens: row.output_tokens,
            ttft_ms: measured.ttft_ms,
            total_ms: measured.total_ms,
        });
        Outcome { arrived_ms: row.at_ms, served }
    };
    rows.iter().map(of).collect()
}
