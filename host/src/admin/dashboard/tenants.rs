//! How each tenant stands.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use utoipa::ToSchema;

use crate::admin::budgets::{Budget, budgets, known_tenants};
use crate::admin::waiters::{Waiter, by_tenant};
use crate::pipeline::Pipeline;

#[derive(Serialize, ToSchema)]
pub struct TenantRow {
    pub name: Arc<str>,
    /// On all replicas.
    in_flight: u64,
    max_in_flight: Option<u32>,
    /// In this gateway.
    waiting: usize,
    longest_wait_ms: Option<f64>,
    pub budgets: Vec<Budget>,
    /// Since the start.
    requests: u64,
    /// The requests since the start that were not served, whatever the cause.
    refused: u64,
    /// The mean since the start.
    first_token_ms: Option<f64>,
}

pub fn rows(pipeline: &Pipeline, waiters: &[Waiter]) -> Vec<TenantRow> {
    let waiters = by_tenant(waiters);
    let metrics: HashMap<_, _> = pipeline.metrics.tenants.all().into_iter().collect();
    let mut rows = Vec::new();
    for tenant in known_tenants(pipeline) {
        let metrics = metrics.get(&tenant.name);
        let waiters = waiters.get(&*tenant.name);
        let first_tokens = metrics.map(|metrics| &metrics.first_token).filter(|times| times.get_sample_count() > 0);
        rows.push(TenantRow {
            name: tenant.name.clone(),
            in_flight: pipeline.cluster().tenants.of(&tenant).in_flight,
            max_in_flight: tenant.max_in_flight(),
            waiting: waiters.map_or(0, Vec::len),
            longest_wait_ms: waiters.map(|waiters| waiters[0].waited_ms),
            budgets: budgets(pipeline, &tenant),
            requests: metrics.map_or(0, |metrics| metrics.finished.load(Relaxed)),
            refused: metrics.map_or(0, |metrics| metrics.unserved.load(Relaxed)),
            first_token_ms: first_tokens.map(|times| times.get_sample_sum() * 1e3 / times.get_sample_count() as f64),
        });
    }
    rows
}
