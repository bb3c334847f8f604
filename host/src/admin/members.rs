//! Changes who is in the fleet, for the admin routes and the config file alike: one change at a time,
//! checked whole before any of it is made.
//!
//! Callers need not know of the ranks that `--dp-aware` finds: an engine's URL stands for all of them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::{Mutex, MutexGuard};

use super::WorkerDefaults;
use crate::feeds::Probes;
use crate::fleet::{Census, Conflict, MAX_WORKERS, Ranks, Worker, WorkerSpec};
use crate::routing::Router;

/// How long workers that leave stay for those that replace them to answer a first probe.
const HANDOVER: Duration = Duration::from_secs(2);
const CONCURRENT_PROBES: usize = 64;

pub struct Members {
    pub defaults: WorkerDefaults,
    router: Arc<Router>,
    probes: Arc<Probes>,
    turn: Mutex<()>,
}

/// The right to change the fleet. What is read while it is held stays true, but that ranks may be found.
pub struct Turn<'a> {
    members: &'a Members,
    _held: MutexGuard<'a, ()>,
}

/// A change that has been checked.
pub struct Change<'a> {
    turn: Turn<'a>,
    leaving: HashSet<Arc<str>>,
    arriving: Vec<WorkerSpec>,
}

impl Members {
    pub fn new(router: Arc<Router>, probes: Arc<Probes>, defaults: WorkerDefaults) -> Arc<Self> {
        Arc::new(Self { defaults, router, probes, turn: Mutex::default() })
    }

    /// From now on, an engine that was given no ranks is asked for them.
    pub fn find_ranks(&self) {
        self.probes.find_ranks();
    }

    pub async fn turn(&self) -> Turn<'_> {
        Turn { members: self, _held: self.turn.lock().await }
    }

    /// Probes those engines that are not up yet, and returns why one of them cannot be used.
    pub async fn probe(&self, workers: &[Arc<Worker>]) -> Option<String> {
        let mut engines = HashSet::new();
        let waiting = workers.iter().filter(|w| !w.engine.state().health.is_up() && engines.insert(&w.engine.base));
        let probes: Vec<_> = waiting.map(|worker| self.probes.probe(worker)).collect();
        let results: Vec<_> = stream::iter(probes).buffer_unordered(CONCURRENT_PROBES).collect().await;
        results.into_iter().find_map(Result::err)
    }
}

fn is_among(names: &HashSet<Arc<str>>, worker: &Worker) -> bool {
    names.contains(&worker.name) || (worker.spec.ranks == Ranks::Found && names.contains(worker.engine.base.as_str()))
}

impl<'a> Turn<'a> {
    /// A worker that both leaves and arrives stays, with its load and cache, and takes the new settings.
    pub fn plan(self, leaving: HashSet<Arc<str>>, arriving: Vec<WorkerSpec>) -> Result<Change<'a>, Box<Conflict>> {
        let fleet = &self.members.router.fleet;
        let (_changing, roster) = (fleet.changing.lock(), fleet.roster());
        let staying = roster.workers.iter().filter(|worker| !is_among(&leaving, worker));
        let resolved: Vec<_> = arriving.iter().flat_map(|spec| fleet.resolve(spec.clone())).collect();
        let mut census = Census::default();
        for spec in staying.map(|worker| &worker.spec).chain(&resolved) {
            census.count(spec)?;
        }
        Ok(Change { turn: self, leaving, arriving })
    }
}

impl Change<'_> {
    /// Returns the workers that arrived. The requests of those that leave run on to their end.
    pub async fn apply(self) -> Result<Vec<Arc<Worker>>, Box<Conflict>> {
        let (members, router) = (self.turn.members, &self.turn.members.router);
        let names = |follows_engine: bool| -> HashSet<Arc<str>> {
            let specs = self.arriving.iter().filter(|spec| spec.follows_engine() == follows_engine);
            specs.map(|spec| spec.name().into()).collect()
        };
        let (following, fixed) = (names(true), names(false));
        // An engine that was kept whole gives way to its ranks.
        let follows = |worker: &Worker| worker.spec.ranks != Ranks::Whole && is_among(&following, worker);
        let stays = |worker: &Worker| follows(worker) || fixed.contains(&worker.name);
        let leaves = |worker: &Worker| is_among(&self.leaving, worker) && !stays(worker);
        let remove = || {
            for worker in router.fleet.remove(leaves) {
                tracing::info!(worker = &*worker.name, "the worker is removed; its requests run to their end");
            }
        };
        let arrived: Result<Vec<_>, _> = {
            let _changing = router.fleet.changing.lock();
            let arriving: Vec<_> = self.arriving.into_iter().flat_map(|spec| router.fleet.resolve(spec)).collect();
            if router.fleet.roster().workers.len() + arriving.len() > MAX_WORKERS {
                remove();
            }
            arriving.into_iter().map(|spec| router.add_worker(spec)).collect()
        };
        let arrived = arrived.map_err(Conflict::from)?;
        if !self.leaving.is_empty() && router.fleet.roster().workers.iter().any(|worker| leaves(worker)) {
            _ = tokio::time::timeout(HANDOVER, members.probe(&arrived)).await;
            let _changing = router.fleet.changing.lock();
            remove();
        }
        Ok(arrived)
    }
}
