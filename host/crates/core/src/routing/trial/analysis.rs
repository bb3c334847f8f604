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

/// The candidate's figure against the live arm's, with a confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
    /// If true, 0.1 is a tenth more. Otherwise the figures are the plain difference of two shares.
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

/// One block of each arm, or the sum of several.
#[derive(Default)]
struct Pair {
    live: Block,
    candidate: Block,
}

struct Samples {
    pairs: Vec<Pair>,
    sum: Pair,
}

/// How the two arms' figures are compared.
#[derive(Clone, Copy, PartialEq)]
enum Compare {
    /// For a figure that scales with the load, since the load drifts.
    Ratio,
    /// For a share.
    Difference,
}

impl Samples {
    /// A last block that completes no pair is left out.
    fn new(plan: &Plan, blocks: &[Block]) -> Self {
        let mut pairs = Vec::new();
        let mut sum = Pair::default();
        let (chunks, _) = blocks.as_chunks::<2>();
        for (number, [first, second]) in chunks.iter().enumerate() {
            let (live, candidate) = if plan.is_candidate_block(number * 2) { (second, first) } else { (first, second) };
            sum.live.merge(live);
            sum.candidate.merge(candidate);
            pairs.push(Pair { live: live.clone(), candidate: candidate.clone() });
        }
        Self { pairs, sum }
    }

    fn compare(&self, by: Compare, figure: impl Fn(&Block) -> Option<f64>) -> Arms {
        let is_relative = by == Compare::Ratio;
        let figure = |block: &Block| figure(block).filter(|value| value.is_finite());
        let of_pair = |pair: &Pair| {
            let live = figure(&pair.live)?;
            let candidate = figure(&pair.candidate)?;
            let difference = if is_relative { (candidate / live).ln() } else { candidate - live };
            difference.is_finite().then_some(difference)
        };

        let differences: Vec<_> = self.pairs.iter().filter_map(of_pair).collect();
        let difference = interval(&differences, CONFIDENCE).map(|values| {
            let [low, estimate, high] =
                values.map(|value| if is_relative { value.exp_m1().min(f64::MAX) } else { value.clamp(-1.0, 1.0) });
            Difference { estimate, low, high, is_relative }
        });
        Arms { live: figure(&self.sum.live), candidate: figure(&self.sum.candidate), difference }
    }

    /// See [`TrialReport::score_ms`].
    fn score_ms(&self, measure: Measure) -> Arms {
        let served_ms = |block: &Block| match measure {
            Measure::Total => block.total_ms,
            Measure::Ttft => block.ttft_ms,
        };
        let slowest_in = |block: &Block| match measure {
            Measure::Total => block.totals.quantile(1.0),
            Measure::Ttft => block.ttfts.quantile(1.0),
        };
        let slowest = [&self.sum.live, &self.sum.candidate].into_iter().filter_map(slowest_in).fold(0.0, f64::max);
        self.compare(Compare::Ratio, |block| {
            Some((served_ms(block) + block.lost_ms + block.lost * slowest) / block.requests())
        })
    }

    fn throughput(&self, plan: &Plan) -> Arms {
        let sums = self.compare(Compare::Ratio, |block| Some(block.served / plan.measured().as_secs()));
        let mean = |sum: f64| sum / self.pairs.len().max(1) as f64;
        Arms { live: sums.live.map(mean), candidate: sums.candidate.map(mean), ..sums }
    }
}

/// The verdict, and the reason for it.
fn judge<'a>(
    figures: &'a Figures,
    samples: &Samples,
    score_ms: &Arms,
    errors: &Arms,
) -> (TrialVerdict, Option<&'a str>) {
    if let Some(reason) = &figures.aborted {
        return (TrialVerdict::Aborted, Some(reason));
    }
    if !figures.is_complete {
        return (TrialVerdict::Running, None);
    }

    let inconclusive = |reason| (TrialVerdict::Inconclusive, Some(reason));
    let Some(difference) = score_ms.difference else { return inconclusive("too few blocks had any requests") };
    if figures.candidate_decisions < samples.sum.candidate.requests() * LEAST_DECIDED {
        inconclusive("the candidate decided too few of the requests in its blocks")
    } else if difference.low > 0.0 && difference.estimate > LEAST_CHANGE {
        (TrialVerdict::Worse, None)
    } else if difference.high >= 0.0 || difference.estimate > -LEAST_CHANGE {
        inconclusive("the difference is within the noise; more blocks would narrow that")
    } else if loses_more(errors) {
        inconclusive("it is faster, but loses more requests")
    } else {
        (TrialVerdict::Better, None)
    }
}

/// Only whole pairs of the first `done` blocks count.
pub fn analyse(plan: &Plan, figures: &Figures, done: usize) -> TrialReport {
    let samples = Samples::new(plan, &figures.blocks[..done.min(figures.blocks.len())]);
    let score_ms = samples.score_ms(plan.measure);
    let errors = samples.compare(Compare::Difference, |block| Some(block.lost / block.requests()));
    let (verdict, reason) = judge(figures, &samples, &score_ms, &errors);
    TrialReport {
        verdict,
        reason: reason.map(str::to_owned),
        measure: plan.measure,
        confidence: CONFIDENCE,
        score_ms,
        requests: samples.compare(Compare::Ratio, |block| Some(block.requests())),
        total_ms: samples.compare(Compare::Ratio, |block| Some(block.total_ms / block.served)),
        total_p99_ms: samples.compare(Compare::Ratio, |block| block.totals.quantile(0.99)),
        ttft_ms: samples.compare(Compare::Ratio, |block| Some(block.ttft_ms / block.served)),
        ttft_p99_ms: samples.compare(Compare::Ratio, |block| block.ttfts.quantile(0.99)),
        throughput: samples.throughput(plan),
        hit_rate: samples.compare(Compare::Difference, |block| Some(block.cached_tokens / block.prompt_tokens)),
        errors,
    }
}
