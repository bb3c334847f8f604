//! Drives the core on one thread, in virtual time.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};

use pointsman_core::cluster::Cluster;
use pointsman_core::cluster::settings::Settings;
use pointsman_core::fleet::{Worker, WorkerSpec};
use pointsman_core::router::Router;
use pointsman_core::routing::Rules;
use pointsman_core::scheduler::{PendingRequest, Submitted};
use pointsman_core::scheduler::{RouteRequest, Update};
use pointsman_core::types::{Clock, Time};

pub struct Settled {
    /// What has become of requests, in order, each with its number.
    pub updates: Vec<(usize, Update)>,
    /// When the router has more to do.
    pub next_due: Option<Time>,
}

/// The caller knows its requests by numbers of its own.
pub struct Driver {
    pub router: Router,
    pending: HashMap<usize, PendingRequest>,
    sender: mpsc::Sender<(usize, Update)>,
    updates: mpsc::Receiver<(usize, Update)>,
}

impl Driver {
    pub fn new(settings: Settings, seed: u64, rules: Rules) -> anyhow::Result<Self> {
        let router = Router::new(Cluster::new(settings, Clock::stopped()), Arc::new(()), seed, rules)?;
        let (sender, updates) = mpsc::channel();
        Ok(Self { router, pending: HashMap::new(), sender, updates })
    }

    pub fn cluster(&self) -> &Cluster {
        self.router.cluster()
    }

    /// The worker is up at once, and its address is never dialled.
    pub fn add_worker(&self, spec: WorkerSpec) -> anyhow::Result<Arc<Worker>> {
        let worker = self.cluster().add_worker(spec)?;
        self.cluster().engine_answered(&worker.engine);
        Ok(worker)
    }

    pub fn submit(&mut self, number: usize, request: RouteRequest) {
        let notify = || {
            let sender = self.sender.clone();
            Box::new(move |update| _ = sender.send((number, update))) as _
        };
        match self.router.submit(request, notify) {
            Submitted::Decided(placement) => _ = self.sender.send((number, Update::Decided(placement))),
            Submitted::Pending(pending) => {
                self.pending.insert(number, pending);
            }
        }
    }

    /// Lets the router do what is due.
    pub fn settle(&mut self) -> Settled {
        let next_due = self.router.tick();
        let updates: Vec<_> = self.updates.try_iter().collect();
        for (number, _) in updates.iter().filter(|(_, update)| matches!(update, Update::Decided(_))) {
            self.pending.remove(number);
        }
        Settled { updates, next_due }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn withdraw_all(&mut self) {
        self.pending.clear();
    }
}
