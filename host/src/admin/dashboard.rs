//! A read-only page that shows the fleet, the policies and recent decisions.
//!
//! Its files hold no data, so they need no key. The page asks for one when `/admin/overview` does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::extract::State;
use axum::response::Redirect;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use pointsman_core::cache::events::CacheSource;
use pointsman_core::cluster::WorkerReport;
use pointsman_core::decisions::DecisionSummary;
use pointsman_core::fleet::{Pool, Reading};
use pointsman_core::policy::Counts;
use pointsman_core::request::tenants::Tenant;
use pointsman_core::routing::FilterStatus;
use pointsman_core::routing::PolicyStatus;
use pointsman_core::routing::ShadowReport;
use pointsman_protocol::engines::Condition;
use serde::Serialize;
use utoipa::ToSchema;

use super::replies::TrialStatus;
use super::state::Admin;
use super::timeline::Sample;
use crate::metrics::{Change, TenantMetrics};

const RECENT_DECISIONS: usize = 50;
/// A worker that fails this share of its tries is shown as sick.
const ERRING: f64 = 0.1;
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!("/dashboard/", $name, ".js"), "text/javascript", include_str!(concat!("dashboard/page/", $name, ".js")))),*]
    };
}

pub fn files() -> axum::Router<Arc<Admin>> {
    let start = axum::Router::new().route("/", get(Redirect::temporary("dashboard")));
    let start = start.route("/dashboard/", get(Redirect::temporary("../dashboard")));
    let others = [
        ("/dashboard", "text/html; charset=utf-8", include_str!("dashboard/page/index.html")),
        ("/dashboard/style.css", "text/css", include_str!("dashboard/page/style.css")),
    ];
    let scripts =
        scripts!["api", "chart", "decisions", "dom", "explanation", "fleet", "main", "policies", "rollouts", "trouble"];
    others.into_iter().chain(scripts).fold(start, |routes, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    })
}

#[derive(Default, Serialize, ToSchema)]
pub struct Overview {
    version: &'static str,
    active_requests: usize,
    held_requests: usize,
    queued_requests: usize,
    /// Why it is not ready, if it is not.
    unreadiness: Option<String>,
    /// By what they wait for.
    waiting_sessions: BTreeMap<String, usize>,
    workers: Vec<WorkerRow>,
    policies: Vec<PolicyRow>,
    filters: Vec<FilterStatus>,
    changes: Vec<Change>,
    tenants: Vec<TenantRow>,
    revision: u64,
    shadows: Vec<ShadowReport>,
    trial: Option<TrialStatus>,
    timeline: Vec<Sample>,
    decisions: Vec<DecisionSummary>,
}

#[derive(Serialize, ToSchema)]
struct WorkerRow {
    url: Arc<str>,
    worker_type: Pool,
    model: Option<Arc<str>>,
    rank: Option<u32>,
    is_healthy: bool,
    /// `up`, `down`, `breaker open`, `faulted`, `asleep`, `paused`, `busy` or `erring`.
    state: &'static str,
    /// Of its tries in about the last minute.
    error_rate: f64,
    /// As its engine reports them, and those of them that others have sent.
    running: Option<f64>,
    waiting: Option<f64>,
    external: Option<f64>,
    kv_usage: Option<f64>,
    in_flight: u32,
    prefill_tokens: u64,
    resident_sessions: u32,
    resident_tokens: u64,
    /// 0 if its engine does not report it.
    kv_capacity_tokens: u64,
    requests: u64,
    /// Over the replies that report cached tokens.
    hit_rate: Option<f64>,
    cache_source: CacheSource,
}

#[derive(Serialize, ToSchema)]
struct TenantRow {
    name: Arc<str>,
    in_flight: u64,
    /// These three are since the start.
    requests: u64,
    refused: u64,
    first_token_ms: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct PolicyRow {
    status: PolicyStatus,
    branches: BTreeMap<String, u64>,
    faults: BTreeMap<&'static str, u64>,
}

/// What the dashboard shows
#[utoipa::path(
    get, path = "/admin/overview", operation_id = "getOverview",
    responses((status = 200, description = "Done", body = Overview))
)]
pub async fn overview(State(admin): State<Arc<Admin>>) -> Json<Overview> {
    // With a thousand workers this takes milliseconds.
    Json(tokio::task::spawn_blocking(move || gather(&admin)).await.unwrap_or_default())
}

