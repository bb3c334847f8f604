//! How much of its limits on requests and tokens each tenant has used.

use std::sync::Arc;

use pointsman_core::counters::Counter;
use pointsman_core::policy::{Scope, Source};
use pointsman_core::request::tenants::Tenant;
use pointsman_core::routing::Filter;
use pointsman_core::types::Millis;
use pointsman_wasm::builtins;
use serde::Serialize;
use utoipa::ToSchema;

use crate::pipeline::Pipeline;

/// Each limit and its window. They must match the counters in `policies/rate-limit`, a component whose constants the
/// host cannot import.
const LIMITS: [(&str, Millis); 3] = [
    ("requests_per_minute", Millis(60_000.0)),
    ("tokens_per_minute", Millis(60_000.0)),
    ("tokens_per_day", Millis(86_400_000.0)),
];

/// One limit of a tenant, and its use on all replicas together.
#[derive(Serialize, ToSchema)]
pub struct Budget {
    /// Such as `tokens_per_day`.
    pub name: &'static str,
    pub limit: f64,
    pub used: f64,
}

/// The tenants that have sent a request or are configured, by name.
pub fn known_tenants(pipeline: &Pipeline) -> Vec<Arc<Tenant>> {
    let seen = pipeline.metrics.tenants.all().into_iter().map(|(name, _)| Tenant::with_separation(&name, false));
    let mut all = pipeline.tenants().configured();
    all.extend(seen.filter(|tenant| !pipeline.tenants().is_configured(&tenant.name)));
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}

/// A limit is the tenant's own, or else the lowest that a `rate_limit` filter sets for the whole gateway.
pub fn budgets(pipeline: &Pipeline, tenant: &Tenant) -> Vec<Budget> {
    let table = pipeline.router().table();
    let sets_defaults = |filter: &&Arc<Filter>| {
        let source = filter.deployment().program.source();
        filter.scope == Scope::Default && matches!(source, Source::Builtin(name) if &*name == builtins::LIMITS)
    };
    let budget = |(name, window): (&'static str, Millis)| {
        let default = |filter: &Arc<Filter>| filter.deployment().settings.shown().get(name)?.as_f64();
        let defaults = table.filters().filter(sets_defaults).filter_map(default);
        let limit = tenant.limits().named(name).and_then(|own| *own).or_else(|| defaults.reduce(f64::min))?;
        let counter = Counter::new(format!("{}.{name}", builtins::LIMITS), &tenant.name, window).ok()?;
        let used = pipeline.cluster().counters.total(&counter, None);
        used.is_finite().then_some(Budget { name, limit, used })
    };
    LIMITS.into_iter().filter_map(budget).collect()
}
