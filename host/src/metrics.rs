//! The counters and histograms behind `/metrics`. Gauges are read from their sources at each scrape.
//!
//! The label values that policies and clients choose are capped in number.

mod changes;
mod tenants;
mod warnings;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use foldhash::HashMap;
use parking_lot::Mutex;
use pointsman_core::counters::Spent;
use pointsman_core::policy::decisions::ModelRow;
use pointsman_core::policy::{FaultKind, Kind, MAX_BRANCHES, Scope, Telemetry};
use pointsman_core::types::Millis;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::text::printable;
use prometheus::core::Collector;
use prometheus::{
    Counter, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
};

pub use changes::Change;
pub use tenants::TenantMetrics;
pub use warnings::{RefusalNotice, Warnings};

/// Further policy names are counted as [`OTHER`], and so are a policy's branches past [`MAX_BRANCHES`].
const MAX_POLICY_NAMES: usize = 128;
const OTHER: &str = "other";

const SECONDS: &[f64] =
    &[0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0];
const DECISION_SECONDS: &[f64] = &[2e-6, 5e-6, 1e-5, 2.5e-5, 1e-4, 2.5e-4, 1e-3, 1e-2, 0.1];

pub struct Metrics {
    pub registry: Registry,
    pub tenants: tenants::ByTenant,
    pub retries: IntCounterVec,
    pub continued_streams: IntCounter,
    pub worker_failures: IntCounterVec,
    pub unserved: IntCounterVec,
    swaps: IntCounterVec,
    pub changes: changes::Changes,
    pub pull_failures: IntCounter,
    pub decision_seconds: Histogram,
    pub locked_seconds: Counter,
    requests: IntCounterVec,
    tokens: IntCounterVec,
    fallbacks: IntCounterVec,
    duration: HistogramVec,
    first_token: HistogramVec,
    /// Handles for the common case, looked up once.
    routes: [OnceLock<RouteMetrics>; Route::ALL.len()],
    branches: IntCounterVec,
    faults: IntCounterVec,
    /// By policy name, then by branch.
    branches_seen: Mutex<HashMap<String, HashMap<String, IntCounter>>>,
    pub warnings: Warnings,
}

struct RouteMetrics {
    ok: IntCounter,
    duration: Histogram,
    first_token: Histogram,
}

