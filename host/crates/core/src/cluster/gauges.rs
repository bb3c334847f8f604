//! Works out from an engine's report what others have put on a worker.
//!
//! A report counts the gateway's requests too, as of some moment that the engine does not tell. So it is
//! compared with the most that the gateway has had there since the report before. Only what exceeds that
//! is sure to be external, and the gateway's own traffic never passes for it.

use std::sync::Arc;

use super::state::Cluster;
use crate::fleet::{Reading, Worker};

impl Cluster {
    /// Notes the counts now, since they also rise without a reservation here, by other replicas' requests.
    pub fn poll_begins(&self, workers: &[Arc<Worker>]) {
        let accounting = self.accounting.lock();
        for worker in workers {
            worker.note_in_flight(accounting.loads.all()[worker.slot()].in_flight);
        }
    }

    /// Records a reading, with its `external` filled in.
    pub fn worker_reported(&self, worker: &Worker, reading: Reading, is_asleep: bool) {
        let mut accounting = self.accounting.lock();
        let has_queue = reading.waiting.is_some_and(|waiting| waiting > 0.0);
        accounting.change_residency(|residency| residency.note_queue(worker.slot(), has_queue));
        let in_flight = accounting.loads.all()[worker.slot()].in_flight;
        let peak = worker.take_peak(in_flight);
        drop(accounting);

        let before = self.gauges().get(worker.slot(), self.now()).and_then(|before| before.external);
        let reported = match (reading.running, reading.waiting) {
            (Some(running), Some(waiting)) => Some(running + waiting),
            (running, waiting) => running.or(waiting),
        };
        let external = reported.map(|reported| external(reported, in_flight, peak, before.unwrap_or(0.0)));
        self.gauges().set(worker.slot(), Reading { external, ..reading });
        self.fleet().set_asleep(worker, is_asleep);
        self.reported();
    }
}

/// The earlier figure stands as far as the report allows, so that a burst of ours does not hide it.
fn external(reported: f64, in_flight: u32, peak: u32, before: f64) -> f64 {
    let at_least = (reported - f64::from(peak)).max(0.0);
    let at_most = (reported - f64::from(in_flight)).max(0.0);
    before.min(at_most).max(at_least)
}
