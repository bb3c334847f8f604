//! `GET /metrics`: the counters, and gauges read at this moment so that none outlives its worker.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::response::IntoResponse;
use http::{StatusCode, header};
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Counter, CounterVec, Gauge, GaugeVec, Opts, Registry, TextEncoder};

use super::budgets::{budgets, known_tenants};
use super::state::Admin;
use super::waiters::{Waiter, by_tenant, waiters};
use crate::net::ApiError;
use pointsman_core::cluster::{Cluster, Report, WorkerReport};
use pointsman_core::counters::{MetricKind, Series};
use pointsman_core::fleet::Reading;
use pointsman_core::routing::{self, Filter, Table};
use pointsman_protocol::engines::Condition;
use pointsman_protocol::text::printable;

type PerWorker = (&'static str, &'static str, fn(&WorkerReport) -> f64);

const WORKER_GAUGES: &[PerWorker] = &[
    ("healthy", "1 when the worker is up and its breaker is not open", |w| u8::from(w.worker.is_healthy()).into()),
    ("draining", "1 while the worker is drained", |w| u8::from(w.worker.is_draining()).into()),
    ("stale", "1 while the engine lacks a weight update", |w| {
        u8::from(w.worker.condition() == Condition::Stale).into()
    }),
    ("breaker_open", "1 while the worker's breaker is open", |w| u8::from(w.worker.breaker().is_open()).into()),
    ("in_flight", "Requests sent and not finished", |w| w.load.in_flight.into()),
    ("prefill_tokens", "Uncached prompt tokens still to be prefilled", |w| w.load.prefill_tokens.as_f64()),
    ("active_tokens", "Prompt tokens of the requests in flight", |w| w.load.active_tokens.as_f64()),
    ("sessions", "Live sessions last served by the worker", |w| w.load.sessions.into()),
    ("resident_sessions", "Sessions whose histories the worker is keeping", |w| w.load.resident_sessions.into()),
    ("resident_tokens", "Their tokens, with what they share counted once", |w| w.load.resident_tokens.as_f64()),
    ("kv_capacity_tokens", "The KV capacity that the engine reports, or 0", |w| w.load.kv_capacity.as_f64()),
    ("prefill_tokens_per_second", "The learned prefill rate", |w| w.prefill_rate.value),
    ("prefill_rate_is_default", "1 until a prefill rate has been learned", |w| {
        u8::from(w.prefill_rate.is_default).into()
    }),
    ("cache_capacity_tokens", "The learned reach of the worker's prefix cache", |w| w.cache_capacity.value),
    ("cache_capacity_is_default", "1 until that reach has been learned", |w| {
        u8::from(w.cache_capacity.is_default).into()
    }),
    ("serving", "0 while the engine is busy, paused, asleep, faulted or stale", |w| {
        u8::from(w.worker.condition() == Condition::Serving).into()
    }),
];

const WORKER_COUNTERS: &[PerWorker] = &[
    ("requests_total", "Requests placed on the worker", |w| w.placements as f64),
    ("failed_tries_total", "Tries at the worker that failed", |w| w.worker.failures() as f64),
    ("prompt_tokens_total", "Prompt tokens in replies that report cached tokens", |w| w.accuracy.prompt_total),
    ("predicted_cached_tokens_total", "Cached tokens predicted for those replies", |w| w.accuracy.predicted_total),
    ("reported_cached_tokens_total", "Cached tokens that those replies report", |w| w.accuracy.reported_total),
];

type Reported = (&'static str, &'static str, fn(&Reading) -> Option<f64>);

/// A worker has these only while its engine's report is fresh.
const ENGINE_GAUGES: &[Reported] = &[
    ("engine_running", "Requests that the engine reports as running", |r| r.running),
    ("engine_waiting", "Requests that the engine reports as waiting", |r| r.waiting),
    ("engine_kv_usage", "The share of its KV memory that the engine reports as in use", |r| r.kv_usage),
    ("external_requests", "Reported requests that did not come through the gateway", |r| r.external),
];

