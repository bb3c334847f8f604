//! Changes who is in the fleet, for the admin routes and the config file alike: one change at a time,
//! checked whole before any of it is made.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::{Mutex, MutexGuard};

use super::WorkerDefaults;
use crate::feeds::Probes;
use crate::fleet::{Census, Conflict, MAX_WORKERS, Worker, WorkerSpec};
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

/// The right to change the fleet. What is read while it is held stays true.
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

impl<'a> Turn<'a> {
    /// A worker that both leaves and arrives stays, with its load and cache, and takes the new settings.
    pub fn plan(self, mut leaving: HashSet<Arc<str>>, arriving: Vec<WorkerSpec>) -> Result<Change<'a>, Box<Conflict>> {
        let roster = self.members.router.fleet.roster();
        let staying = roster.workers.iter().filter(|worker| !leaving.contains(&worker.name));
        let mut census = Census::default();
        for spec in staying.map(|worker| &worker.spec).chain(&arriving) {
            census.count(spec)?;
        }
        for spec in &arriving {
            leaving.remove(spec.name().as_str());
        }
        Ok(Change { turn: self, leaving, arriving })
    }
}

impl Change<'_> {
    /// Returns the workers that arrived. The requests of those that leave run on to their end.
    pub async fn apply(self) -> Result<Vec<Arc<Worker>>, Box<Conflict>> {
        let (members, router) = (self.turn.members, &self.turn.members.router);
        let remove = || {
            for worker in router.fleet.remove(|worker| self.leaving.contains(&worker.name)) {
                tracing::info!(worker = &*worker.name, "the worker is removed; its requests run to their end");
            }
        };
        if router.fleet.roster().workers.len() + self.arriving.len() > MAX_WORKERS {
            remove();
        }
        let arrived: Result<Vec<_>, _> = self.arriving.into_iter().map(|spec| router.add_worker(spec)).collect();
        let arrived = arrived.map_err(Conflict::from)?;
        if !self.leaving.is_empty() {
            _ = tokio::time::timeout(HANDOVER, members.probe(&arrived)).await;
            remove();
        }
        Ok(arrived)
    }
}
