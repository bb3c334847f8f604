//! Derives each worker's engine model from what a recording measured.
//!
//! Each worker's requests are played through the model at the times when they were really sent, with no policy. Its cache
//! is fitted first, to the cached tokens, and then its speeds, to the times.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use rayon::prelude::*;
use serde::Serialize;

use crate::engine::{EngineModel, serve};
use crate::figures::{Figures, Outcome, Served, Spread, measured};
use crate::memory::KvMemory;
use crate::search::{between, minimize};
use crate::trace::recorded::Fleet;
use crate::trace::{Measured, Row};

/// A worker with fewer requests gets the model of the busiest.
const LEAST_REQUESTS: usize = 8;
/// Of each worker's requests, and of the workers, only so many are fitted.
const MAX_REQUESTS: usize = 2000;
const MAX_WORKERS: usize = 64;
/// The first search goes this many times either way from a guess, and each later one less far from the last's best.
const REACHES: [f64; 4] = [8.0, 2.5, 1.4, 1.15];
const TRIALS: usize = 150;

#[derive(Serialize)]
pub struct Fit {
    pub engines: BTreeMap<String, EngineModel>,
    /// For a worker that the recording says too little of.
    pub typical: EngineModel,
    pub measured: Figures,
    /// With each request on the worker that it really went to.
    pub simulated: Figures,
}

/// One worker's rows, each with `at_ms` when it was sent.
struct Sent<'a> {
    rows: Vec<Row>,
    measured: Vec<&'a Measured>,
}

pub fn fit(rows: &[Row], fleet: Option<&Fleet>, base: EngineModel) -> anyhow::Result<Fit> {
    let mut by_worker = BTreeMap::<&str, Vec<(&Row, &Measured)>>::new();
    for (row, measured) in rows.iter().filter_map(|row| Some((row, row.details().measured.as_ref()?))) {
        by_worker.entry(&measured.worker).or_default().push((row, measured));
    }
    let mut workers: Vec<_> = by_worker.into_iter().map(|(url, rows)| (url, Sent::new(rows))).collect();
    workers.sort_by_key(|(_, sent)| std::cmp::Reverse(sent.rows.len()));
    ensure!(
        workers.first().is_some_and(|(_, sent)| sent.rows.len() >= LEAST_REQUESTS),
        "--fit needs measured times, which --record-trace writes, for at least {LEAST_REQUESTS} requests to one worker"
    );
    let fit_one = |(url, sent): &(&str, Sent)| {
        let reported = fleet.and_then(|it| it.workers.iter().find(|it| it.url == *url)?.kv_capacity);
        Ok((url.to_string(), sent.speeds(sent.cache(base, reported))?))
    };
    let known = workers.par_iter().take(MAX_WORKERS).filter(|(_, sent)| sent.rows.len() >= LEAST_REQUESTS);
    let engines: BTreeMap<_, _> = known.map(fit_one).collect::<anyhow::Result<_>>()?;
    let typical = engines[workers[0].0];
    let outcomes: Vec<_> =
        workers.iter().flat_map(|(url, sent)| sent.play(*engines.get(*url).unwrap_or(&typical), None)).collect();
    let simulated = Figures::of(workers.iter().flat_map(|(_, sent)| &sent.rows).zip(&outcomes));
    let (measured, simulated) =
        Figures::of(rows.iter().zip(&measured(rows))).zip(simulated).context("nothing was served")?;
    Ok(Fit { engines, typical, measured, simulated })
}

