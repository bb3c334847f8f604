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
    last: Option<(Instant, AbortOnDropHandle<()>)>,
    /// The share of the interval before the next probe. It is drawn by chance whenever the engine has just become
    /// well, since engines tend to come up together.
    stretch: f64,
    reminded: Option<Instant>,
}

/// Probes whatever is in the fleet, for ever.
pub async fn run(prober: Arc<Prober>, tasks: Tasks) {
    let (mut schedules, mut version) = (HashMap::<usize, Schedule>::new(), None);
    loop {
        let fleet = prober.cluster().fleet();
        prober.cluster().review_health();
        if version.replace(fleet.version()) != version {
            let mut earlier = std::mem::take(&mut schedules);
            // The requests of a removed worker still need to know whether it lives.
            for worker in fleet.engines().into_iter().chain(fleet.leaving()) {
                let key = Arc::as_ptr(&worker.engine).addr();
                if schedules.contains_key(&key) {
                    continue;
                }
                let fresh = Schedule { worker: worker.clone(), last: None, stretch: 1.0, reminded: None };
                schedules.insert(key, earlier.remove(&key).map_or(fresh, |known| Schedule { worker, ..known }));
            }
            earlier.values().for_each(|removed| prober.forget(&removed.worker));
        }
        schedules.values_mut().for_each(|schedule| schedule.launch_if_due(&prober, &tasks));
        tokio::time::sleep(TICK).await;
    }
}

impl Schedule {
    fn launch_if_due(&mut self, prober: &Arc<Prober>, tasks: &Tasks) {
        let (settings, is_well) = (prober.settings(), prober.is_well(&self.worker));
        let interval = if prober.is_doubted(&self.worker) {
            Duration::ZERO
        } else if is_well {
            settings.interval.mul_f64(self.stretch)
        } else {
            settings.recheck_interval.min(settings.interval)
        };
        if self.last.as_ref().is_some_and(|(started, probe)| !probe.is_finished() || started.elapsed() < interval) {
            return;
        }
        self.stretch = if is_well && self.last.is_some() { 1.0 } else { 0.5 + fastrand::f64() };
        let remind = self.reminded.is_none_or(|at| at.elapsed() >= REMIND);
        self.reminded = if remind { Some(Instant::now()) } else { self.reminded };
        let (prober, worker) = (prober.clone(), self.worker.clone());
        let probe = tasks.spawn_job("probe", async move {
            let problem = prober.probe(&worker).await.err();
            if let Some(cause) = problem.filter(|_| remind && (!worker.engine.is_up() || worker.models().is_empty())) {
                tracing::warn!(worker = %worker.engine.base, cause, "the worker is not ready");
            }
        });
        self.last = Some((Instant::now(), probe));
    }
}
