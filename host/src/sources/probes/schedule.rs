//! When each engine is probed. The probes of a large fleet are spread over their interval.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use pointsman_core::fleet::Worker;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::prober::Prober;
use crate::tasks::Tasks;

const TICK: Duration = Duration::from_millis(100);
/// A worker that is still not usable is mentioned in the log at this interval.
const REMIND: Duration = Duration::from_secs(60);

struct Schedule {
    worker: Arc<Worker>,
    last: Option<Probe>,
    /// The share of the interval before the next probe. It is drawn by chance whenever the engine has just become
    /// well, since engines tend to come up together.
    stretch: f64,
    reminded: Option<Instant>,
}

struct Probe {
    started: Instant,
    task: AbortOnDropHandle<()>,
}

/// Probes whatever is in the fleet, for ever.
pub async fn run(prober: Arc<Prober>, tasks: Tasks) {
    let mut schedules = HashMap::new();
    let mut followed_version = None;
    loop {
        prober.cluster().review_health();
        let version = prober.cluster().fleet().version();
        if followed_version != Some(version) {
            followed_version = Some(version);
            schedules = follow_fleet(schedules, &prober);
        }
        for schedule in schedules.values_mut() {
            schedule.launch_if_due(&prober, &tasks);
        }
        tokio::time::sleep(TICK).await;
    }
}

/// A schedule for each engine, by the engine's address in memory. An engine that had one `earlier` keeps it.
fn follow_fleet(mut earlier: HashMap<usize, Schedule>, prober: &Prober) -> HashMap<usize, Schedule> {
    let fleet = prober.cluster().fleet();
    let mut schedules = HashMap::new();
    // The requests of a removed worker still need to know whether it lives.
    for worker in fleet.engines().into_iter().chain(fleet.leaving()) {
        let key = Arc::as_ptr(&worker.engine).addr();
        schedules.entry(key).or_insert_with(|| match earlier.remove(&key) {
            Some(known) => Schedule { worker, ..known },
            None => Schedule { worker, last: None, stretch: 1.0, reminded: None },
        });
    }
    for removed in earlier.values() {
        prober.forget(&removed.worker);
    }
    schedules
}

impl Schedule {
    fn launch_if_due(&mut self, prober: &Arc<Prober>, tasks: &Tasks) {
        let settings = prober.settings();
        let is_well = prober.is_well(&self.worker);
        let interval = if prober.is_doubted(&self.worker) {
            Duration::ZERO
        } else if is_well {
            settings.interval.mul_f64(self.stretch)
        } else {
            settings.recheck_interval.min(settings.interval)
        };
        if self.last.as_ref().is_some_and(|probe| !probe.task.is_finished() || probe.started.elapsed() < interval) {
            return;
        }

        self.stretch = if is_well && self.last.is_some() { 1.0 } else { 0.5 + fastrand::f64() };
        let remind = self.reminded.is_none_or(|at| at.elapsed() >= REMIND);
        if remind {
            self.reminded = Some(Instant::now());
        }

        let prober = prober.clone();
        let worker = self.worker.clone();
        let task = tasks.spawn_job("probe", async move {
            let Err(cause) = prober.probe(&worker).await else { return };
            if remind && (!worker.engine.is_up() || worker.models().is_empty()) {
                tracing::warn!(worker = %worker.engine.base, cause, "the worker is not ready");
            }
        });
        self.last = Some(Probe { started: Instant::now(), task });
    }
}