/// Prometheus metrics
#[utoipa::path(
    get, path = "/metrics", operation_id = "getMetrics",
    security(()),
    responses((status = 200, description = "Done", body = String))
)]
pub async fn metrics(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, ApiError> {
    // With a thousand workers this takes milliseconds.
    let text = tokio::task::spawn_blocking(move || render(&admin)).await.map_err(|cause| cause.to_string());
    let text = text.and_then(|text| text.map_err(|cause| cause.to_string()));
    let text = text.map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

fn render(admin: &Admin) -> prometheus::Result<String> {
    let now = Registry::new();
    let report = admin.cluster().report();
    per_worker(&now, admin, &report)?;
    let waiters = waiters(&admin.pipeline);
    of_gateway(&now, admin, &report, &waiters)?;
    let table = admin.router().table();
    per_policy(&now, &table)?;
    per_tenant(&now, admin, &waiters)?;
    per_model(&now, admin)?;
    let filters: Vec<_> = table.filters().chain(table.own_filters()).cloned().collect();
    per_filter(&now, &filters, &report)?;

    let families = [admin.pipeline.metrics.registry.gather(), now.gather(), of_rules(admin.cluster())];
    TextEncoder::new().encode_to_string(&families.concat())
}

fn of_gateway(now: &Registry, admin: &Admin, report: &Report, waiters: &[Waiter]) -> prometheus::Result<()> {
    let longest = Gauge::new("pointsman_longest_wait_seconds", "Of the requests that are held or queued now")?;
    longest.set(waiters.first().map_or(0.0, |waiter| waiter.waited_ms / 1e3));
    now.register(Box::new(longest))?;
    for (name, help, value) in [
        ("pointsman_active_requests", "Requests admitted and not finished", admin.pipeline.active_requests()),
        ("pointsman_queued_requests", "Requests waiting to be admitted", admin.pipeline.queued_requests()),
        ("pointsman_buffered_bytes", "Request bodies in memory", admin.pipeline.buffered.used()),
        ("pointsman_held_requests", "Requests that are held, by a rule or for a tenant's cap", report.held_requests),
        ("pointsman_held_bytes", "The bodies of held requests", report.held_bytes),
        ("pointsman_prefix_index_bytes", "Memory of the prefix index", report.index_bytes),
        (
            "pointsman_waiting_sessions",
            "Sessions that wait to be admitted",
            admin.router().waiting_sessions().values().sum(),
        ),
        ("pointsman_policy_revision", "The revision of the policies and filters", admin.store.revision() as usize),
        (
            "pointsman_counters",
            "The counters that rules keep, one for each name, key and window",
            admin.cluster().counters.count(),
        ),
        ("pointsman_sessions", "Live client sessions", report.sessions),
    ] {
        let gauge = Gauge::new(name, help)?;
        gauge.set(value as f64);
        now.register(Box::new(gauge))?;
    }
    let dropped = Counter::new("pointsman_log_lines_dropped_total", "Lines lost because the log was not read in time")?;
    dropped.inc_by(admin.dropped_log_lines.dropped_lines() as f64);
    now.register(Box::new(dropped))
}

fn per_policy(now: &Registry, table: &Table) -> prometheus::Result<()> {
    let opts = Opts::new("pointsman_policy_info", "The policy of each scope");
    let policies = GaugeVec::new(opts, &["scope", "policy", "sha256", "digest", "state"])?;
    for (status, _) in table.statuses() {
        let policy = &status.policy;
        let labels: [&str; 5] =
            [&status.scope, &policy.name, &policy.sha256, digest(&status.origin), status.state.name()];
        policies.with_label_values(&labels).set(1.0);
    }
    now.register(Box::new(policies))
}

/// The rules' own metrics. One name's series can differ in their labels, which the library's collectors do not allow.
fn of_rules(cluster: &Cluster) -> Vec<MetricFamily> {
    let mut families: Vec<MetricFamily> = Vec::new();
    for (Series { name, kind, labels }, value) in cluster.rule_metrics.all() {
        let pair = |(name, text)| {
            let mut pair = LabelPair::default();
            pair.set_name(name);
            pair.set_value(text);
            pair
        };
        let mut metric = Metric::from_label(labels.into_iter().map(pair).collect());
        let (name, kind) = match kind {
            MetricKind::Counter => {
                let mut counter = proto::Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
                (format!("pointsman_rule_{name}_total"), MetricType::COUNTER)
            }
            MetricKind::Gauge => {
                let mut gauge = proto::Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
                (format!("pointsman_rule_{name}"), MetricType::GAUGE)
            }
        };
        match families.last_mut().filter(|family| family.name() == name) {
            Some(family) => family.mut_metric().push(metric),
            None => {
                let mut family = MetricFamily::default();
                family.set_name(name);
                family.set_help("A rule's own metric".to_owned());
                family.set_field_type(kind);
                family.set_metric(vec![metric]);
                families.push(family);
            }
        }
    }
    families
}

/// The digest of a policy from a registry, and otherwise nothing.
fn digest(origin: &str) -> &str {
    origin.strip_prefix("oci://").and_then(|reference| reference.rsplit_once('@')).map_or("", |(_, digest)| digest)
}

fn per_worker(now: &Registry, admin: &Admin, report: &Report) -> prometheus::Result<()> {
    const LABELS: &[&str] = &["worker", "worker_type"];
    let opts = |name: &str, help: &str| Opts::new(format!("pointsman_worker_{name}"), help);
    let workers = || report.workers.iter().map(|w| (w, [&*w.worker.name, w.worker.spec.pool.name()]));
    for (name, help, value) in WORKER_GAUGES {
        let gauges = GaugeVec::new(opts(name, help), LABELS)?;
        for (worker, labels) in workers() {
            gauges.with_label_values(&labels).set(value(worker));
        }
        now.register(Box::new(gauges))?;
    }

    let cluster = admin.cluster();
    let time = cluster.now();
    let silent = GaugeVec::new(
        opts("silent_seconds", "How long it has sent nothing for its requests, once that is too long"),
        LABELS,
    )?;
    for (worker, labels) in workers() {
        let silence = admin.timeline.symptoms(worker, time).silence;
        silent.with_label_values(&labels).set(silence.map_or(0.0, |silence| silence.time.as_secs().round()));
    }
    now.register(Box::new(silent))?;

    let fresh = workers().filter_map(|(w, labels)| Some((cluster.gauges().get(w.worker.slot(), time)?, labels)));
    let readings: Vec<_> = fresh.collect();
    for (name, help, value) in ENGINE_GAUGES {
        let gauges = GaugeVec::new(opts(name, help), LABELS)?;
        for (reading, labels) in &readings {
            if let Some(value) = value(reading) {
                gauges.with_label_values(labels).set(value);
            }
        }
        now.register(Box::new(gauges))?;
    }

    for (name, help, value) in WORKER_COUNTERS {
        let counters = CounterVec::new(opts(name, help), LABELS)?;
        for (worker, labels) in workers() {
            counters.with_label_values(&labels).inc_by(value(worker));
        }
        now.register(Box::new(counters))?;
    }
    Ok(())
}

/// The counters start from when the filter last went live.
fn per_filter(now: &Registry, filters: &[Arc<Filter>], report: &Report) -> prometheus::Result<()> {
    let counters = |name: &str, help: &str, label| {
        let counters =
            CounterVec::new(Opts::new(format!("pointsman_filter_{name}_total"), help), &["scope", "filter", label])?;
        now.register(Box::new(counters.clone())).map(|()| counters)
    };
    let verdicts = counters("verdicts", "What a filter has made of the requests that it was shown", "verdict")?;
    let faults = counters("faults", "Calls to a filter that gave no verdict", "kind")?;
    let removals = counters("removals", "How often a filter has removed a worker", "worker")?;
    let held = Opts::new("pointsman_filter_held_requests", "Requests that a filter holds, by what they wait for");
    let held = GaugeVec::new(held, &["scope", "filter", "line"])?;
    now.register(Box::new(held.clone()))?;
    let backed_off = Opts::new("pointsman_filter_backed_off", "1 while a filter faults on every request");
    let backed_off = GaugeVec::new(backed_off, &["scope", "filter"])?;
    now.register(Box::new(backed_off.clone()))?;

    for filter in filters {
        let status = filter.status();
        let is_backed_off = status.state == routing::State::BackedOff;
        backed_off.with_label_values(&[&status.scope, &*status.name]).set(u8::from(is_backed_off).into());
        for (line, &count) in &status.held {
            held.with_label_values(&[&status.scope, &*status.name, line]).add(count as f64);
        }
        let add = |counters: &CounterVec, label: &str, count: u64| {
            counters.with_label_values(&[&status.scope, &*status.name, label]).inc_by(count as f64)
        };
        for (verdict, &count) in &status.verdicts {
            add(&verdicts, &verdict.to_string(), count);
        }
        for (kind, count) in filter.deployment().counts().faults {
            add(&faults, kind, count);
        }
        for WorkerReport { worker, .. } in &report.workers {
            let count = filter.removals(worker);
            if count > 0 {
                add(&removals, &worker.name, count);
            }
        }
    }
    Ok(())
}

fn per_model(now: &Registry, admin: &Admin) -> prometheus::Result<()> {
    let opts = |name: &str, help: &str| Opts::new(format!("pointsman_model_{name}"), help);
    let gauges = |name, help| {
        let gauges = GaugeVec::new(opts(name, help), &["model"])?;
        now.register(Box::new(gauges.clone())).map(|()| gauges)
    };
    let active = gauges("active_requests", "This replica's requests for the model, waiting or running")?;
    let waiting = gauges("waiting_requests", "Those that wait for the model to have a worker")?;
    let workers = gauges("workers", "The workers that take its new requests")?;
    let total = CounterVec::new(opts("requests_total", "Requests that have arrived for the model"), &["model"])?;
    now.register(Box::new(total.clone()))?;
    let fleet = admin.cluster().fleet().snapshot();
    for (name, demand) in admin.pipeline.demand.all(admin.cluster()) {
        let label = [printable(&name)];
        active.with_label_values(&label).add(demand.active.used() as f64);
        waiting.with_label_values(&label).add(demand.waiting.used() as f64);
        workers.with_label_values(&label).add(fleet.worker_count(&name) as f64);
        total.with_label_values(&label).inc_by(demand.total.load(Relaxed) as f64);
    }
    Ok(())
}

fn per_tenant(now: &Registry, admin: &Admin, waiters: &[Waiter]) -> prometheus::Result<()> {
    let gauges = |name: &str, help: &str| {
        let gauges = GaugeVec::new(Opts::new(format!("pointsman_tenant_{name}"), help), &["tenant"])?;
        now.register(Box::new(gauges.clone())).map(|()| gauges)
    };
    let in_flight = gauges("in_flight", "A tenant's requests in flight, on all replicas")?;
    let active_tokens = gauges("active_tokens", "Their prompt tokens")?;
    let held = gauges("held_requests", "A tenant's requests that this replica holds")?;
    let longest_wait = gauges("longest_wait_seconds", "Of a tenant's requests that this replica holds or queues now")?;
    let used = Opts::new("pointsman_tenant_budget_used_ratio", "The share of a tenant's limit that it has used");
    let used = GaugeVec::new(used, &["tenant", "limit"])?;
    now.register(Box::new(used.clone()))?;
    let waiters = by_tenant(waiters);
    for tenant in known_tenants(&admin.pipeline) {
        let label = [printable(&tenant.name)];
        let waited_ms = waiters.get(&*tenant.name).map_or(0.0, |waiters| waiters[0].waited_ms);
        longest_wait.with_label_values(&label).set(waited_ms / 1e3);
        for budget in budgets(&admin.pipeline, &tenant) {
            used.with_label_values(&[&*label[0], budget.name]).set(budget.used / budget.limit);
        }
        let load = admin.cluster().tenants.of(&tenant);
        held.with_label_values(&label).set(admin.cluster().held_of(&tenant) as f64);
        in_flight.with_label_values(&label).set(load.in_flight as f64);
        active_tokens.with_label_values(&label).set(load.active_tokens.as_f64());
    }
    Ok(())
}
