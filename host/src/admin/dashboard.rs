//! A read-only page that says what is wrong, and shows the fleet, the rules, the tenants and recent requests.

mod fleet;
mod page;
mod tenants;
mod trouble;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use pointsman_core::policy::Counts;
use pointsman_core::policy::decisions::DecisionSummary;
use pointsman_core::routing::{FilterStatus, PolicyStatus, ShadowReport, Table};
use serde::Serialize;
use utoipa::ToSchema;

use super::replies::TrialStatus;
use super::state::Admin;
use super::timeline::Sample;
use super::waiters::{self, WaitingGroup};
use crate::metrics::Change;
use crate::net::ApiError;
use crate::recording::UnservedRequest;
use fleet::{ModelRow, WorkerRow};
pub use page::files;
use tenants::TenantRow;
use trouble::Finding;

/// How many decisions, and how many unserved requests, the page lists.
const RECENT_REQUESTS: usize = 50;

#[derive(Serialize, ToSchema)]
pub struct Overview {
    version: &'static str,
    /// What is wrong and why, the gravest first.
    findings: Vec<Finding>,
    /// Over the last ten seconds.
    requests_per_second: f64,
    /// The share of the last ten seconds' requests that failed, were refused or were given up. None if no request has ended.
    error_rate: Option<f64>,
    active_requests: usize,
    held_requests: usize,
    queued_requests: usize,
    /// Since the start.
    continued_streams: u64,
    /// Why the gateway is not ready, if it is not.
    unreadiness: Option<String>,
    /// The groups that have waited longest come first.
    waiting: Vec<WaitingGroup>,
    /// The number of sessions that wait for each thing.
    waiting_sessions: BTreeMap<String, usize>,
    /// Why sessions do not take turns on some workers or on any.
    admission_gaps: Vec<String>,
    workers: Vec<WorkerRow>,
    models: Vec<ModelRow>,
    policies: Vec<PolicyRow>,
    filters: Vec<FilterStatus>,
    /// The gateway's own filters, which admit sessions and enforce tenants' limits.
    own_filters: Vec<FilterStatus>,
    changes: Vec<Change>,
    tenants: Vec<TenantRow>,
    revision: u64,
    shadows: Vec<ShadowReport>,
    trial: Option<TrialStatus>,
    timeline: Vec<Sample>,
    /// Newest first.
    decisions: Vec<DecisionSummary>,
    /// Newest first.
    unserved: Vec<UnservedRequest>,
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
pub async fn overview(State(admin): State<Arc<Admin>>) -> Result<Json<Overview>, ApiError> {
    // With a thousand workers this takes milliseconds.
    let overview = tokio::task::spawn_blocking(move || gather(&admin)).await;
    overview.map(Json).map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause))
}

fn gather(admin: &Admin) -> Overview {
    let pipeline = &*admin.pipeline;
    let table = admin.router().table();
    let report = admin.cluster().report_on(&admin.cluster().fleet().listed());
    let recent = admin.timeline.recent();
    let waiters = waiters::waiters(pipeline);
    let mut overview = Overview {
        version: env!("CARGO_PKG_VERSION"),
        findings: Vec::new(),
        requests_per_second: recent.finished as f64 / recent.span.as_secs().max(1.0),
        error_rate: (recent.finished > 0).then(|| recent.unserved as f64 / recent.finished as f64),
        active_requests: pipeline.active_requests(),
        held_requests: report.held_requests,
        queued_requests: pipeline.queued_requests(),
        continued_streams: pipeline.metrics.continued_streams.get(),
        unreadiness: pipeline.unreadiness(),
        waiting: waiters::groups(pipeline, &waiters),
        waiting_sessions: admin.router().waiting_sessions(),
        admission_gaps: admin.router().admission_gaps(),
        workers: fleet::workers(admin, &report),
        models: fleet::models(pipeline, &waiters),
        policies: policies(&table),
        filters: table.filters().map(|filter| filter.status()).collect(),
        own_filters: table.own_filters().map(|filter| filter.status()).collect(),
        changes: pipeline.metrics.changes.all(),
        tenants: tenants::rows(pipeline, &waiters),
        revision: admin.store.revision(),
        shadows: table.shadows().map(|shadow| shadow.report()).collect(),
        trial: admin.store.trial_status(),
        timeline: admin.timeline.samples(),
        decisions: admin
            .router()
            .decisions()
            .newest(RECENT_REQUESTS)
            .iter()
            .map(|decision| decision.summary())
            .collect(),
        unserved: pipeline.unserved.newest(RECENT_REQUESTS, |_| true),
    };
    let warnings = [admin.store.warnings(), pipeline.metrics.warnings.all()].concat();
    overview.findings = trouble::findings(&overview, &recent, warnings);
    overview
}

fn policies(table: &Table) -> Vec<PolicyRow> {
    let statuses = table.statuses();
    let (_, default) = &statuses[0];
    let default = default.clone();
    let rows = statuses.into_iter().enumerate().map(|(at, (status, deployment))| {
        // A scope that has given way to the default has no decisions of its own.
        let is_own = at == 0 || !Arc::ptr_eq(&deployment, &default);
        let Counts { branches, faults, .. } = if is_own { deployment.counts() } else { Counts::default() };
        PolicyRow { status, branches, faults }
    });
    rows.collect()
}
