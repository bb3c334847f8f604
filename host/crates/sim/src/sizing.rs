//! Finds the fewest workers with which a policy meets the limits on some traffic.
//!
//! More workers are not always better: a policy that spreads a session over them loses its cached prompts. So the search
//! climbs from the smallest fleet that could keep up, and takes nothing for granted about the sizes that it has not tried.

mod lasting;

use std::collections::BTreeMap;

use pointsman_protocol::text::{counted, grouped};
use rayon::prelude::*;
use serde::Serialize;

use crate::compare::Contender;
use crate::figures::{Outcome, Spread, limit};
use crate::report::seconds;
use crate::run::run;
use crate::setup::{Routing, Setup};
use crate::slo::{FirstTokens, Limit};
use crate::trace::Row;

/// Each size of the climb is this much larger than the last, and at least one worker.
const CLIMB: f64 = 1.25;
/// So many sizes are tried side by side. It is fixed, so that the result does not depend on the cores.
const BATCH: usize = 4;
/// A figure above this share of its limit may be past it on another day.
const NARROW: f64 = 0.95;

#[derive(Serialize)]
pub struct Sizing {
    pub policy: String,
    /// The fewest workers that meet the limits. None if no size that was tried does.
    pub workers: Option<usize>,
    /// The size that meets the limits, or else comes nearest.
    pub nearest: usize,
    /// The size that it takes if the traffic goes on. It is `workers` unless that many fall behind, and then it may be None.
    pub sustained_workers: Option<usize>,
    pub verdict: String,
    /// The sizes that were tried, smallest first.
    pub curve: Vec<Point>,
}

#[derive(Serialize)]
pub struct Point {
    pub workers: usize,
    pub meets_slo: bool,
    /// One for each limit. Refusals can make it endless, which in JSON is null.
    pub figures_ms: Vec<f64>,
    #[serde(skip)]
    mean_total_ms: f64,
}

/// The limit that a point is furthest from meeting.
#[derive(Default)]
struct Worst {
    /// The limit's position in the SLO.
    limit: usize,
    /// The point's figure as a multiple of the limit.
    ratio: f64,
}

/// What traffic needs if it goes on.
#[derive(Default)]
struct Sustained {
    workers: Option<usize>,
    /// A sentence for the verdict if that is more than the traffic itself needs, or else empty.
    doubt: String,
}

struct Search<'a> {
    setup: Setup,
    rows: &'a [Row],
    routing: &'a Routing,
    slo: &'a [Limit],
    progress: &'a (dyn Fn() + Sync),
    /// By the number of workers.
    tried: BTreeMap<usize, Point>,
}