fn registered<C: Collector + Clone + 'static>(registry: &Registry, metric: C) -> prometheus::Result<C> {
    registry.register(Box::new(metric.clone())).map(|()| metric)
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let counter = |name: &str, help: &str, labels: &[&str]| {
            registered(&registry, IntCounterVec::new(Opts::new(name, help), labels)?)
        };
        let by_route = |name: &str, help: &str| {
            let opts = HistogramOpts::new(name, help).buckets(SECONDS.into());
            registered(&registry, HistogramVec::new(opts, &["route"])?)
        };
        let decisions =
            HistogramOpts::new("pointsman_decision_duration_seconds", "Time to choose and reserve a worker");
        let first_token = HistogramOpts::new(
            "pointsman_tenant_time_to_first_token_seconds",
            "Time from a streamed request's arrival to its first token",
        );
        Ok(Self {
            tenants: tenants::ByTenant::new(
                counter("pointsman_tenant_requests_total", "Finished requests", &["tenant", "status"])?,
                registered(&registry, HistogramVec::new(first_token.buckets(SECONDS.into()), &["tenant"])?)?,
            ),
            requests: counter(
                "pointsman_requests_total",
                "Finished requests; status 499 means that the client left",
                &["route", "status"],
            )?,
            tokens: counter(
                "pointsman_tokens_total",
                "Tokens of finished requests; the cached ones are among those of the prompt",
                &["tenant", "model", "kind"],
            )?,
            fallbacks: counter(
                "pointsman_fallbacks_total",
                "Requests that went to a fallback",
                &["model", "fallback"],
            )?,
            duration: by_route("pointsman_request_duration_seconds", "Time from a request's arrival to its last byte")?,
            first_token: by_route(
                "pointsman_time_to_first_token_seconds",
                "Time from a streamed request's arrival to its first token",
            )?,
            retries: counter("pointsman_retries_total", "Requests sent again, by what went wrong", &["cause"])?,
            continued_streams: registered(
                &registry,
                IntCounter::new(
                    "pointsman_continued_streams_total",
                    "Broken streams that were sent on to another worker",
                )?,
            )?,
            worker_failures: counter("pointsman_worker_failures_total", "Attempts that failed", &["cause"])?,
            unserved: counter(
                "pointsman_unserved_requests_total",
                "Requests that failed, were refused, or were given up before any reply",
                &["kind", "cause"],
            )?,
            swaps: counter("pointsman_policy_swaps_total", "Policies put live, by cause", &["cause"])?,
            pull_failures: counter(
                "pointsman_policy_pull_failures_total",
                "Looks at a tag that gave no usable policy",
                &[],
            )?
            .with_label_values::<&str>(&[]),
            branches: counter("pointsman_policy_branch_total", "Decisions by branch", &["policy", "branch"])?,
            faults: counter("pointsman_policy_faults_total", "Calls that gave no decision", &["policy", "kind"])?,
            decision_seconds: registered(&registry, Histogram::with_opts(decisions.buckets(DECISION_SECONDS.into()))?)?,
            locked_seconds: registered(
                &registry,
                Counter::new(
                    "pointsman_decision_locked_seconds_total",
                    "The part of that time in which no other request could be decided",
                )?,
            )?,
            routes: Default::default(),
            changes: Default::default(),
            branches_seen: Mutex::default(),
            warnings: Warnings::default(),
            registry,
        })
    }

    /// For a part of the gateway that keeps its own metrics.
    pub fn register<C: Collector + Clone + 'static>(&self, metric: C) -> prometheus::Result<C> {
        registered(&self.registry, metric)
    }

    pub fn counter(&self, name: &str, help: &str) -> prometheus::Result<IntCounter> {
        self.register(IntCounter::new(name, help)?)
    }

    pub fn gauge(&self, name: &str, help: &str) -> prometheus::Result<IntGauge> {
        self.register(IntGauge::new(name, help)?)
    }

    fn route(&self, route: Route) -> &RouteMetrics {
        self.routes[route as usize].get_or_init(|| RouteMetrics {
            ok: self.requests.with_label_values(&[route.name(), "200"]),
            duration: self.duration.with_label_values(&[route.name()]),
            first_token: self.first_token.with_label_values(&[route.name()]),
        })
    }

    pub fn request_finished(&self, route: Route, status: u16, seconds: f64) {
        let handles = self.route(route);
        handles.duration.observe(seconds);
        match status {
            200 => handles.ok.inc(),
            _ => self.requests.with_label_values(&[route.name(), &status.to_string()]).inc(),
        }
    }

    pub fn tokens_spent(&self, tenant: Option<&TenantMetrics>, model: &str, spent: Spent) {
        let tenant = tenant.map_or("", |tenant| &tenant.label);
        let model = printable(model);
        for (kind, tokens) in
            [("prompt", spent.prompt), ("cached", spent.cached.unwrap_or(0.0)), ("output", spent.output)]
        {
            self.tokens.with_label_values(&[tenant, &model, kind]).inc_by(tokens as u64);
        }
    }

    pub fn fell_back(&self, ModelRow { name, fallback_for, .. }: &ModelRow) {
        let model = fallback_for.as_deref().unwrap_or_default();
        self.fallbacks.with_label_values(&[printable(model), printable(name)]).inc();
    }

    pub fn first_token(&self, route: Route, seconds: f64) {
        self.route(route).first_token.observe(seconds);
    }

    pub fn requests_so_far(&self) -> u64 {
        self.routes.iter().filter_map(OnceLock::get).map(|route| route.duration.get_sample_count()).sum()
    }

    /// By the model that was wanted and its fallback.
    pub fn fallbacks_so_far(&self) -> BTreeMap<[String; 2], u64> {
        let count = |series: &prometheus::proto::Metric| {
            let label = |name| series.get_label().iter().find(|label| label.name() == name).map(|label| label.value());
            Some(([label("model")?.to_owned(), label("fallback")?.to_owned()], series.get_counter().get_value() as u64))
        };
        self.fallbacks.collect().iter().flat_map(|family| family.get_metric()).filter_map(count).collect()
    }

    /// How many first tokens there have been, and their seconds together.
    pub fn first_tokens_so_far(&self) -> (u64, f64) {
        let histograms = self.routes.iter().filter_map(OnceLock::get).map(|route| &route.first_token);
        histograms.fold((0, 0.0), |(count, sum), histogram| {
            (count + histogram.get_sample_count(), sum + histogram.get_sample_sum())
        })
    }
}

impl Telemetry for Metrics {
    fn decided(&self, policy: &str, branch: Option<&str>, took: Millis, locked: Millis) {
        self.decision_seconds.observe(took.as_secs());
        self.locked_seconds.inc_by(locked.as_secs());
        let Some(branch) = branch else { return };
        let mut seen = self.branches_seen.lock();
        if let Some(counter) = seen.get(policy).and_then(|branches| branches.get(branch)) {
            return counter.inc();
        }

        let policy = capped_label(policy, &seen, MAX_POLICY_NAMES);
        let branches = seen.entry(policy.to_owned()).or_default();
        let branch = capped_label(branch, branches, MAX_BRANCHES);
        let counter = || self.branches.with_label_values(&[policy, &printable(branch)]);
        branches.entry(branch.to_owned()).or_insert_with(counter).inc();
    }

    fn faulted(&self, policy: &str, kind: FaultKind) {
        let mut seen = self.branches_seen.lock();
        let policy = capped_label(policy, &seen, MAX_POLICY_NAMES);
        seen.entry(policy.to_owned()).or_default();
        self.faults.with_label_values(&[policy, kind.name()]).inc();
    }

    fn changed(&self, scope: &Scope, kind: Kind, name: &str, cause: &'static str) {
        if kind == Kind::Policy && cause != "removal" {
            self.swaps.with_label_values(&[cause]).inc();
        }
        self.changes.push(scope, kind, name, cause);
    }
}

/// The value itself if it has been seen or there is room for it, and otherwise [`OTHER`].
fn capped_label<'a, T>(value: &'a str, seen: &HashMap<String, T>, limit: usize) -> &'a str {
    if seen.contains_key(value) || seen.len() < limit { value } else { OTHER }
}
