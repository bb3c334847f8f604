//! Turns the blocks' figures into intervals and a verdict.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::figures::{Block, Figures};
use super::plan::{Measure, Plan};
use crate::types::interval;

/// Neighbouring blocks are not quite independent, so 95% would find too many differences that are not there.
const CONFIDENCE: f64 = 0.99;
/// A smaller difference is no reason to change, or to keep from changing.
const LEAST_CHANGE: f64 = 0.01;
/// A candidate that loses a share of requests greater by this is not better, however fast the rest are.
const MORE_LOST: f64 = 0.005;
/// With a say in a smaller share of its blocks' requests, a difference is not the candidate's doing.
const LEAST_DECIDED: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum TrialVerdict {
    Running,
    Better,
    Worse,
    Inconclusive,
    Aborted,
}

/// The candidate's against the live arm's, with its interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
    /// Then 0.1 is a tenth more. Otherwise it is the plain difference of two shares.
    pub is_relative: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Arms {
    pub live: Option<f64>,
    pub candidate: Option<f64>,
    /// None with fewer than two pairs of blocks that both have the figure.
    pub difference: Option<Difference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TrialReport {
    pub verdict: TrialVerdict,
    pub reason: Option<String>,
    pub measure: Measure,
    pub confidence: f64,
    /// What the verdict rests on: the mean of the measure, where a lost request counts as slower than any that was served.
    pub score_ms: Arms,
    pub requests: Arms,
    /// Means and tails of the served requests.
    pub total_ms: Arms,
    pub total_p99_ms: Arms,
    pub ttft_ms: Arms,
    pub ttft_p99_ms: Arms,
    /// Requests served in a second.
    pub throughput: Arms,
    pub hit_rate: Arms,
    /// The share that was refused, failed, or given up by its client.
    pub errors: Arms,
}

impl TrialReport {
    /// As in "round_robin was 28% slower".
    pub fn describe(&self, candidate: &str) -> String {
        let percent = self.score_ms.difference.map_or(0.0, |difference| difference.estimate.abs() * 100.0);
        let to_what = if self.measure == Measure::Ttft { " to the first token" } else { "" };
        let loses_more = if loses_more(&self.errors) { ", counting the requests that it lost" } else { "" };
        let reason = self.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        match self.verdict {
            TrialVerdict::Running => format!("{candidate} is on trial"),
            TrialVerdict::Better => format!("{candidate} was {percent:.0}% faster{to_what}{reason}"),
            TrialVerdict::Worse => format!("{candidate} was {percent:.0}% slower{to_what}{loses_more}"),
            TrialVerdict::Inconclusive => format!("{candidate} was neither clearly better nor clearly worse{reason}"),
            TrialVerdict::Aborted => format!("The trial of {candidate} was aborted{reason}"),
        }
    }
}

fn loses_more(errors: &Arms) -> bool {
    errors.live.zip(errors.candidate).is_some_and(|(live, candidate)| candidate > live + MORE_LOST)
}

struct Samples<'a> {
    /// The live arm's block first.
    pairs: Vec<[&'a Block; 2]>,
    arms: [Block; 2],
}

impl Samples<'_> {
    /// A ratio where the figure scales with the load, since that drifts.
    fn compare(&self, is_relative: bool, figure: impl Fn(&Block) -> Option<f64>) -> Arms {
        let figure = |block: &Block| figure(block).filter(|value| value.is_finite());
        let of_pair = |[live, candidate]: &[&Block; 2]| {
            let (live, candidate) = figure(live).zip(figure(candidate))?;
            Some(if is_relative { (candidate / live).ln() } else { candidate - live }).filter(|it| it.is_finite())
        };
        let differences: Vec<_> = self.pairs.iter().filter_map(of_pair).collect();
        let difference = interval(&differences, CONFIDENCE).map(|values| {
            let [low, estimate, high] =
                values.map(|value| if is_relative { value.exp_m1().min(f64::MAX) } else { value.clamp(-1.0, 1.0) });
            Difference { estimate, low, high, is_relative }
        });
        Arms { live: figure(&self.arms[0]), candidate: figure(&self.arms[1]), difference }
    }
}

/// Only whole pairs of the first `done` blocks count.
pub fn analyse(plan: &Plan, figures: &Figures, done: usize) -> TrialReport {
    let in_order = |(pair, [a, b]): (usize, &'_ [Block; 2])| {
        if plan.is_candidates(pair * 2) { [b, a].map(Block::clone) } else { [a, b].map(Block::clone) }
    };
    let pairs: Vec<_> =
        figures.blocks[..done.min(figures.blocks.len())].as_chunks().0.iter().enumerate().map(in_order).collect();
    let mut arms = <[Block; 2]>::default();
    pairs.iter().for_each(|pair| arms.iter_mut().zip(pair).for_each(|(arm, block)| arm.merge(block)));
    let samples = Samples { pairs: pairs.iter().map(<[Block; 2]>::each_ref).collect(), arms };

    let measured = |block: &Block| match plan.measure {
        Measure::Total => (block.total_ms, block.totals.quantile(1.0)),
        Measure::Ttft => (block.ttft_ms, block.ttfts.quantile(1.0)),
    };
    let slowest = samples.arms.iter().filter_map(|arm| measured(arm).1).fold(0.0, f64::max);
    let score_ms = samples.compare(true, |it| Some((measured(it).0 + it.lost_ms + it.lost * slowest) / it.requests()));
    let errors = samples.compare(false, |it| Some(it.lost / it.requests()));
    let (verdict, reason) = match score_ms.difference {
        _ if figures.aborted.is_some() => (TrialVerdict::Aborted, figures.aborted.as_deref()),
        _ if !figures.is_complete => (TrialVerdict::Running, None),
        None => (TrialVerdict::Inconclusive, Some("too few blocks had any requests")),
        _ if figures.candidate_decisions < samples.arms[1].requests() * LEAST_DECIDED => {
            (TrialVerdict::Inconclusive, Some("the candidate decided too few of the requests in its blocks"))
        }
        Some(it) if it.low > 0.0 && it.estimate > LEAST_CHANGE => (TrialVerdict::Worse, None),
        Some(it) if it.high >= 0.0 || it.estimate > -LEAST_CHANGE => {
            (TrialVerdict::Inconclusive, Some("the difference is within the noise; more blocks would narrow that"))
        }
        Some(_) if loses_more(&errors) => (TrialVerdict::Inconclusive, Some("it is faster, but loses more requests")),
        Some(_) => (TrialVerdict::Better, None),
    };
    let mut throughput = samples.compare(true, |it| Some(it.served / plan.measured().as_secs()));
    [&mut throughput.live, &mut throughput.candidate]
        .into_iter()
        .flatten()
        .for_each(|sum| *sum /= pairs.len().max(1) as f64);
    TrialReport {
        verdict,
        reason: reason.map(str::to_owned),
        measure: plan.measure,
        confidence: CONFIDENCE,
        score_ms,
        requests: samples.compare(true, |it| Some(it.requests())),
        total_ms: samples.compare(true, |it| Some(it.total_ms / it.served)),
        total_p99_ms: samples.compare(true, |it| it.totals.quantile(0.99)),
        ttft_ms: samples.compare(true, |it| Some(it.ttft_ms / it.served)),
        ttft_p99_ms: samples.compare(true, |it| it.ttfts.quantile(0.99)),
        throughput,
        hit_rate: samples.compare(false, |it| Some(it.cached_tokens / it.prompt_tokens)),
        errors,
    }
}
