//! The last quarter of an hour, kept by the gateway so that a page has its charts as soon as it opens.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use crate::pipeline::Pipeline;

const STEP: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 450;
/// What is left of a worker's recent counts after a step, so that they cover about a minute.
const DECAY: f64 = 0.93;

/// Counts that only grow. A page divides their differences, over whatever span suits it.
#[derive(Clone, Default, Serialize, utoipa::ToSchema)]
pub struct Sample {
    unix_ms: i64,
    /// Requests that have ended, those of them with a status of 500 or more, and those with 429.
    finished: u64,
    failed: u64,
    shed: u64,
    placements: u64,
    /// Prompt tokens of all placements, and those of them that were expected in cache.
    placed: u64,
    expected: u64,
    /// Prompt tokens of the replies that report cached tokens, and those cached tokens.
    replied: u64,
    cached: u64,
    first_tokens: u64,
    first_token_ms: u64,
}

#[derive(Clone, Copy, Default)]
struct Followed {
    /// Its prompt tokens in replies, cached tokens, placements and failures at the last sample.
    totals: [u64; 4],
    recent_placements: f64,
    recent_failures: f64,
}

#[derive(Default)]
struct State {
    samples: VecDeque<Sample>,
    /// By id. The sums over the fleet grow by each worker's growth, so that they keep what a removed one has added.
    workers: HashMap<u64, Followed>,
}

#[derive(Default)]
pub struct Timeline(Mutex<State>);

impl Timeline {
    /// It never returns.
    pub async fn record(self: Arc<Self>, pipeline: Arc<Pipeline>) {
        let mut ticks = tokio::time::interval(STEP);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.sample(&pipeline);
        }
    }

    fn sample(&self, pipeline: &Pipeline) {
        let (report, state) = (pipeline.cluster().report(), &mut *self.0.lock());
        let (mut replied, mut cached) = state.samples.back().map_or((0, 0), |last| (last.replied, last.cached));
        let earlier = std::mem::take(&mut state.workers);
        for it in report.workers {
            let totals = [
                it.accuracy.prompt_total as u64,
                it.accuracy.reported_total as u64,
                it.placements,
                it.worker.failures(),
            ];
            // One that was removed and added again starts from nothing.
            let before = earlier
                .get(&it.worker.id)
                .copied()
                .filter(|before| (0..4).all(|at| before.totals[at] <= totals[at]))
                .unwrap_or_default();
            let growth = |at: usize| totals[at] - before.totals[at];
            (replied, cached) = (replied + growth(0), cached + growth(1));
            let (recent_placements, recent_failures) = (
                before.recent_placements * DECAY + growth(2) as f64,
                before.recent_failures * DECAY + growth(3) as f64,
            );
            state.workers.insert(it.worker.id, Followed { totals, recent_placements, recent_failures });
        }
        let (totals, [finished, failed, shed]) =
            (pipeline.router().decisions().totals(), pipeline.metrics.requests_so_far());
        let (first_tokens, seconds) = pipeline.metrics.first_tokens_so_far();
        if state.samples.len() == MAX_SAMPLES {
            state.samples.pop_front();
        }
        state.samples.push_back(Sample {
            unix_ms: jiff::Timestamp::now().as_millisecond(),
            finished,
            failed,
            shed,
            placements: totals.placements,
            placed: totals.prompt_tokens,
            expected: totals.cached_tokens,
            replied,
            cached,
            first_tokens,
            first_token_ms: (seconds * 1e3) as u64,
        });
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.0.lock().samples.clone().into()
    }

    /// The share of a worker's recent tries that failed.
    pub fn error_rate(&self, worker_id: u64) -> f64 {
        let it = self.0.lock().workers.get(&worker_id).copied().unwrap_or_default();
        (it.recent_failures / it.recent_placements.max(1.0)).min(1.0)
    }
}