impl Search<'_> {
    fn outcomes(&self, workers: usize) -> anyhow::Result<Vec<Outcome>> {
        Ok(run(&Setup { workers, ..self.setup.clone() }, self.rows, self.routing, 0, self.progress)?.outcomes)
    }

    fn point(&self, workers: usize, outcomes: &[Outcome]) -> Point {
        let figures_ms: Vec<_> = self.slo.iter().map(|limit| limit.figure(outcomes.iter())).collect();
        let meets_slo = self.slo.iter().zip(&figures_ms).all(|(limit, figure)| *figure <= limit.ms);
        let totals_ms = outcomes.iter().filter_map(|outcome| Some(outcome.served?.total_ms));
        Point { workers, meets_slo, figures_ms, mean_total_ms: Spread::of(totals_ms.collect()).mean }
    }

    fn try_sizes(&mut self, sizes: impl IntoIterator<Item = usize>) -> anyhow::Result<()> {
        let mut sizes: Vec<_> = sizes.into_iter().filter(|size| !self.tried.contains_key(size)).collect();
        sizes.dedup();
        let points = sizes.par_iter().map(|&size| Ok((size, self.point(size, &self.outcomes(size)?))));
        let points: Vec<_> = points.collect::<anyhow::Result<_>>()?;
        self.tried.extend(points);
        Ok(())
    }

    fn fewest(&self) -> Option<usize> {
        self.tried.values().find(|point| point.meets_slo).map(|point| point.workers)
    }

    fn worst(&self, point: &Point) -> Worst {
        let ratios = self.slo.iter().zip(&point.figures_ms).map(|(limit, figure)| figure / limit.ms).enumerate();
        ratios
            .map(|(limit, ratio)| Worst { limit, ratio })
            .max_by(|a, b| a.ratio.total_cmp(&b.ratio))
            .unwrap_or_default()
    }

    fn nearest(&self) -> usize {
        let least_off = || self.tried.values().min_by(|a, b| self.worst(a).ratio.total_cmp(&self.worst(b).ratio));
        self.fewest().or_else(|| least_off().map(|point| point.workers)).unwrap_or(1)
    }

    /// Tries ever larger sizes from `least` until one is enough, and then closes in.
    fn climb(&mut self, least: usize, top: usize) -> anyhow::Result<()> {
        let next = |&size: &usize| (size < top).then(|| ((size as f64 * CLIMB) as usize).clamp(size + 1, top));
        for batch in Vec::from_iter(std::iter::successors(Some(least), next)).chunks(BATCH) {
            let enough = self.fewest().unwrap_or(usize::MAX);
            self.try_sizes(batch.iter().copied().filter(|size| *size < enough))?;
        }
        self.close_in(least)
    }

    /// Traffic that is too short for a backlog to show is played over and over.
    fn sustain(&self, fewest: usize, most: usize) -> anyhow::Result<Sustained> {
        let rounds = lasting::rounds(self.rows, self.tried[&fewest].mean_total_ms, self.slo);
        if rounds == 1 || self.setup.agents.is_some() {
            return Ok(Sustained { workers: Some(fewest), doubt: String::new() });
        }

        let rows = lasting::repeat(self.rows, rounds);
        let mut search = Search { setup: self.setup.clone(), rows: &rows, tried: BTreeMap::new(), ..*self };
        search.try_sizes([fewest])?;
        if search.fewest().is_some() {
            return Ok(Sustained { workers: Some(fewest), doubt: String::new() });
        }

        search.climb(fewest, most.min(fewest * lasting::MOST_GROWTH))?;
        let most_tried = search.tried.keys().max().copied().unwrap_or(fewest);
        let need = match search.fewest() {
            Some(workers) => format!("it takes {}", counted(workers, "worker")),
            None => format!("no size that was tried, up to {}, meets the SLO", grouped(most_tried as u64)),
        };
        let span = lasting::span_ms(self.rows) / 1e3;
        let rounds = grouped(rounds as u64);
        let doubt = format!(" But the traffic lasts only {span:.1} s. Played {rounds} times in a row, {need}.");
        Ok(Sustained { workers: search.fewest(), doubt })
    }

    /// Tries the sizes beside the nearest one, until its neighbours are known. Above one that is enough, none can be the answer.
    fn close_in(&mut self, least: usize) -> anyhow::Result<()> {
        loop {
            let nearest = self.nearest();
            let below = self.tried.range(..nearest).next_back().map_or(least.min(nearest) - 1, |(size, _)| *size);
            let between = |low: usize, high: usize| (low + 1..high).rev().step_by((high - low).div_ceil(BATCH + 1));
            let mut sizes: Vec<_> = between(below, nearest).collect();
            if self.fewest().is_none()
                && let Some((&above, _)) = self.tried.range(nearest + 1..).next()
            {
                sizes.extend(between(nearest, above));
            }
            if sizes.is_empty() {
                return Ok(());
            }
            self.try_sizes(sizes)?;
        }
    }

    /// `ideal` is what no fleet can beat.
    fn verdict(&self, ideal: &Point, most: usize) -> String {
        let figure = |point: &Point| {
            let at = self.worst(point).limit;
            let ms = point.figures_ms[at];
            if ms.is_finite() {
                format!("{} is {}", self.slo[at].name, seconds(ms))
            } else {
                "too many requests are refused".to_owned()
            }
        };
        let nearest = self.nearest();
        let workers = counted(nearest, "worker");
        if self.fewest().is_some() {
            let mut verdict = match nearest {
                1 => "1 worker meets the SLO.".to_owned(),
                2 => "2 workers meet the SLO, and 1 does not.".to_owned(),
                _ => format!("{workers} meet the SLO, and {} do not.", grouped(nearest as u64 - 1)),
            };
            if self.worst(&self.tried[&nearest]).ratio > NARROW {
                verdict += &format!(" It is met only narrowly: {}.", figure(&self.tried[&nearest]));
            }
            if let Some(larger) = self.tried.range(nearest..).map(|(_, point)| point).find(|point| !point.meets_slo) {
                verdict += &format!(
                    " More are not always better: with {}, {}.",
                    grouped(larger.workers as u64),
                    figure(larger)
                );
            }
            verdict
        } else if ideal.meets_slo {
            format!(
                "none of the {} that were tried, up to {}, meets the SLO. The nearest is {workers}, where {}.{}",
                counted(self.tried.len(), "size"),
                counted(self.tried.keys().max().copied().unwrap_or(most), "worker"),
                figure(&self.tried[&nearest]),
                if nearest == most { " Raise --max-workers to try more." } else { "" }
            )
        } else {
            let why = "even with an idle engine for every request and one unbounded cache";
            format!("no number of workers meets the SLO: {why}, {}.", figure(ideal))
        }
    }
}

