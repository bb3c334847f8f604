//! The routes that show the fleet. A worker has the fields of both SMG and vllm-router, and never its key.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::Admin;
use super::management::Problem;
use crate::fleet::{Address, Health, Pool, Worker};
use crate::routing::{Router, WorkerReport};

pub type Target = Result<Path<String>, PathRejection>;

/// A string, since many JSON readers round a 64-bit number.
pub fn id(worker: &Worker) -> String {
    format!("{:016x}", worker.id)
}

impl Admin {
    /// The worker with this id or URL. A URL without a rank means all the ranks of its engine.
    pub(super) fn find(&self, named: &str) -> Vec<Arc<Worker>> {
        let address = named.parse::<Address>().ok();
        let is_named = |worker: &&Arc<Worker>| {
            let is_at = |at: &Address| {
                at.base == worker.engine.base && at.rank.is_none_or(|rank| worker.spec.address.rank == Some(rank))
            };
            id(worker) == named || address.as_ref().is_some_and(is_at)
        };
        self.router.fleet.roster().workers.iter().filter(is_named).cloned().collect()
    }

    /// Never an empty list.
    pub(super) fn targets(&self, target: Target) -> Result<Vec<Arc<Worker>>, Problem> {
        let Path(named) = target.map_err(|_| Problem::invalid("the path is not UTF-8"))?;
        let found = Some(self.find(&named)).filter(|workers| !workers.is_empty());
        found.ok_or_else(|| Problem::no_worker("no worker has that id or URL; GET /workers lists them"))
    }

    pub(super) fn describe(&self, workers: &[Arc<Worker>]) -> Vec<Value> {
        let ids: HashSet<_> = workers.iter().map(|worker| worker.id).collect();
        let reports = self.router.report().workers.into_iter().filter(|report| ids.contains(&report.worker.id));
        reports.map(|report| describe(&self.router, &report)).collect()
    }
}

fn describe(router: &Router, WorkerReport { worker, load, accuracy, cache_source, .. }: &WorkerReport) -> Value {
    let (spec, state, models) = (&worker.spec, worker.engine.state(), worker.models());
    let owner = state.models.iter().chain(&*models).find_map(|model| model.card["owned_by"].as_str());
    let gauges = router.fleet.gauges.get(worker.slot(), router.clock.now_ms()).map(|reading| {
        json!({
            "route": state.gauge_route,
            "running": reading.running,
            "waiting": reading.waiting,
            "external": reading.external,
            "kv_usage": reading.kv_usage,
            "adapters": reading.adapters,
        })
    });
    let status = match state.health {
        Health::Starting => "pending",
        _ if worker.is_healthy() => "ready",
        _ => "not_ready",
    };
    let numeric_label = |name| spec.labels.get(name).and_then(|label| label.parse::<serde_json::Number>().ok());
    json!({
        "id": id(worker),
        "url": worker.name,
        "rank": spec.address.rank,
        "worker_type": spec.pool,
        "model_id": worker.base_model().as_deref().unwrap_or("unknown"),
        "models": spec.models,
        "served_models": models.iter().map(|model| &model.id).collect::<Vec<_>>(),
        "is_healthy": worker.is_healthy(),
        "status": status,
        "load": load.in_flight,
        "weight": spec.weight,
        "labels": spec.labels,
        "bootstrap_port": spec.bootstrap_port,
        "priority": numeric_label("priority").map_or(json!(50), Value::Number),
        "cost": numeric_label("cost").map_or(json!(1.0), Value::Number),
        "connection_mode": "http",
        "runtime_type": owner,
        "job_status": null,
        "engine": state.kind.or(owner),
        "gauges": gauges,
        "cache": {
            "source": cache_source,
            "prompt_tokens": accuracy.prompt_total as u64,
            "predicted_tokens": accuracy.predicted_total as u64,
            "reported_tokens": accuracy.reported_total as u64,
        },
    })
}

pub async fn all(State(admin): State<Arc<Admin>>) -> Json<Value> {
    let reports = admin.router.report().workers;
    let count = |pool| reports.iter().filter(|report| report.worker.spec.pool == pool).count();
    let [regular, prefill, decode] = Pool::ALL.map(count);
    Json(json!({
        "workers": reports.iter().map(|report| describe(&admin.router, report)).collect::<Vec<_>>(),
        "total": reports.len(),
        "stats": {"prefill_count": prefill, "decode_count": decode, "regular_count": regular},
    }))
}

/// For an engine with ranks: the first of them, and all of them under `workers`.
pub async fn one(State(admin): State<Arc<Admin>>, target: Target) -> Result<Json<Value>, Problem> {
    let workers = admin.describe(&admin.targets(target)?);
    let mut first = workers.first().cloned().ok_or_else(|| Problem::no_worker("the worker has just been removed"))?;
    first["workers"] = workers.into();
    Ok(Json(first))
}

pub async fn urls(State(admin): State<Arc<Admin>>) -> Json<Value> {
    Json(json!({"urls": admin.router.fleet.roster().workers.iter().map(|worker| &worker.name).collect::<Vec<_>>()}))
}

/// `load` is in tokens, as in SMG, and is the gateway's own count.
pub async fn loads(State(admin): State<Arc<Admin>>) -> Json<Value> {
    let of = |WorkerReport { worker, load, .. }: &WorkerReport| {
        json!({
            "worker": worker.name,
            "worker_type": worker.spec.pool,
            "load": if worker.engine.state().health.is_up() { load.active_tokens as i64 } else { -1 },
            "details": {
                "in_flight": load.in_flight,
                "prefill_tokens": load.prefill_tokens as u64,
                "sessions": load.sessions,
            },
        })
    };
    Json(json!({"workers": admin.router.report().workers.iter().map(of).collect::<Vec<_>>()}))
}
