//! Fits one worker: its cache first, to the cached tokens, and then its speeds, to the times.
//!
//! A figure that its requests cannot show stays as it was given, since a search would find one in the noise.

use crate::engine::{EngineModel, Reply, serve};
use crate::figures::{Outcome, Served, Spread};
use crate::memory::KvMemory;
use crate::search::{Best, Budget, between, minimize};
use crate::trace::{Measured, Row};

/// Only so many of a worker's requests are fitted.
const MAX_REQUESTS: usize = 2000;
/// The first search goes this many times either way from a guess, and each later one less far from the last's best.
const REACHES: [f64; 4] = [8.0, 2.5, 1.4, 1.15];
const TRIALS: usize = 150;
/// So many requests must have met a condition, such as a full batch, to show what it does.
const LEAST_WITNESSES: usize = 10;
/// A smaller cache is believed if it explains this share of the prompts' tokens better.
const LEAST_CACHE_GAIN: f64 = 0.02;
/// A model with a further figure of its own is believed if the error without is larger by this factor and this much.
const CLEAR_FACTOR: f64 = 1.3;
const CLEAR_GAIN: f64 = 0.05;
/// Speeds within this factor are the same.
const SAME_PACE: f64 = 1.1;
/// Quicker tokens have come in one piece, and show no step.
const LEAST_STEP_MS: f64 = 0.5;

/// One worker's rows, each with `at_ms` when it was sent.
pub struct Sent<'a> {
    pub rows: Vec<Row>,
    measured: Vec<&'a Measured>,
}

/// The figures that a recording may not show.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Shown {
    pub cache_tokens: bool,
    pub request_share: bool,
    pub max_batch: bool,
}

/// A worker's times, ready to be compared with those of any model.
pub struct Timing<'a> {
    sent: &'a Sent<'a>,
    /// The cached tokens of each request that is fitted.
    hits: Vec<u32>,
    /// For each fitted request, how many requests the worker had when it came, itself included.
    at_once: Vec<usize>,
}

/// The speeds that a worker's quickest requests have had, with no model.
#[derive(Clone, Copy)]
pub struct Pace {
    prefill_rate: f64,
    /// None without streams.
    pub step_ms: Option<f64>,
}

impl Pace {
    pub fn is_like(self, other: Self) -> bool {
        let is_near = |a: f64, b: f64| a.max(b) <= a.min(b) * SAME_PACE;
        is_near(self.prefill_rate, other.prefill_rate)
            && self.step_ms.zip(other.step_ms).is_some_and(|(a, b)| is_near(a, b))
    }
}

/// A stream's time for each token after the first.
fn token_ms(ttft_ms: Option<f64>, total_ms: f64, tokens: u32) -> Option<f64> {
    if tokens > 1 { Some((total_ms - ttft_ms?) / f64::from(tokens - 1)) } else { None }
}

/// The tenth percentile of the streams' times for a token.
fn quick_step_ms(token_times: Vec<f64>) -> Option<f64> {
    if token_times.len() < LEAST_WITNESSES {
        return None;
    }
    let step_ms = Spread::of(token_times).percentiles[10];
    (step_ms >= LEAST_STEP_MS).then_some(step_ms)
}

pub fn is_clearly_less(error: f64, other: f64) -> bool {
    other > error * CLEAR_FACTOR + CLEAR_GAIN
}

