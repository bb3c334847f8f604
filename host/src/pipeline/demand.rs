//! How many requests want each model, whether or not it has workers. An autoscaler goes by this.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::ServedModel;
use pointsman_core::types::{Budget, Share};

/// Past this limit, further models are counted together as [`OTHER`].
const MAX_MODELS: usize = 4096;
const OTHER: &str = "other";

pub struct ModelDemand {
    /// Counts requests from their arrival to their last byte.
    pub active: Arc<Budget>,
    /// Counts the active requests that wait for the model to have a worker.
    pub waiting: Arc<Budget>,
    pub total: AtomicU64,
}

impl Default for ModelDemand {
    fn default() -> Self {
        Self { active: Budget::new(usize::MAX), waiting: Budget::new(usize::MAX), total: AtomicU64::new(0) }
    }
}

#[derive(Default)]
pub struct Demand(ArcSwap<HashMap<Arc<str>, Arc<ModelDemand>>>);

/// An adapter needs the workers of its base model.
pub fn base_name(cluster: &Cluster, model: &ServedModel) -> Arc<str> {
    if model.adapter.is_some()
        && let Ok(base) = cluster.fleet().snapshot().model(Some(model.base()), None)
    {
        return base.id.clone();
    }
    model.id.clone()
}

impl Demand {
    fn with<T>(&self, name: &Arc<str>, read: impl FnOnce(&ModelDemand) -> T) -> T {
        loop {
            let all = self.0.load();
            let name = if all.len() < MAX_MODELS || all.contains_key(name) { &**name } else { OTHER };
            if let Some(demand) = all.get(name) {
                return read(demand);
            }
            self.0.rcu(|all| {
                let mut all = HashMap::clone(all);
                all.entry(name.into()).or_default();
                all
            });
        }
    }

    pub(super) fn count(&self, cluster: &Cluster, model: &ServedModel, account: Option<u64>) -> Share {
        self.with(&base_name(cluster, model), |demand| {
            demand.total.fetch_add(1, Relaxed);
            let mut share = demand.active.empty_share(account);
            share.overdraw(1);
            share
        })
    }

    pub(super) fn count_waiting(&self, cluster: &Cluster, model: &ServedModel) -> Share {
        self.with(&base_name(cluster, model), |demand| demand.waiting.overdraw(1))
    }

    /// Includes each model that is known, so that its series are there before its first request.
    pub fn all(&self, cluster: &Cluster) -> HashMap<Arc<str>, Arc<ModelDemand>> {
        let fleet = cluster.fleet().snapshot();
        let aliases = cluster.aliases();
        let served = fleet.served_models().filter(|model| model.adapter.is_none()).map(|model| model.id.clone());
        let named = aliases.all().flat_map(|alias| aliases.targets(alias, &alias.name, 0)).map(|target| target.model);
        let unserved = named.filter(|name| !name.contains('*') && fleet.model(Some(name), None).is_err());
        let mut all = HashMap::clone(&self.0.load());
        for name in served.chain(unserved).take(MAX_MODELS) {
            all.entry(name).or_default();
        }
        all
    }
}
