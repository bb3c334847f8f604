//! Takes workers out of service and brings them back, as a recording had it.

use std::sync::Arc;

use pointsman_core::cluster::{Cluster, Symptom};
use pointsman_core::fleet::Worker;

use crate::engine::Engine;
use crate::setup::Setup;

struct Change {
    at_ms: f64,
    worker: Arc<Worker>,
    is_return: bool,
}

/// The next change is last.
pub struct Absences(Vec<Change>);

impl Absences {
    /// The cluster has the setup's workers, each in the slot of its number.
    pub fn new(setup: &Setup, cluster: &Cluster) -> Self {
        let mut changes = Vec::new();
        for worker in &cluster.fleet().snapshot().workers {
            for absence in &setup.worker(worker.slot().index()).absences {
                for (at_ms, is_return) in [(absence.start, false), (absence.end, true)] {
                    if at_ms.is_finite() {
                        changes.push(Change { at_ms, worker: worker.clone(), is_return });
                    }
                }
            }
        }
        changes.sort_by(|a, b| a.at_ms.total_cmp(&b.at_ms));
        changes.reverse();
        Self(changes)
    }

    pub fn next_ms(&self) -> Option<f64> {
        self.0.last().map(|change| change.at_ms)
    }

    /// A model's last worker stays, since the recording has only requests that were served.
    pub fn apply_next(&mut self, cluster: &Cluster, engines: &mut [Engine]) {
        let Some(Change { worker, is_return, .. }) = self.0.pop() else { return };
        let fleet = cluster.fleet().snapshot();
        let engine = &worker.engine;
        if is_return {
            while !engine.is_up() {
                engines[worker.slot().index()].forget_cache();
                cluster.engine_answered(engine);
            }
        } else if worker.models().iter().all(|model| fleet.worker_count(&model.id) > 1) {
            while engine.is_up() {
                cluster.engine_failed(engine, Symptom::Gone, &"the recording has it out of service");
            }
        }
    }
}
