//! How each worker and each model stands.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pointsman_core::cache::events::CacheSource;
use pointsman_core::cluster::{Report, WorkerReport};
use pointsman_core::fleet::{Mishap, Pool, Reading, Worker};
use pointsman_protocol::engines::Condition;
use serde::Serialize;
use utoipa::ToSchema;

use crate::admin::state::Admin;
use crate::admin::timeline::{Silence, Symptoms};
use crate::admin::waiters::Waiter;
use crate::pipeline::Pipeline;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkerState {
    Down,
    #[serde(rename = "breaker open")]
    BreakerOpen,
    /// The worker passes its probes, and fails requests.
    Erring,
    /// The worker passes its probes, and sends nothing for its requests.
    Silent,
    Faulted,
    Stale,
    Asleep,
    Paused,
    Busy,
    /// The operator has drained the worker, and it still has requests.
    Draining,
    Drained,
    /// A removed worker is listed until its last request ends.
    Removed,
    Up,
}

impl WorkerState {
    /// Whether the operator has taken the worker out of service. `isSetAside` in `page/fleet.js` must agree.
    pub fn is_set_aside(self) -> bool {
        matches!(self, Self::Draining | Self::Drained | Self::Removed)
    }
}

#[derive(Serialize, ToSchema)]
pub struct WorkerRow {
    pub url: Arc<str>,
    worker_type: Pool,
    model: Option<Arc<str>>,
    rank: Option<u32>,
    is_healthy: bool,
    pub state: WorkerState,
    /// Why the worker is in that state, in words.
    pub cause: Option<String>,
    /// The share of its tries that failed in the last ten seconds.
    error_rate: f64,
    /// Requests as the engine reports them. `external` counts those that others have sent.
    running: Option<f64>,
    pub waiting: Option<f64>,
    pub external: Option<f64>,
    kv_usage: Option<f64>,
    pub in_flight: u32,
    prefill_tokens: u64,
    resident_sessions: u32,
    resident_tokens: u64,
    /// 0 if its engine does not report it.
    kv_capacity_tokens: u64,
    /// Since the worker was added.
    requests: u64,
    /// Since the worker was added, over the replies that report cached tokens.
    hit_rate: Option<f64>,
    cache_source: CacheSource,
    #[serde(skip)]
    pub silence: Option<Silence>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ModelDemand)]
pub struct ModelRow {
    name: Arc<str>,
    /// The workers that take the model's new requests.
    workers: usize,
    /// This replica's requests for the model. `waiting` counts those that wait in the gateway.
    active: usize,
    waiting: usize,
    /// Since the start.
    requests: u64,
}

pub fn workers(admin: &Admin, report: &Report) -> Vec<WorkerRow> {
    let removed: HashSet<_> = admin.cluster().fleet().leaving().iter().map(|worker| worker.id).collect();
    report.workers.iter().map(|worker| describe(admin, worker, removed.contains(&worker.worker.id))).collect()
}

fn describe(admin: &Admin, report: &WorkerReport, is_removed: bool) -> WorkerRow {
    let WorkerReport { worker, load, accuracy, placements, cache_source, .. } = report;
    let now = admin.cluster().now();
    let symptoms = admin.timeline.symptoms(report, now);
    let Reading { running, waiting, external, kv_usage, .. } =
        admin.cluster().gauges().get(worker.slot(), now).unwrap_or_default();
    let (state, cause) = match diagnose(worker, symptoms) {
        (WorkerState::Silent, cause) => (WorkerState::Silent, cause),
        _ if is_removed => (WorkerState::Removed, None),
        (state, _) if worker.is_draining() => {
            let cause = (state == WorkerState::Down).then(|| "it is down".to_owned());
            (if load.in_flight > 0 { WorkerState::Draining } else { WorkerState::Drained }, cause)
        }
        found => found,
    };
    WorkerRow {
        url: worker.name.clone(),
        worker_type: worker.spec.pool,
        model: worker.base_model(),
        rank: worker.rank(),
        is_healthy: worker.is_healthy(),
        state,
        cause,
        error_rate: symptoms.error_rate,
        running,
        waiting,
        external,
        kv_usage,
        in_flight: load.in_flight,
        prefill_tokens: load.prefill_tokens.0,
        resident_sessions: load.resident_sessions,
        resident_tokens: load.resident_tokens.0,
        kv_capacity_tokens: load.kv_capacity.0,
        requests: *placements,
        hit_rate: Some(accuracy.reported_total / accuracy.prompt_total).filter(|rate| rate.is_finite()),
        cache_source: *cache_source,
        silence: symptoms.silence,
    }
}

/// The worker's state and its cause, leaving aside a drain or a removal.
fn diagnose(worker: &Worker, symptoms: Symptoms) -> (WorkerState, Option<String>) {
    let mishap = |words: &str| worker.last_mishap().map(|mishap| format!("{words} {mishap}"));
    match worker.condition() {
        _ if !worker.engine.is_up() => {
            let failure = worker.engine.state().probe_failure;
            (WorkerState::Down, Some(failure.as_deref().unwrap_or("it has not answered a probe yet").to_owned()))
        }
        _ if worker.breaker().is_open() => (WorkerState::BreakerOpen, mishap("it")),
        Condition::Stale => (WorkerState::Stale, Some("it lacks the last weight update".to_owned())),
        Condition::Faulted => (WorkerState::Faulted, Some("its engine reports a fault".to_owned())),
        Condition::Asleep => (WorkerState::Asleep, None),
        Condition::Paused => (WorkerState::Paused, None),
        _ if symptoms.silence.is_some_and(|silence| silence.stalled_streams > 0) => {
            (WorkerState::Silent, Some("its streams begin, and then stall".to_owned()))
        }
        _ if symptoms.silence.is_some() => (WorkerState::Silent, None),
        _ if symptoms.is_erring => (WorkerState::Erring, mishap("it")),
        Condition::Busy => (WorkerState::Busy, Some("its health check is not answered in time".to_owned())),
        // A probe has reached the worker since.
        Condition::Serving if worker.last_mishap() == Some(Mishap::Unreachable) => (WorkerState::Up, None),
        Condition::Serving if symptoms.is_untested => (WorkerState::Up, mishap("lately it")),
        Condition::Serving => (WorkerState::Up, None),
    }
}

pub fn models(pipeline: &Pipeline, waiters: &[Waiter]) -> Vec<ModelRow> {
    let mut waiting = HashMap::<_, usize>::new();
    for model in waiters.iter().filter_map(|waiter| waiter.model.as_ref()) {
        *waiting.entry(model).or_default() += 1;
    }
    let fleet = pipeline.cluster().fleet().snapshot();
    let rows = pipeline.demand.all(pipeline.cluster()).into_iter().map(|(name, demand)| ModelRow {
        workers: fleet.worker_count(&name),
        active: demand.active.used(),
        waiting: waiting.get(&name).copied().unwrap_or(0),
        requests: demand.total.load(Relaxed),
        name,
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    rows
}
