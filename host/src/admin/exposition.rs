//! `GET /metrics`: the counters, and gauges read at this moment so that none outlives its worker.

use std::sync::Arc;

use axum::extract::State;
use axum::response::IntoResponse;
use http::{StatusCode, header};
use prometheus::{CounterVec, Gauge, GaugeVec, Opts, Registry, TextEncoder};

use super::Admin;
use crate::fleet::Reading;
use crate::net::ApiError;
use crate::routing::{Report, Router, WorkerReport};

type PerWorker = (&'static str, &'static str, fn(&WorkerReport) -> f64);

const WORKER_GAUGES: &[PerWorker] = &[
    ("healthy", "1 when the worker is up and its breaker is not open", |w| u8::from(w.worker.is_healthy()).into()),
    ("breaker_open", "1 while the worker's breaker is open", |w| u8::from(w.worker.breaker().is_open()).into()),
    ("in_flight", "Requests sent and not finished", |w| w.load.in_flight.into()),
    ("prefill_tokens", "Uncached prompt tokens still to be prefilled", |w| w.load.prefill_tokens),
    ("active_tokens", "Prompt tokens of the requests in flight", |w| w.load.active_tokens),
    ("sessions", "Live sessions last served by the worker", |w| w.load.sessions.into()),
    ("prefill_tokens_per_second", "The learned prefill rate", |w| w.load.prefill_rate * 1e3),
    ("cache_capacity_tokens", "The learned reach of the worker's prefix cache", |w| w.cache_capacity.round()),
];

const WORKER_COUNTERS: &[PerWorker] = &[
    ("requests_total", "Requests placed on the worker", |w| w.placements as f64),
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

pub async fn metrics(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, ApiError> {
    // With a thousand workers this takes milliseconds.
    let text = tokio::task::spawn_blocking(move || render(&admin)).await.map_err(|cause| cause.to_string());
    let text = text.and_then(|text| text.map_err(|cause| cause.to_string()));
    let text = text.map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

fn render(admin: &Admin) -> prometheus::Result<String> {
    let (now, report) = (Registry::new(), admin.router.report());
    per_worker(&now, &admin.router, &report)?;
    for (name, help, value) in [
        ("pointsman_active_requests", "Requests admitted and not finished", admin.proxy.active_requests()),
        ("pointsman_queued_requests", "Requests waiting to be admitted", admin.proxy.queued_requests()),
        ("pointsman_buffered_bytes", "Request bodies in memory", admin.proxy.buffered_bytes()),
        ("pointsman_held_requests", "Requests that policies are holding", report.held_requests),
        ("pointsman_held_bytes", "The bodies of held requests", report.held_bytes),
        ("pointsman_prefix_index_bytes", "Memory of the prefix index", report.index_bytes),
        ("pointsman_sessions", "Live client sessions", report.sessions),
    ] {
        let gauge = Gauge::new(name, help)?;
        gauge.set(value as f64);
        now.register(Box::new(gauge))?;
    }
    let opts = Opts::new("pointsman_policy_info", "The policy of each scope");
    let policies = GaugeVec::new(opts, &["scope", "policy", "sha256", "digest", "state"])?;
    for status in admin.router.statuses() {
        let (policy, digest) = (&status.policy, status.digest().unwrap_or_default());
        let labels: [&str; 5] = [&status.scope, &policy.name, &policy.sha256, digest, status.state.into()];
        policies.with_label_values(&labels).set(1.0);
    }
    now.register(Box::new(policies))?;
    TextEncoder::new().encode_to_string(&[admin.router.metrics.registry.gather(), now.gather()].concat())
}

fn per_worker(now: &Registry, router: &Router, report: &Report) -> prometheus::Result<()> {
    const LABELS: &[&str] = &["worker", "worker_type"];
    let opts = |name: &str, help: &str| Opts::new(format!("pointsman_worker_{name}"), help);
    let workers = || report.workers.iter().map(|w| (w, [&*w.worker.name, w.worker.spec.pool.name()]));
    for (name, help, value) in WORKER_GAUGES {
        let gauges = GaugeVec::new(opts(name, help), LABELS)?;
        workers().for_each(|(worker, labels)| gauges.with_label_values(&labels).set(value(worker)));
        now.register(Box::new(gauges))?;
    }
    let now_ms = router.clock.now_ms();
    let fresh = workers().filter_map(|(w, labels)| Some((router.fleet.gauges.get(w.worker.slot(), now_ms)?, labels)));
    let readings: Vec<_> = fresh.collect();
    for (name, help, value) in ENGINE_GAUGES {
        let gauges = GaugeVec::new(opts(name, help), LABELS)?;
        let known = readings.iter().filter_map(|(reading, labels)| Some((value(reading)?, labels)));
        known.for_each(|(value, labels)| gauges.with_label_values(labels).set(value));
        now.register(Box::new(gauges))?;
    }
    for (name, help, value) in WORKER_COUNTERS {
        let counters = CounterVec::new(opts(name, help), LABELS)?;
        workers().for_each(|(worker, labels)| counters.with_label_values(&labels).inc_by(value(worker)));
        now.register(Box::new(counters))?;
    }
    Ok(())
}