/// With fewer workers than this, the prompts alone could not be computed in time. Agents wait, and so set no such bound.
fn least_workers(setup: &Setup, rows: &[Row], ideal: &[Outcome], slo: &[Limit]) -> usize {
    if setup.agents.is_some() || rows.iter().any(|row| row.follows_reply) {
        return 1;
    }
    let uncached = |(row, outcome): (&Row, &Outcome)| {
        row.input_tokens - outcome.served.and_then(|served| served.cached_tokens).unwrap_or(0)
    };
    let mut prompts: Vec<_> = rows.iter().zip(ideal).map(uncached).collect();
    prompts.sort_unstable();
    let span_ms = rows.last().map_or(0.0, |row| row.at_ms);
    let rate = setup.ideal_engine().prefill_rate;
    let needed = |FirstTokens { share, within_ms }| {
        let tokens: f64 = prompts.iter().take((prompts.len() as f64 * share) as usize).copied().map(f64::from).sum();
        (tokens / rate * 1e3 / (span_ms + within_ms)) as usize
    };
    slo.iter().filter_map(Limit::first_tokens_within).map(needed).fold(1, usize::max)
}

pub fn find_workers(
    setup: &Setup,
    rows: &[Row],
    Contender { label, routing }: &Contender,
    slo: &[Limit],
    most: usize,
    progress: &(dyn Fn() + Sync),
) -> anyhow::Result<Sizing> {
    let mut search = Search { setup: setup.steady(), rows, routing, slo, progress, tried: BTreeMap::new() };
    let usual = search.setup.workers.min(most);
    let outcomes = search.outcomes(usual)?;
    search.tried.insert(usual, search.point(usual, &outcomes));
    let ideal_outcomes = limit(setup.ideal_engine(), rows, &[&outcomes]);
    let ideal = search.point(0, &ideal_outcomes);
    let larger = |size: usize| [2, 4].map(|times| (size * times).min(most));

    if ideal.meets_slo || search.fewest().is_some() {
        // With a worker for each request, further ones would only stand idle.
        let top = most.min(rows.len().max(usual));
        search.climb(least_workers(setup, rows, &ideal_outcomes, slo).min(top), top)?;
        if let Some(fewest) = search.fewest() {
            search.try_sizes([fewest - 1].into_iter().filter(|size| *size > 0).chain(larger(fewest)))?;
        }
    } else {
        // Without hope, a few more sizes still show where the curve levels off.
        search.try_sizes(larger(usual))?;
    }

    let workers = search.fewest();
    let nearest = search.nearest();
    let sustained = match workers {
        Some(fewest) => search.sustain(fewest, most)?,
        None => Sustained::default(),
    };
    let verdict = format!("With {label}, {}{}", search.verdict(&ideal, most), sustained.doubt);
    let curve = search.tried.into_values().collect();
    Ok(Sizing { policy: label.clone(), workers, nearest, sustained_workers: sustained.workers, verdict, curve })
}
