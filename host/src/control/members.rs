//! Changes who is in the fleet, for the admin routes, the config file and discovery alike: one change at a time,
//! checked whole before any of it is made. A change costs in proportion to the engines that it touches.
//!
//! Callers need not know of the ranks that `--dp-aware` finds: an engine's URL stands for all of them.

mod sources;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::{StreamExt, stream};
use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::{Address, BaseUrl, Census, Conflict, MAX_WORKERS, Ranks, Worker, WorkerSpec};
use tokio::sync::{Mutex, MutexGuard};

use super::orders::Orders;
use crate::config::entry::WorkerDefaults;
use crate::net::Keys;
use crate::sources::probes::Prober;
pub use sources::{Source, SourceChanges};

/// How long workers that leave stay for those that replace them to answer a first probe.
const HANDOVER: Duration = Duration::from_secs(2);
const CONCURRENT_PROBES: usize = 64;

pub struct Members {
    pub defaults: WorkerDefaults,
    cluster: Arc<Cluster>,
    prober: Arc<Prober>,
    turn: Mutex<()>,
    /// The admin keys seal the workers' keys in the orders.
    pub(super) admin_keys: Arc<Keys>,
    orders: ArcSwap<Orders>,
    /// By the engine's URL.
    sources: parking_lot::Mutex<HashMap<String, Arc<Source>>>,
    /// Counts the changes of `orders` and `sources`.
    version: AtomicU64,
}

/// The right to change the fleet. What is read while it is held stays true, except that ranks may be found.
pub struct Turn<'a> {
    members: &'a Members,
    _held: MutexGuard<'a, ()>,
}

/// A change that has been checked.
pub struct FleetChange<'a> {
    turn: Turn<'a>,
    leaving: HashSet<Arc<str>>,
    arriving: Vec<WorkerSpec>,
    engines: HashSet<BaseUrl>,
}

impl Members {
    pub fn new(
        cluster: Arc<Cluster>,
        prober: Arc<Prober>,
        defaults: WorkerDefaults,
        admin_keys: Arc<Keys>,
    ) -> Arc<Self> {
        let configured: Vec<_> = cluster.fleet().snapshot().workers.iter().map(|worker| worker.spec.clone()).collect();
        let members = Self {
            defaults,
            cluster,
            prober,
            turn: Mutex::default(),
            admin_keys,
            orders: ArcSwap::default(),
            sources: Default::default(),
            version: AtomicU64::default(),
        };
        members.set_sources(Source::changes(&[], &configured));
        Arc::new(members)
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub async fn turn(&self) -> Turn<'_> {
        Turn { members: self, _held: self.turn.lock().await }
    }

    /// Probes those engines that are not up yet, and returns why one of them cannot be used.
    pub async fn probe(&self, workers: &[Arc<Worker>]) -> Option<String> {
        let mut engines = HashSet::new();
        let waiting = workers.iter().filter(|worker| !worker.engine.is_up() && engines.insert(&worker.engine.base));
        let probes: Vec<_> = waiting.map(|worker| self.prober.probe(worker)).collect();
        let results: Vec<_> = stream::iter(probes).buffer_unordered(CONCURRENT_PROBES).collect().await;
        results.into_iter().find_map(Result::err)
    }

    fn workers_at(&self, engines: &HashSet<BaseUrl>) -> Vec<Arc<Worker>> {
        engines.iter().flat_map(|base| self.cluster.fleet().workers_at(base)).collect()
    }
}

fn is_among(names: &HashSet<Arc<str>>, worker: &Worker) -> bool {
    names.contains(&worker.name) || (worker.spec.ranks == Ranks::Found && names.contains(worker.engine.base.as_str()))
}

impl<'a> Turn<'a> {
    /// A worker that both leaves and arrives stays, with its load and cache, and takes the new settings.
    pub fn plan(self, leaving: HashSet<Arc<str>>, arriving: Vec<WorkerSpec>) -> Result<FleetChange<'a>, Box<Conflict>> {
        let fleet = self.members.cluster.fleet();
        let base_of = |name: &Arc<str>| {
            fleet
                .named(name)
                .map(|worker| worker.engine.base.clone())
                .or_else(|| Some(name.parse::<Address>().ok()?.base))
        };
        let engines =
            leaving.iter().filter_map(base_of).chain(arriving.iter().map(|spec| spec.address.base.clone())).collect();

        fleet.change(|| {
            let present = self.members.workers_at(&engines);
            let mut census = Census::beside(fleet.size() - present.len());
            let staying = present.iter().filter(|worker| !is_among(&leaving, worker)).map(|worker| worker.spec.clone());
            let resolved = arriving.iter().flat_map(|spec| fleet.resolve(spec.clone()));
            for spec in staying.chain(resolved) {
                census.count(&spec)?;
            }
            Ok::<_, Box<Conflict>>(())
        })?;
        Ok(FleetChange { turn: self, leaving, arriving, engines })
    }
}

impl FleetChange<'_> {
    /// For a change that the config file or discovery makes. An engine that has an order gets the workers that it names.
    pub async fn apply(mut self, sources: SourceChanges) -> Result<Vec<Arc<Worker>>, Box<Conflict>> {
        let members = self.turn.members;
        members.set_sources(sources);
        let mut ordered = HashMap::new();
        for base in &self.engines {
            if let Ok(Some(specs)) = members.ordered_workers(base) {
                ordered.insert(base.clone(), specs);
            }
        }
        self.arriving.retain(|spec| !ordered.contains_key(&spec.address.base));
        self.arriving.extend(ordered.into_values().flatten());
        self.make().await
    }

    /// Returns the workers that arrived. The requests of those that leave run on to their end.
    pub(super) async fn make(&mut self) -> Result<Vec<Arc<Worker>>, Box<Conflict>> {
        let members = self.turn.members;
        let fleet = members.cluster.fleet();
        let names = |follows_engine: bool| -> HashSet<Arc<str>> {
            let specs = self.arriving.iter().filter(|spec| spec.follows_engine() == follows_engine);
            specs.map(|spec| spec.name().into()).collect()
        };
        let following = names(true);
        let fixed = names(false);

        // An engine that was kept whole gives way to its ranks.
        let follows = |worker: &Worker| worker.spec.ranks != Ranks::Whole && is_among(&following, worker);
        let stays = |worker: &Worker| follows(worker) || fixed.contains(&worker.name);
        let leaves = |worker: &Arc<Worker>| is_among(&self.leaving, worker) && !stays(worker);
        let remove = || {
            for worker in members.workers_at(&self.engines).into_iter().filter(leaves) {
                members.cluster.remove_worker(&worker);
                tracing::info!(worker = &*worker.name, "the worker is removed; its requests run to their end");
            }
        };

        let arrived: Result<Vec<_>, _> = fleet.change(|| {
            let arriving: Vec<_> = self.arriving.iter().flat_map(|spec| fleet.resolve(spec.clone())).collect();
            if fleet.size() + arriving.len() > MAX_WORKERS {
                remove();
            }
            arriving.into_iter().map(|spec| members.cluster.add_worker(spec)).collect()
        });
        let arrived = arrived.map_err(Conflict::from)?;

        if members.workers_at(&self.engines).iter().any(leaves) {
            _ = tokio::time::timeout(HANDOVER, members.probe(&arrived)).await;
            fleet.change(remove);
        }
        Ok(arrived)
    }
}
