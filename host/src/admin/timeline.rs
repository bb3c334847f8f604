//! The last quarter of an hour, kept by the gateway so that a page has its charts as soon as it opens.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;

use crate::pipeline::Pipeline;
use pointsman_core::policy::Deployment;
use pointsman_core::supervisor::PolicyStatus;

const STEP: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 450;

/// Counts that grow, unless a worker is removed. A page divides their differences, over whatever span suits it.
#[derive(Clone, Default, Serialize, utoipa::ToSchema)]
pub struct Sample {
    unix_ms: u64,
    placements: u64,
    /// Prompt tokens of all placements, and those of them that were expected in cache.
    placed: u64,
    expected: u64,
    /// Prompt tokens of the replies that report cached tokens, and those cached tokens.
    replied: u64,
    cached: u64,
    first_tokens: u64,
    first_token_ms: u64,
    /// A policy that has gone live since the last sample.
    #[serde(skip_serializing_if = "Option::is_none")]
    swap: Option<String>,
}

#[derive(Default)]
pub struct Timeline(Mutex<VecDeque<Sample>>);

impl Timeline {
    /// It never returns.
    pub async fn record(self: Arc<Self>, pipeline: Arc<Pipeline>) {
        let (router, metrics) = (pipeline.router(), &pipeline.metrics);
        let (mut swaps, mut live) = (metrics.swaps_so_far(), router.statuses());
        let mut ticks = tokio::time::interval(STEP);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let (before, earlier) = (swaps, std::mem::replace(&mut live, router.statuses()));
            swaps = metrics.swaps_so_far();
            let is_old = |it: &&_| earlier.iter().any(|old| is_same_policy(old, it));
            // A push of what was live already is a swap too.
            let swapped = live.iter().find(|it| !is_old(it)).or(live.first()).filter(|_| swaps != before);
            self.push(Sample { swap: swapped.map(|(_, it)| it.name.to_string()), ..sample(&pipeline) });
            ticks.tick().await;
        }
    }

    fn push(&self, sample: Sample) {
        let mut samples = self.0.lock();
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(sample);
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.0.lock().clone().into()
    }
}

fn is_same_policy(a: &(PolicyStatus, Arc<Deployment>), b: &(PolicyStatus, Arc<Deployment>)) -> bool {
    a.0.scope == b.0.scope && a.1.is_same_as(&b.1)
}

fn sample(pipeline: &Pipeline) -> Sample {
    let (workers, totals) = (pipeline.cluster().report().workers, pipeline.router().decisions().totals());
    let (first_tokens, seconds) = pipeline.metrics.first_tokens_so_far();
    Sample {
        unix_ms: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
        placements: totals.placements,
        placed: totals.prompt_tokens,
        expected: totals.cached_tokens,
        replied: workers.iter().map(|it| it.accuracy.prompt_total as u64).sum(),
        cached: workers.iter().map(|it| it.accuracy.reported_total as u64).sum(),
        first_tokens,
        first_token_ms: (seconds * 1e3) as u64,
        swap: None,
    }
}
