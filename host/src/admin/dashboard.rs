//! A read-only page that shows the fleet, the policies and recent decisions.
//!
//! Its files hold no data, so they need no key. The page asks for one when `/admin/overview` does.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Redirect;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use pointsman_core::cache::events::CacheSource;
use pointsman_core::cluster::WorkerReport;
use pointsman_core::decisions::DecisionSummary;
use pointsman_core::filters::FilterStatus;
use pointsman_core::fleet::Pool;
use pointsman_core::policy::Counts;
use pointsman_core::supervisor::PolicyStatus;
use serde::Serialize;
use utoipa::ToSchema;

use super::state::Admin;
use super::timeline::Sample;

const RECENT_DECISIONS: usize = 50;
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 6] = [
    ("/dashboard", "text/html; charset=utf-8", include_str!("dashboard/page/index.html")),
    ("/dashboard/style.css", "text/css", include_str!("dashboard/page/style.css")),
    ("/dashboard/main.js", "text/javascript", include_str!("dashboard/page/main.js")),
    ("/dashboard/chart.js", "text/javascript", include_str!("dashboard/page/chart.js")),
    ("/dashboard/dom.js", "text/javascript", include_str!("dashboard/page/dom.js")),
    ("/dashboard/panels.js", "text/javascript", include_str!("dashboard/page/panels.js")),
];

pub fn files() -> axum::Router<Arc<Admin>> {
    let start = axum::Router::new().route("/", get(Redirect::temporary("dashboard")));
    FILES.into_iter().fold(start, |routes, (path, kind, text)| {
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
    workers: Vec<WorkerRow>,
    policies: Vec<PolicyRow>,
    filters: Vec<FilterStatus>,
    timeline: Vec<Sample>,
    decisions: Vec<DecisionSummary>,
}

#[derive(Serialize, ToSchema)]
struct WorkerRow {
    url: Arc<str>,
    worker_type: Pool,
    model: Option<Arc<str>>,
    is_healthy: bool,
    in_flight: u32,
    prefill_tokens: u64,
    requests: u64,
    /// Over the replies that report cached tokens.
    hit_rate: Option<f64>,
    cache_source: CacheSource,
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
    let policies = admin.router().statuses().into_iter().map(|(status, deployment)| {
        let Counts { branches, faults, .. } = deployment.counts();
        PolicyRow { status, branches, faults }
    });
    Overview {
        version: env!("CARGO_PKG_VERSION"),
        active_requests: admin.pipeline.active_requests(),
        held_requests: report.held_requests,
        workers: report.workers.iter().map(describe).collect(),
        policies: policies.collect(),
        filters: admin.router().filters().iter().map(|filter| filter.status()).collect(),
        timeline: admin.timeline.samples(),
        decisions: admin.router().decisions().newest(RECENT_DECISIONS).iter().map(|it| it.summary()).collect(),
    }
}

fn describe(WorkerReport { worker, load, accuracy, placements, cache_source, .. }: &WorkerReport) -> WorkerRow {
    WorkerRow {
        url: worker.name.clone(),
        worker_type: worker.spec.pool,
        model: worker.base_model(),
        is_healthy: worker.is_healthy(),
        in_flight: load.in_flight,
        prefill_tokens: load.prefill_tokens.0,
        requests: *placements,
        hit_rate: Some(accuracy.reported_total / accuracy.prompt_total).filter(|rate| rate.is_finite()),
        cache_source: *cache_source,
    }
}
