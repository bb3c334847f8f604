//! How the workers stand at one moment, for the admin port.

use std::sync::Arc;

use super::state::Cluster;
use crate::cache::Accuracy;
use crate::cache::events::CacheSource;
use crate::cluster::accounting::{Estimate, Load, OwnRequests};
use crate::fleet::Worker;
use crate::types::Millis;

pub struct WorkerReport {
    pub worker: Arc<Worker>,
    pub load: Load,
    pub placements: u64,
    pub own: OwnRequests,
    pub accuracy: Accuracy,
    /// Tokens a second.
    pub prefill_rate: Estimate,
    /// Tokens that its cache is believed to hold.
    pub cache_capacity: Estimate,
    pub bytes_per_token: Estimate,
    pub cache_source: CacheSource,
}

pub struct Report {
    pub workers: Vec<WorkerReport>,
    pub index_bytes: usize,
    pub sessions: usize,
    pub held_requests: usize,
    pub held_bytes: usize,
    /// The slowest of about the last 50 replies that were not streamed.
    pub slowest_reply: Millis,
}

impl Cluster {
    pub fn report(&self) -> Report {
        self.report_on(&self.fleet().snapshot().workers)
    }

    pub fn report_on(&self, workers: &[Arc<Worker>]) -> Report {
        let models: Vec<_> = workers.iter().map(|worker| worker.base_model().unwrap_or_default()).collect();
        let mut accounting = self.accounting.lock();
        accounting.settle(self.now());
        let report_of = |(worker, model): (&Arc<Worker>, &Arc<str>)| {
            let slot = worker.slot();
            let index = &accounting.index;
            let load = accounting.loads.all()[slot];
            let totals = accounting.totals[slot];
            WorkerReport {
                worker: worker.clone(),
                load,
                placements: totals.placements,
                own: totals.own,
                accuracy: totals.accuracy,
                prefill_rate: Estimate { value: load.prefill_rate * 1e3, is_default: !accounting.rates.has_learned() },
                cache_capacity: Estimate {
                    value: index.capacity(slot).round(),
                    is_default: !index.has_learned_capacity(slot),
                },
                bytes_per_token: self.token_ratios.lock().bytes_per_token(model),
                cache_source: accounting.events.source(slot),
            }
        };
        Report {
            workers: workers.iter().zip(&models).map(report_of).collect(),
            index_bytes: accounting.index.bytes() + accounting.events.bytes(),
            sessions: accounting.sessions().total(),
            held_requests: self.held.requests.used(),
            held_bytes: self.held.bytes.used(),
            slowest_reply: self.stalls.slowest_reply(),
        }
    }
}
