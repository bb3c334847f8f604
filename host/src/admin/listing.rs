//! The routes that show the fleet.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use pointsman_core::cluster::{Cluster, WorkerReport};
use pointsman_core::fleet::{Address, Health, Pool, Worker};
use serde::Serialize;
use utoipa::ToSchema;

use super::problem::Problem;
use super::replies::{CacheInfo, EngineGauges, Estimates, PoolSizes, WorkerInfo, WorkerList};
use super::state::Admin;

pub type Target = Result<Path<String>, PathRejection>;

pub fn id(worker: &Worker) -> String {
    format!("{:016x}", worker.id)
}

pub fn named(target: Target) -> Result<String, Problem> {
    target.map(|Path(named)| named).map_err(|_| Problem::invalid("the path is not UTF-8"))
}

fn at_least_one(workers: Vec<Arc<Worker>>) -> Result<Vec<Arc<Worker>>, Problem> {
    if workers.is_empty() {
        return Err(Problem::no_worker("no worker has that id or URL; GET /workers lists them"));
    }
    Ok(workers)
}

impl Admin {
    /// The worker with this id or URL. A URL without a rank means all the ranks of its engine.
    pub(super) fn find(&self, named: &str) -> Vec<Arc<Worker>> {
        let fleet = self.cluster().fleet();
        let by_id = u64::from_str_radix(named, 16).ok().and_then(|id| fleet.by_id(id));
        if let Some(worker) = by_id.filter(|worker| id(worker) == named) {
            return vec![worker];
        }
        let Ok(Address { base, rank, .. }) = named.parse() else { return Vec::new() };
        fleet.workers_at(&base).into_iter().filter(|worker| rank.is_none() || worker.rank() == rank).collect()
    }

    /// Like [`Self::find`], among the removed workers that still have requests.
    fn find_leaving(&self, named: &str) -> Vec<Arc<Worker>> {
        let address = named.parse::<Address>().ok();
        let is_at = |worker: &Worker, Address { base, rank, .. }: &Address| {
            worker.engine.base == *base && (rank.is_none() || worker.rank() == *rank)
        };
        let mut leaving = self.cluster().fleet().leaving();
        leaving.retain(|worker| id(worker) == named || address.as_ref().is_some_and(|address| is_at(worker, address)));
        leaving
    }

    /// Never an empty list.
    pub(super) fn targets(&self, target: Target) -> Result<Vec<Arc<Worker>>, Problem> {
        at_least_one(self.find(&named(target)?))
    }

    pub(super) fn describe(&self, workers: &[Arc<Worker>]) -> Vec<WorkerInfo> {
        self.cluster().fleet().apply_marks();
        self.cluster().report_on(workers).workers.iter().map(|report| describe(self.cluster(), report)).collect()
    }
}

fn describe(cluster: &Cluster, report: &WorkerReport) -> WorkerInfo {
    let WorkerReport { worker, load, accuracy, .. } = report;
    let spec = &worker.spec;
    let state = worker.engine.state();
    let models = worker.models();
    let owner = state.models.iter().chain(&*models).find_map(|model| model.card["owned_by"].as_str());
    let gauges = cluster.gauges().get(worker.slot(), cluster.now()).map(|reading| EngineGauges {
        route: state.gauge_route.map(str::to_owned),
        running: reading.running,
        waiting: reading.waiting,
        external: reading.external,
        kv_usage: reading.kv_usage,
        adapters: reading.adapters.map(|names| names.to_vec()),
    });
    let is_removed = cluster.fleet().by_id(worker.id).is_none();
    let status = match state.health {
        _ if is_removed => "removed",
        Health::Starting => "pending",
        _ if worker.is_healthy() => "ready",
        _ => "not_ready",
    };
    let numeric_label = |name| spec.labels.get(name).and_then(|label| label.parse().ok());
    WorkerInfo {
        id: id(worker),
        url: worker.name.clone(),
        base_url: worker.engine.base.to_string(),
        rank: worker.rank(),
        worker_type: spec.pool,
        model_id: worker.base_model().unwrap_or_else(|| "unknown".into()),
        models: spec.models.clone(),
        served_models: models.iter().map(|model| model.id.clone()).collect(),
        is_healthy: worker.is_healthy() && !is_removed,
        draining: worker.is_draining() || is_removed,
        weight_version: state.weight_version(),
        status: status.to_owned(),
        condition: worker.condition().name().to_owned(),
        load: load.in_flight,
        weight: spec.weight,
        labels: spec.labels.clone(),
        bootstrap_port: spec.bootstrap_port,
        kv_capacity: Some(load.kv_capacity.0).filter(|tokens| *tokens > 0),
        priority: numeric_label("priority").unwrap_or_else(|| 50.into()),
        cost: numeric_label("cost").or_else(|| serde_json::Number::from_f64(1.0)).unwrap_or_else(|| 1.into()),
        connection_mode: "http".to_owned(),
        runtime_type: owner.map(str::to_owned),
        job_status: None,
        engine: state.gauge_format.or(owner).map(str::to_owned),
        gauges,
        cache: CacheInfo {
            source: report.cache_source,
            prompt_tokens: accuracy.prompt_total as u64,
            predicted_tokens: accuracy.predicted_total as u64,
            reported_tokens: accuracy.reported_total as u64,
        },
        estimates: Estimates {
            prefill_tokens_per_second: report.prefill_rate,
            cache_capacity_tokens: report.cache_capacity,
            bytes_per_token: report.bytes_per_token,
        },
    }
}