impl<'a> Sent<'a> {
    pub fn new(mut all: Vec<(&Row, &'a Measured)>) -> Self {
        let sent_ms = |(row, measured): (&Row, &Measured)| row.at_ms + measured.held_ms;
        all.sort_by(|a, b| sent_ms(*a).total_cmp(&sent_ms(*b)));
        let rows =
            all.iter().map(|&(row, measured)| Row { at_ms: sent_ms((row, measured)), details: None, ..row.clone() });
        Self { rows: rows.collect(), measured: all.iter().map(|&(_, measured)| measured).collect() }
    }

    /// With `hits`, only as many rows are played as there are hits. An outcome shows only what the real reply showed.
    pub fn play(&self, model: EngineModel, hits: Option<&[u32]>) -> Vec<Outcome> {
        let rows = &self.rows[..hits.map_or(self.rows.len(), <[u32]>::len)];
        let outcome = |row: &Row, measured: &Measured, reply: Reply| {
            let arrived_ms = row.at_ms - measured.held_ms;
            let served = Served {
                worker: 0,
                cached_tokens: measured.cached_tokens.map(|_| reply.cached_tokens),
                output_tokens: row.output_tokens,
                ttft_ms: measured.ttft_ms.map(|_| reply.first_ms - arrived_ms),
                total_ms: reply.last_ms - arrived_ms,
            };
            Outcome { arrived_ms, served: Some(served) }
        };
        let replies = serve(model, rows, hits).into_iter().enumerate();
        replies.map(|(at, reply)| outcome(&rows[at], self.measured[at], reply)).collect()
    }

    fn hits_in_blocks(&self, cache_tokens: u64) -> Vec<u32> {
        let mut memory = KvMemory::new(cache_tokens);
        self.rows.iter().take(MAX_REQUESTS).map(|row| memory.pass(row)).collect()
    }

    /// The model with its cache fitted, and whether the cache's size is known: the engine has `reported` it,
    /// or evictions show it.
    pub fn cache(&self, base: EngineModel, reported: Option<u64>) -> (EngineModel, bool) {
        let fitted = |cache_tokens: u64| {
            let hits = self.hits_in_blocks(cache_tokens);
            let missing =
                |(hit, measured): (&u32, &&Measured)| Some(f64::from(measured.cached_tokens?) - f64::from(*hit));
            let missing: Vec<_> = hits.iter().zip(&self.measured).filter_map(missing).collect();
            let error = missing.iter().map(|tokens| tokens.abs()).sum::<f64>();
            let extra_hit_tokens = (missing.iter().sum::<f64>() / missing.len() as f64).round() as i32;
            (error, EngineModel { cache_tokens, extra_hit_tokens, ..base })
        };
        let (given_error, given) = fitted(reported.unwrap_or(base.cache_tokens));
        if reported.is_some() {
            return (given, true);
        }

        let mut sizes: Vec<_> = (20..=52).map(|half| 2_f64.powf(f64::from(half) / 2.0) as u64).chain([0]).collect();
        sizes.sort_by_key(|size| size.abs_diff(base.cache_tokens));
        let prompt_tokens: f64 = self.rows.iter().take(MAX_REQUESTS).map(|row| f64::from(row.input_tokens)).sum();
        match sizes.into_iter().map(fitted).min_by(|(a, _), (b, _)| a.total_cmp(b)) {
            Some((error, best)) if given_error - error > LEAST_CACHE_GAIN * prompt_tokens => (best, true),
            _ => (given, false),
        }
    }

    pub fn timing(&'a self, cache: EngineModel) -> Timing<'a> {
        let known = self.rows.iter().zip(&self.measured).zip(self.hits_in_blocks(cache.cache_tokens));
        let mut hits = Vec::new();
        let mut at_once = Vec::new();
        let mut ends = Vec::<f64>::new();
        for ((row, measured), in_blocks) in known {
            hits.push(measured.cached_tokens.unwrap_or(cache.cached_tokens(row, in_blocks)).min(row.input_tokens - 1));
            ends.retain(|end| *end > row.at_ms);
            ends.push(row.at_ms + measured.total_ms - measured.held_ms);
            at_once.push(ends.len());
        }
        Timing { sent: self, hits, at_once }
    }
}

impl Timing<'_> {
    pub fn most_at_once(&self) -> usize {
        self.at_once.iter().copied().max().unwrap_or(1)
    }

    /// The most that any one request had to compute.
    pub fn longest_prefill(&self) -> u32 {
        self.sent.rows.iter().zip(&self.hits).map(|(row, hit)| row.input_tokens - hit).max().unwrap_or(0)
    }

    pub fn pace(&self) -> Pace {
        let replies = self.sent.rows.iter().zip(&self.sent.measured).take(self.hits.len());
        let token_times =
            replies.filter_map(|(row, measured)| token_ms(measured.ttft_ms, measured.total_ms, row.output_tokens));
        Pace {
            prefill_rate: self.first_guess(EngineModel::default()).prefill_rate,
            step_ms: quick_step_ms(token_times.collect()),
        }
    }

    /// What the model gives for [`Pace::step_ms`].
    pub fn modelled_step_ms(&self, model: EngineModel) -> Option<f64> {
        let replies = self.play(model).into_iter().filter_map(|outcome| outcome.served);
        quick_step_ms(
            replies.filter_map(|served| token_ms(served.ttft_ms, served.total_ms, served.output_tokens)).collect(),
        )
    }

    /// Plays the requests with the cached tokens that they really had.
    fn play(&self, model: EngineModel) -> Vec<Outcome> {
        self.sent.play(EngineModel { cache_tokens: 0, ..model }, Some(&self.hits))
    }

    /// The requests that came when the worker had at least so many others.
    fn witnesses(&self, others: u32) -> usize {
        self.at_once.iter().filter(|&&at_once| at_once > others as usize).count()
    }

    pub fn speeds(&self, base: EngineModel) -> anyhow::Result<(EngineModel, Shown)> {
        let shown = Shown { request_share: self.witnesses(1) >= LEAST_WITNESSES, ..Shown::default() };
        let unlimited = EngineModel { max_batch: base.max_batch.max(self.most_at_once() as u32), ..base };
        let (unlimited, unlimited_error) = self.search(unlimited, shown)?;
        if shown.request_share {
            let shown = Shown { max_batch: true, ..shown };
            let (limited, error) = self.search(base, shown)?;
            if self.witnesses(limited.max_batch) >= LEAST_WITNESSES && is_clearly_less(error, unlimited_error) {
                return Ok((limited, shown));
            }
        }
        Ok((unlimited, shown))
    }

    /// The prefill rate and the step that the quicker requests have had.
    fn first_guess(&self, base: EngineModel) -> EngineModel {
        let mut rates = Vec::new();
        let mut steps = Vec::new();
        for ((row, measured), hit) in self.sent.rows.iter().zip(&self.sent.measured).zip(&self.hits) {
            let Measured { held_ms, ttft_ms, total_ms, .. } = **measured;
            rates.push(f64::from(row.input_tokens - hit) * 1e3 / (ttft_ms.unwrap_or(total_ms) - held_ms).max(0.1));
            let decode_start_ms = if row.output_tokens > 1 { ttft_ms.unwrap_or(held_ms) } else { held_ms };
            let decode_ms = total_ms - decode_start_ms;
            steps.push(decode_ms.max(0.1) / f64::from(row.output_tokens));
        }
        EngineModel { prefill_rate: Spread::of(rates).p95, step_ms: Spread::of(steps).percentiles[25], ..base }
    }

    /// Varies the two speeds and the figures that are `varied`. Returns the best model with its error.
    fn search(&self, base: EngineModel, varied: Shown) -> anyhow::Result<(EngineModel, f64)> {
        let mut best = EngineModel { request_share: 0.1, ..self.first_guess(base) };
        let mut least = f64::INFINITY;
        for (round, reach) in (0..).zip(REACHES) {
            let near = |value: f64, reach: f64, share| between(value / reach, value * reach, share);
            let model = |point: &[f64]| {
                let mut model = EngineModel {
                    prefill_rate: near(best.prefill_rate, reach, point[0]),
                    step_ms: near(best.step_ms, reach, point[1]),
                    ..base
                };
                if varied.request_share {
                    model.request_share = near(best.request_share, reach * reach, point[2]).min(4.0);
                }
                if varied.max_batch {
                    let anywhere = between(0.6, self.most_at_once() as f64, point[3]);
                    let batch = if round < 2 { anywhere } else { near(best.max_batch.into(), reach, point[3]) };
                    model.max_batch = batch.round().max(1.0) as u32;
                }
                model
            };
            let dimensions = 2 + usize::from(varied.request_share) + usize::from(varied.max_batch);
            let budget = Budget { trials: TRIALS, batch: 1 };
            let Best { point, cost: error } = minimize(dimensions, budget, round, |point| self.error(model(point)))?;
            if error < least {
                best = model(&point);
                least = error;
            }
        }
        Ok((best, least))
    }

    /// How far each time is off, as a ratio, and how far the means are.
    pub fn error(&self, model: EngineModel) -> f64 {
        let outcomes = self.play(model);
        let off = |simulated: f64, measured: f64| ((simulated + 1.0) / (measured + 1.0)).ln().abs();
        let of = |times: fn(Served, &Measured) -> Option<(f64, f64)>| {
            let pairs = outcomes
                .iter()
                .zip(&self.sent.measured)
                .filter_map(|(outcome, measured)| times(outcome.served?, measured));
            let mut count = 0.0;
            let mut off_sum = 0.0;
            let mut simulated_sum = 0.0;
            let mut measured_sum = 0.0;
            for (simulated, measured) in pairs {
                count += 1.0;
                off_sum += off(simulated, measured);
                simulated_sum += simulated;
                measured_sum += measured;
            }
            off_sum / f64::max(count, 1.0) + off(simulated_sum, measured_sum)
        };
        let ttft_error = of(|served, measured| served.ttft_ms.zip(measured.ttft_ms));
        let total_error = of(|served, measured| Some((served.total_ms, measured.total_ms)));
        ttft_error + total_error
    }
}
