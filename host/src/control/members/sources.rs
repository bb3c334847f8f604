//! What the configuration and discovery say of each engine, and so which of the operator's orders hold.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use pointsman_core::fleet::{Address, BaseUrl, Marks, Pool, WorkerSpec};
use xxhash_rust::xxh3::xxh3_64;

use super::Members;
use crate::config::entry::check_pool;
use crate::control::orders::{Action, Order, Orders, Topic};

/// What has put an engine in the fleet, unless the admin port has.
pub struct Source {
    /// A change to the engine's workers holds only while this is the same.
    pub digest: u64,
    /// Only a discovered engine has this. It tells a pod from another at the same address, which no earlier order is
    /// meant for.
    pub pod: Option<u64>,
    specs: Vec<WorkerSpec>,
}

/// By the engine's URL. None for one that has lost its source.
pub type SourceChanges = HashMap<String, Option<Source>>;

impl Source {
    /// The keys are left out of its digest, since they change by themselves.
    fn configured(mut specs: Vec<WorkerSpec>) -> Self {
        specs.sort_by_key(|spec| spec.address.rank);
        let settings = specs.iter().map(|spec| {
            let WorkerSpec { address, pool, weight, labels, models, bootstrap_port, kv_capacity, ranks, .. } = spec;
            serde_json::json!([address.rank, pool, weight, labels, models, bootstrap_port, kv_capacity, ranks])
        });
        Self { digest: xxh3_64(serde_json::Value::from_iter(settings).to_string().as_bytes()), pod: None, specs }
    }

    pub fn discovered(uid: &str, spec: WorkerSpec) -> Self {
        let digest = xxh3_64(uid.as_bytes());
        Self { digest, pod: Some(digest), specs: vec![spec] }
    }

    /// What changes between one configuration's workers and the next's.
    pub fn changes<'a>(before: impl IntoIterator<Item = &'a WorkerSpec>, after: &[WorkerSpec]) -> SourceChanges {
        let mut by_engine = HashMap::<_, Vec<_>>::new();
        for spec in after {
            by_engine.entry(spec.address.base.to_string()).or_default().push(spec.clone());
        }
        let gone = before.into_iter().map(|spec| (spec.address.base.to_string(), None));
        gone.chain(by_engine.into_iter().map(|(url, specs)| (url, Some(Self::configured(specs))))).collect()
    }

    pub fn spec(&self, rank: Option<u32>) -> Option<&WorkerSpec> {
        self.specs.iter().find(|spec| spec.address.rank == rank).or(self.specs.first())
    }
}

impl Members {
    pub(in crate::control) fn orders(&self) -> Arc<Orders> {
        self.orders.load_full()
    }

    /// Changes with the orders and the sources.
    pub(in crate::control) fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    pub(in crate::control) fn source(&self, url: &str) -> Option<Arc<Source>> {
        self.sources.lock().get(url).cloned()
    }

    pub(in crate::control) fn pod(&self, url: &str) -> Option<u64> {
        self.source(url)?.pod
    }

    /// Says whether any drain, pause or update has changed.
    pub(in crate::control) fn set_orders(&self, orders: Orders) -> bool {
        let sources = self.sources.lock();
        self.orders.store(Arc::new(orders));
        self.set_marks(&sources)
    }

    pub(super) fn set_sources(&self, changes: SourceChanges) {
        let mut sources = self.sources.lock();
        for (url, source) in changes {
            match source {
                Some(source) => sources.insert(url, Arc::new(source)),
                None => sources.remove(&url),
            };
        }
        self.set_marks(&sources);
    }

    fn set_marks(&self, sources: &HashMap<String, Arc<Source>>) -> bool {
        let mut marks = Marks::default();
        let orders = self.orders.load();
        for order in orders.all().filter(|order| order.topic() != Topic::Workers) {
            let name = order.name.to_string();
            match &order.action {
                Action::Model(model) => match order.over {
                    Some(worker) => marks.expected_models.push((worker, model.clone())),
                    None => marks.known_models.push(model.clone()),
                },
                _ if !holds(order, sources.get(order.engine())) => {}
                Action::Drain => {
                    marks.draining.insert(name);
                }
                Action::Pause => {
                    marks.paused.insert(name, order.mark_id());
                }
                Action::Weights(weights) => {
                    marks.weights.insert(name, weights.mark(order.mark_id()));
                }
                Action::Workers(_) => {}
            }
        }
        self.version.fetch_add(1, Ordering::Release);
        self.cluster.set_marks(marks)
    }

    pub(in crate::control) fn is_in_force(&self, order: &Order) -> bool {
        holds(order, self.source(order.engine()).as_ref())
    }

    /// None unless the engine has an order for its workers that holds.
    pub(in crate::control) fn ordered_workers(&self, base: &BaseUrl) -> anyhow::Result<Option<Vec<WorkerSpec>>> {
        let orders = self.orders.load();
        let source = self.source(base.as_str());
        let order = orders.get(Topic::Workers, base.as_str()).filter(|order| holds(order, source.as_ref()));
        let Some(Action::Workers(workers)) = order.map(|order| &order.action) else { return Ok(None) };

        let bare = WorkerSpec::new(Address { base: base.clone(), rank: None, authorization: None }, Pool::Regular);
        let mut specs = Vec::new();
        for worker in workers {
            let given = source.as_ref().and_then(|source| source.spec(worker.rank)).unwrap_or(&bare);
            let spec = worker.onto(given.clone(), &self.admin_keys);
            specs.push(spec.context("its key was stored under another admin key; add the worker again")?);
        }
        for spec in &specs {
            self.defaults.check_address(&spec.address)?;
            check_pool(spec.pool, self.defaults.disaggregated)?;
        }
        Ok(Some(specs))
    }
}

/// Whether the order is meant for the engine that this source gives now.
fn holds(order: &Order, source: Option<&Arc<Source>>) -> bool {
    match order.topic() {
        Topic::Workers => order.over == source.map(|source| source.digest),
        _ => order.over.zip(source.and_then(|source| source.pod)).is_none_or(|(meant, pod)| meant == pod),
    }
}