/// The fleet
#[utoipa::path(get, path = "/workers", operation_id = "listWorkers", responses((status = 200, description = "Done", body = WorkerList)))]
pub async fn all(State(admin): State<Arc<Admin>>) -> Json<WorkerList> {
    let workers = admin.describe(&admin.cluster().fleet().listed());
    let [regular_count, prefill_count, decode_count] =
        Pool::ALL.map(|pool| workers.iter().filter(|worker| worker.worker_type == pool).count());
    let stats = PoolSizes { prefill_count, decode_count, regular_count };
    Json(WorkerList { total: workers.len(), workers, stats, admission_gaps: admin.router().admission_gaps() })
}

/// For an engine with ranks: the first of them, and all of them under `workers`.
#[derive(Serialize, ToSchema)]
pub struct WorkerWithRanks {
    #[serde(flatten)]
    first: WorkerInfo,
    workers: Vec<WorkerInfo>,
}

/// One worker, by its id or its URL
#[utoipa::path(
    get, path = "/workers/{worker}", operation_id = "getWorker", params(("worker" = String, Path)),
    responses((status = 200, description = "Done", body = WorkerWithRanks))
)]
pub async fn one(State(admin): State<Arc<Admin>>, target: Target) -> Result<Json<WorkerWithRanks>, Problem> {
    let named = named(target)?;
    let workers = admin.describe(&at_least_one([admin.find(&named), admin.find_leaving(&named)].concat())?);
    Ok(Json(WorkerWithRanks { first: workers[0].clone(), workers }))
}

#[derive(Serialize, ToSchema)]
pub struct WorkerUrls {
    urls: Vec<Arc<str>>,
}

/// The workers' URLs
#[utoipa::path(get, path = "/list_workers", operation_id = "listWorkerUrls", responses((status = 200, description = "Done", body = WorkerUrls)))]
pub async fn urls(State(admin): State<Arc<Admin>>) -> Json<WorkerUrls> {
    Json(WorkerUrls {
        urls: admin.cluster().fleet().snapshot().workers.iter().map(|worker| worker.name.clone()).collect(),
    })
}

#[derive(Serialize, ToSchema)]
pub struct Loads {
    workers: Vec<WorkerLoad>,
}

#[derive(Serialize, ToSchema)]
struct WorkerLoad {
    worker: Arc<str>,
    worker_type: Pool,
    /// Tokens in flight, as in SMG, or -1 for an engine that is not up.
    load: i64,
    details: LoadDetails,
}

#[derive(Serialize, ToSchema)]
struct LoadDetails {
    in_flight: u32,
    prefill_tokens: u64,
    sessions: u32,
}

/// The gateway's count of each worker's load
#[utoipa::path(get, path = "/get_loads", operation_id = "getLoads", responses((status = 200, description = "Done", body = Loads)))]
pub async fn loads(State(admin): State<Arc<Admin>>) -> Json<Loads> {
    let of = |WorkerReport { worker, load, .. }: &WorkerReport| WorkerLoad {
        worker: worker.name.clone(),
        worker_type: worker.spec.pool,
        load: if worker.engine.is_up() { load.active_tokens.0.cast_signed() } else { -1 },
        details: LoadDetails {
            in_flight: load.in_flight,
            prefill_tokens: load.prefill_tokens.0,
            sessions: load.sessions,
        },
    };
    Json(Loads { workers: admin.cluster().report().workers.iter().map(of).collect() })
}
