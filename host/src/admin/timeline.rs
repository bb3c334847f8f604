//! The last quarter of an hour, kept by the gateway so that a page has its charts as soon as it opens, and the last
//! seconds in more detail, which show what is wrong now.

mod faults;
mod recent;
mod watch;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pointsman_core::cluster::WorkerReport;
use pointsman_core::types::Time;
use serde::Serialize;

use crate::driver::unix_ms;
use crate::pipeline::Pipeline;
use crate::recording::UnservedKind;
use faults::Faults;
use recent::{Moment, Moments};
pub use recent::{Outbreak, Recent};
use watch::Watch;
pub use watch::{Silence, Symptoms};

const STEP: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 450;
/// Shares of requests and tries are taken over so many steps.
const WINDOW: usize = 5;
/// A trouble is over once so many steps in a row have been free of it, and something was served in them.
const CLEAN_STEPS: usize = 2;
/// If nothing has been served since, a trouble is forgotten after so many steps.
const MEMORY: usize = 30;

/// Counts that only grow. A page divides their differences, over whatever span suits it.
#[derive(Clone, Default, Serialize, utoipa::ToSchema)]
pub struct Sample {
    unix_ms: u64,
    /// The policies that were routing, such as `round_robin for small`.
    policies: Vec<Arc<str>>,
    /// Requests that have ended, and those of them of each [`UnservedKind`].
    finished: u64,
    failed: u64,
    shed: u64,
    refused: u64,
    abandoned: u64,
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

#[derive(Default)]
struct State {
    samples: VecDeque<Sample>,
    moments: Moments,
    /// By the worker's id.
    watches: HashMap<u64, Watch>,
    faults: Faults,
}

#[derive(Default)]
pub struct Timeline(Mutex<State>);

impl Timeline {
    /// Takes a sample at every step, and never returns.
    pub async fn record(self: Arc<Self>, pipeline: Arc<Pipeline>) {
        let mut ticks = tokio::time::interval(STEP);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.sample(&pipeline);
        }
    }

    fn sample(&self, pipeline: &Pipeline) {
        let cluster = pipeline.cluster();
        let metrics = &pipeline.metrics;
        let report = cluster.report();
        let now = cluster.now();
        let state = &mut *self.0.lock();
        let mut sample = state.samples.back().cloned().unwrap_or_default();

        // The sums over the fleet grow by each worker's growth, so that they keep what a removed one has added.
        let mut earlier = std::mem::take(&mut state.watches);
        for worker in &report.workers {
            let mut watch = earlier.remove(&worker.worker.id).unwrap_or_default();
            let growth = watch.step(worker, now, report.slowest_reply);
            sample.replied += growth.replied;
            sample.cached += growth.cached;
            state.watches.insert(worker.worker.id, watch);
        }

        let unserved = pipeline.unserved.take_tallies();
        for (cause, tally) in &unserved {
            match cause.kind {
                UnservedKind::Failed => sample.failed += tally.count,
                UnservedKind::Shed => sample.shed += tally.count,
                UnservedKind::Refused => sample.refused += tally.count,
                UnservedKind::Abandoned => sample.abandoned += tally.count,
                UnservedKind::Aborted => {}
            }
        }
        let finished = metrics.requests_so_far();
        let decisions = pipeline.router().decisions();
        let table = pipeline.router().table();
        state.moments.push(Moment {
            at: now,
            finished: finished - sample.finished,
            unserved,
            fleet_version: cluster.fleet().version(),
            rules_revision: decisions.revision.load(std::sync::atomic::Ordering::Relaxed),
            continued_so_far: metrics.continued_streams.get(),
            fallbacks_so_far: metrics.fallbacks_so_far(),
            faults: state.faults.step(&table),
        });

        let totals = decisions.totals();
        let (first_tokens, seconds) = metrics.first_tokens_so_far();
        if state.samples.len() == MAX_SAMPLES {
            state.samples.pop_front();
        }
        state.samples.push_back(Sample {
            unix_ms: unix_ms(),
            policies: table.policies_in_use(),
            finished,
            placements: totals.placements,
            placed: totals.prompt_tokens,
            expected: totals.cached_tokens,
            first_tokens,
            first_token_ms: (seconds * 1e3) as u64,
            ..sample
        });
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.0.lock().samples.clone().into()
    }

    pub fn recent(&self) -> Recent {
        self.0.lock().moments.summarize()
    }

    pub fn symptoms(&self, worker: &WorkerReport, now: Time) -> Symptoms {
        self.0.lock().watches.get(&worker.worker.id).map(|watch| watch.symptoms(worker, now)).unwrap_or_default()
    }
}