impl<'a> Sent<'a> {
    fn new(mut all: Vec<(&Row, &'a Measured)>) -> Self {
        all.sort_by(|a, b| (a.0.at_ms + a.1.held_ms).total_cmp(&(b.0.at_ms + b.1.held_ms)));
        let sent =
            |(row, it): &(&Row, &Measured)| Row { at_ms: row.at_ms + it.held_ms, details: None, ..Row::clone(row) };
        Self { rows: all.iter().map(sent).collect(), measured: all.iter().map(|it| it.1).collect() }
    }

    /// With `hits`, only as many rows as those. It shows only what the real replies showed.
    fn play(&self, model: EngineModel, hits: Option<&[u32]>) -> Vec<Outcome> {
        let rows = &self.rows[..hits.map_or(self.rows.len(), <[u32]>::len)];
        let outcome = |((row, measured), (first_ms, last_ms, cached)): ((&Row, &&Measured), (f64, f64, u32))| {
            let arrived_ms = row.at_ms - measured.held_ms;
            let (ttft_ms, cached_tokens) =
                (measured.ttft_ms.map(|_| first_ms - arrived_ms), measured.cached_tokens.map(|_| cached));
            Outcome {
                arrived_ms,
                served: Some(Served {
                    worker: 0,
                    cached_tokens,
                    output_tokens: row.output_tokens,
                    ttft_ms,
                    total_ms: last_ms - arrived_ms,
                }),
            }
        };
        rows.iter().zip(&self.measured).zip(serve(model, rows, hits)).map(outcome).collect()
    }

    fn hits_in_blocks(&self, cache_tokens: u64) -> Vec<u32> {
        let mut memory = KvMemory::new(cache_tokens);
        self.rows.iter().take(MAX_REQUESTS).map(|row| memory.pass(row)).collect()
    }

    /// Among sizes that explain the hits equally well, the one nearest to `base` is taken.
    fn cache(&self, base: EngineModel, reported: Option<u64>) -> EngineModel {
        let fitted = |cache_tokens: u64| {
            let hits = self.hits_in_blocks(cache_tokens);
            let missing: Vec<_> = hits
                .iter()
                .zip(&self.measured)
                .filter_map(|(hit, it)| Some(f64::from(it.cached_tokens?) - f64::from(*hit)))
                .collect();
            let error = missing.iter().map(|it| it.abs()).sum::<f64>();
            let extra_hit_tokens = (missing.iter().sum::<f64>() / missing.len() as f64).round() as i32;
            (error, EngineModel { cache_tokens, extra_hit_tokens, ..base })
        };
        let powers = (20..=52).map(|half| 2_f64.powf(f64::from(half) / 2.0) as u64);
        let mut sizes: Vec<_> =
            reported.map_or_else(|| powers.chain([0, base.cache_tokens]).collect(), |size| vec![size]);
        sizes.sort_by_key(|size| size.abs_diff(base.cache_tokens));
        sizes.into_iter().map(fitted).min_by(|a, b| a.0.total_cmp(&b.0)).map_or(base, |it| it.1)
    }

    fn speeds(&self, base: EngineModel) -> anyhow::Result<EngineModel> {
        let known = self.rows.iter().zip(&self.measured).zip(self.hits_in_blocks(base.cache_tokens));
        let hit = |((row, it), in_blocks): ((&Row, &&Measured), u32)| {
            it.cached_tokens.unwrap_or(base.cached_tokens(row, in_blocks)).min(row.input_tokens - 1)
        };
        let hits: Vec<_> = known.map(hit).collect();
        let each = || self.rows.iter().zip(&self.measured).zip(&hits);
        let rates = each().map(|((row, it), hit)| {
            f64::from(row.input_tokens - hit) * 1e3 / (it.ttft_ms.unwrap_or(it.total_ms) - it.held_ms).max(0.1)
        });
        let steps = each().map(|((row, it), _)| {
            (it.total_ms - it.ttft_ms.filter(|_| row.output_tokens > 1).unwrap_or(it.held_ms)).max(0.1)
                / f64::from(row.output_tokens)
        });
        let (rate, step) = (Spread::of(rates.collect()).p95, Spread::of(steps.collect()).percentiles[25]);
        let (mut best, mut least) =
            (EngineModel { prefill_rate: rate, step_ms: step, request_share: 0.1, ..base }, f64::INFINITY);
        let busiest = self.most_at_once(hits.len()) as f64;
        for (round, reach) in (0..).zip(REACHES) {
            let near = |value: f64, reach: f64, share| between(value / reach, value * reach, share);
            let model = |point: &[f64]| {
                let batch = if round < 2 {
                    between(0.6, busiest + 1.0, point[3])
                } else {
                    near(best.max_batch.into(), reach, point[3])
                };
                EngineModel {
                    prefill_rate: near(best.prefill_rate, reach, point[0]),
                    step_ms: near(best.step_ms, reach, point[1]),
                    request_share: near(best.request_share, reach * reach, point[2]).min(4.0),
                    max_batch: if batch.round() >= busiest {
                        base.max_batch.max(busiest as u32)
                    } else {
                        batch.round().max(1.0) as u32
                    },
                    ..base
                }
            };
            let error =
                |point: &[f64]| self.error(&self.play(EngineModel { cache_tokens: 0, ..model(point) }, Some(&hits)));
            let (point, error) = minimize(4, (TRIALS, 1), round, error)?;
            if error < least {
                (best, least) = (model(&point), error);
            }
        }
        Ok(best)
    }

    /// Among its first so many requests. No limit on its batch above that can have shown.
    fn most_at_once(&self, count: usize) -> usize {
        let mut ends: Vec<f64> = Vec::new();
        let running = self.rows.iter().zip(&self.measured).take(count).map(|(row, it)| {
            ends.retain(|end| *end > row.at_ms);
            ends.push(row.at_ms + it.total_ms - it.held_ms);
            ends.len()
        });
        running.max().unwrap_or(1)
    }

    /// How far each time is off, as a ratio, and how far the means are.
    fn error(&self, outcomes: &[Outcome]) -> f64 {
        let off = |simulated: f64, measured: f64| ((simulated + 1.0) / (measured + 1.0)).ln().abs();
        let of = |times: fn(Served, &Measured) -> Option<(f64, f64)>| {
            let pairs = outcomes.iter().zip(&self.measured).filter_map(|(outcome, it)| times(outcome.served?, it));
            let [count, each, simulated, measured] =
                pairs.fold([0.0; 4], |sum, (a, b)| [sum[0] + 1.0, sum[1] + off(a, b), sum[2] + a, sum[3] + b]);
            each / f64::max(count, 1.0) + off(simulated, measured)
        };
        of(|served, it| served.ttft_ms.zip(it.ttft_ms)) + of(|served, it| Some((served.total_ms, it.total_ms)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Workload;
    use crate::trace::Details;

    #[test]
    fn it_finds_the_engine_that_made_the_times() {
        let truth =
            EngineModel { prefill_rate: 3000.0, step_ms: 30.0, max_batch: 4, request_share: 0.1, ..Default::default() };
        let mut rows = Workload::Chat.rows(120, 1, 0.12, 1);
        for (at, (first_ms, last_ms, cached)) in serve(truth, &rows, None).into_iter().enumerate() {
            let (ttft_ms, total_ms) = (Some(first_ms - rows[at].at_ms), last_ms - rows[at].at_ms);
            let measured =
                Measured { worker: "a".to_owned(), held_ms: 0.0, ttft_ms, total_ms, cached_tokens: Some(cached) };
            rows[at].details = Some(Details { measured: Some(measured), ..Details::default() }.into());
        }
        let Fit { typical, measured, simulated, .. } = fit(&rows, None, EngineModel::default()).unwrap();
        let ratios = [
            typical.prefill_rate / truth.prefill_rate,
            simulated.ttft_ms.mean / measured.ttft_ms.mean,
            simulated.total_ms.mean / measured.total_ms.mean,
        ];
        assert!(
            ratios.iter().all(|ratio| (0.85..1.15).contains(ratio)) && typical.max_batch == 4,
            "{ratios:?} {typical:?}"
        );
        assert!((simulated.hit_rate - measured.hit_rate).abs() < 0.01);
    }
}
