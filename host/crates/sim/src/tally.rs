//! Gathers what became of each request, and sums it up.

use serde::Serialize;

use super::engine::{EngineModel, PrefixCache};
use crate::trace::Row;

#[derive(Default)]
pub struct Tally {
    first_token_ms: Vec<f64>,
    total_ms: Vec<f64>,
    input_tokens: f64,
    cached_tokens: f64,
    /// Those after each reply's first.
    later_tokens: f64,
    pub requests_by_worker: Vec<u64>,
    pub refused: u64,
    pub last_refusal: Option<String>,
}

/// Of the requests that were served.
#[derive(Serialize)]
pub struct Figures {
    /// The share of prompt tokens that came from a cache.
    pub hit_rate: f64,
    pub ttft_ms: Spread,
    /// Time per output token after the first.
    pub tpot_ms: f64,
    pub total_ms: Spread,
}

#[derive(Serialize)]
pub struct Spread {
    pub mean: f64,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
    /// From 0 to 100.
    #[serde(skip)]
    pub percentiles: Vec<f64>,
}

impl Spread {
    fn of(values: &mut [f64]) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let at = |percent: usize| values.get((values.len() * percent).div_ceil(100).max(1) - 1).copied();
        let percentiles: Vec<f64> = (0..=100).map(at).collect::<Option<_>>()?;
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Some(Self { mean, p50: percentiles[50], p99: percentiles[99], max: percentiles[100], percentiles })
    }
}

impl Tally {
    pub fn new(workers: usize) -> Self {
        Self { requests_by_worker: vec![0; workers], ..Self::default() }
    }

    pub fn served(&mut self, row: &Row, worker: usize, cached_tokens: u32, (first_token_ms, total_ms): (f64, f64)) {
        self.first_token_ms.push(first_token_ms);
        self.total_ms.push(total_ms);
        self.input_tokens += f64::from(row.input_tokens);
        self.cached_tokens += f64::from(cached_tokens);
        self.later_tokens += f64::from(row.output_tokens - 1);
        self.requests_by_worker[worker] += 1;
    }

    pub fn refused(&mut self, cause: String) {
        self.refused += 1;
        self.last_refusal = Some(cause);
    }

    /// None when nothing was served.
    pub fn figures(&mut self) -> Option<Figures> {
        let (ttft_ms, total_ms) = (Spread::of(&mut self.first_token_ms)?, Spread::of(&mut self.total_ms)?);
        let tpot_ms = (total_ms.mean - ttft_ms.mean) * self.total_ms.len() as f64 / self.later_tokens.max(1.0);
        Some(Figures { hit_rate: self.cached_tokens / self.input_tokens, ttft_ms, tpot_ms, total_ms })
    }
}

/// What no policy can beat: one unbounded cache, and an idle engine for every request.
pub fn limit(engine: EngineModel, rows: &[Row]) -> Option<Figures> {
    let (mut cache, mut tally) = (PrefixCache::new(u64::MAX), Tally::new(1));
    for row in rows {
        let cached_tokens = cache.admit(row);
        tally.served(row, 0, cached_tokens, engine.alone_ms(row, cached_tokens));
    }
    tally.figures()
}
