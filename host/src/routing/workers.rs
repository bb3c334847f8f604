//! Keeps the fleet and the ledger in step, and reports on both.

use std::sync::Arc;

use super::Router;
use crate::cache::Accuracy;
use crate::fleet::{Engine, FleetFull, Load, Worker, WorkerSpec};

pub struct WorkerReport {
    pub worker: Arc<Worker>,
    pub load: Load,
    pub placements: u64,
    pub accuracy: Accuracy,
    /// Tokens that its cache is believed to hold.
    pub cache_capacity: f64,
    /// Where knowledge of its cache comes from: "estimate", "events" or "unmatched_events".
    pub cache_source: &'static str,
}

pub struct Report {
    pub workers: Vec<WorkerReport>,
    pub index_bytes: usize,
    pub sessions: usize,
    pub held_requests: usize,
    pub held_bytes: usize,
}

impl Router {
    /// Adds a worker or changes its settings. It gets requests once its engine is up.
    pub fn add_worker(&self, spec: WorkerSpec) -> Result<Arc<Worker>, FleetFull> {
        let worker = self.fleet.add(spec, |worker| self.ledger.lock().open(worker))?;
        self.ledger.lock().reweigh(&worker);
        Ok(worker)
    }

    /// The engine has restarted or been flushed, so none of its ranks has anything cached.
    pub fn forget_cache(&self, engine: &Engine) {
        let slots = engine.slots();
        let mut ledger = self.ledger.lock();
        for slot in slots {
            ledger.index.forget(slot);
            ledger.events.doubt(slot);
        }
    }

    pub fn report(&self) -> Report {
        let roster = self.fleet.roster();
        let mut loads = Vec::new();
        let mut ledger = self.ledger.lock();
        ledger.settle(self.clock.now_ms());
        ledger.copy_loads(&mut loads);
        let of = |worker: &Arc<Worker>| WorkerReport {
            worker: worker.clone(),
            load: loads[worker.slot()],
            placements: ledger.accounts[worker.slot()].placements,
            accuracy: ledger.accounts[worker.slot()].accuracy,
            cache_capacity: ledger.index.capacity(worker.slot()),
            cache_source: ledger.events.source(worker.slot()),
        };
        Report {
            workers: roster.workers.iter().map(of).collect(),
            index_bytes: ledger.index.bytes() + ledger.events.bytes(),
            sessions: ledger.sessions.total(),
            held_requests: self.held_requests.used(),
            held_bytes: self.held_bytes.used(),
        }
    }
}