fn gather(admin: &Admin) -> Overview {
    let report = admin.cluster().report();
    let table = admin.router().table();
    let statuses = table.statuses();
    let default = statuses[0].1.clone();
    let policies = statuses.into_iter().enumerate().map(|(at, (status, deployment))| {
        // A scope that has given way to the default has no decisions of its own.
        let is_own = at == 0 || !Arc::ptr_eq(&deployment, &default);
        let Counts { branches, faults, .. } = if is_own { deployment.counts() } else { Counts::default() };
        PolicyRow { status, branches, faults }
    });
    Overview {
        version: env!("CARGO_PKG_VERSION"),
        active_requests: admin.pipeline.active_requests(),
        held_requests: report.held_requests,
        queued_requests: admin.pipeline.queued_requests(),
        unreadiness: admin.pipeline.unreadiness(),
        changes: admin.pipeline.metrics.changes.all(),
        tenants: admin.pipeline.metrics.tenants.all().into_iter().map(|(name, it)| tenant(admin, name, &it)).collect(),
        waiting_sessions: admin.router().waiting_sessions(),
        workers: report.workers.iter().map(|it| describe(admin, it)).collect(),
        policies: policies.collect(),
        filters: table.filters().map(|filter| filter.status()).collect(),
        revision: admin.store.revision(),
        shadows: table.shadows().map(|shadow| shadow.report()).collect(),
        trial: admin.store.trial_status(),
        timeline: admin.timeline.samples(),
        decisions: admin.router().decisions().newest(RECENT_DECISIONS).iter().map(|it| it.summary()).collect(),
    }
}

fn tenant(admin: &Admin, name: Arc<str>, metrics: &TenantMetrics) -> TenantRow {
    let [requests, refused] = metrics.finished.each_ref().map(|count| count.load(Relaxed));
    let mean_ms = metrics.first_token.get_sample_sum() * 1e3 / metrics.first_token.get_sample_count() as f64;
    let in_flight = admin.cluster().tenants.of(&Tenant::new(&name, 1.0, None)).in_flight;
    TenantRow { name, in_flight, requests, refused, first_token_ms: Some(mean_ms).filter(|ms| ms.is_finite()) }
}

fn describe(
    admin: &Admin,
    WorkerReport { worker, load, accuracy, placements, cache_source, .. }: &WorkerReport,
) -> WorkerRow {
    let error_rate = admin.timeline.error_rate(worker.id);
    let Reading { running, waiting, external, kv_usage, .. } =
        admin.cluster().gauges().get(worker.slot(), admin.cluster().now()).unwrap_or_default();
    let state = match worker.condition() {
        _ if !worker.engine.is_up() => "down",
        _ if worker.breaker().is_open() => "breaker open",
        _ if worker.is_draining() => "draining",
        Condition::Stale => "stale",
        Condition::Faulted => "faulted",
        Condition::Asleep => "asleep",
        Condition::Paused => "paused",
        Condition::Busy => "busy",
        Condition::Serving if error_rate >= ERRING => "erring",
        Condition::Serving => "up",
    };
    WorkerRow {
        rank: worker.rank(),
        state,
        error_rate,
        running,
        waiting,
        external,
        kv_usage,
        url: worker.name.clone(),
        worker_type: worker.spec.pool,
        model: worker.base_model(),
        is_healthy: worker.is_healthy(),
        in_flight: load.in_flight,
        prefill_tokens: load.prefill_tokens.0,
        resident_sessions: load.resident_sessions,
        resident_tokens: load.resident_tokens.0,
        kv_capacity_tokens: load.kv_capacity.0,
        requests: *placements,
        hit_rate: Some(accuracy.reported_total / accuracy.prompt_total).filter(|rate| rate.is_finite()),
        cache_source: *cache_source,
    }
}
