//! Applies the operator's marks to the workers, and tells which engines are stale.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::engine::EngineState;
use super::health::Health;
use super::marks::{Confirmation, Marks, Pause, WeightMark};
use super::worker::Worker;
use crate::types::Time;

impl EngineState {
    fn apply_marks(&mut self, marks: &Marks, url: &str, now: Time) {
        let id = marks.paused.get(url).copied().filter(|id| Some(*id) != self.ended_pause);
        if id != self.pause.map(|pause| pause.id) {
            let is_inherited = self.health == Health::Starting;
            self.pause = id.map(|id| Pause { id, since: now, confirmation: Confirmation::NotAsked, is_inherited });
        }

        let update = marks.weights.get(url).filter(|mark| Some(mark.id) != self.lost_update);
        let is_new = |mark: &WeightMark| self.update.as_ref().is_none_or(|known| known.id != mark.id);
        // The version that the engine has reported is from before that update, which may have come through another
        // replica.
        if update.is_some_and(|mark| is_new(mark) && !mark.is_missed && mark.version.is_some()) {
            self.reported_version = None;
        }
        self.update = update.cloned();
    }

    /// The engine has been seen to resume without being told through a gateway.
    pub(crate) fn end_pause(&mut self) {
        if let Some(pause) = self.pause.take() {
            self.ended_pause = Some(pause.id);
        }
    }

    /// The engine has restarted, and has the weights that it was launched with.
    pub(crate) fn lose_update(&mut self) {
        if let Some(mark) = self.update.take_if(|mark| !mark.is_missed) {
            self.lost_update = Some(mark.id);
        }
    }

    /// What the engine reports, or else what its last update was called.
    pub fn weight_version(&self) -> Option<Arc<str>> {
        let accepted = self.update.as_ref().filter(|mark| !mark.is_missed);
        self.reported_version.clone().or_else(|| accepted?.version.clone())
    }

    /// `current` has the weight versions of the same model's engines that took an update meant for all, if any did.
    fn lacks_current_weights(&self, current: Option<&HashSet<Option<Arc<str>>>>) -> bool {
        let is_current = |version: &str| current.is_some_and(|all| all.contains(&Some(version.into())));
        let reports_current = self.reported_version.as_deref().is_some_and(is_current);
        match &self.update {
            Some(mark) if mark.is_missed => {
                !reports_current
                    || self.reported_version.as_ref().is_some_and(|own| mark.doubtful_versions.contains(own))
            }
            Some(_) => false,
            None => {
                let mut launched_from = self.models.iter().filter_map(|model| model.card["root"].as_str());
                current.is_some() && !reports_current && !launched_from.any(is_current)
            }
        }
    }
}

impl Marks {
    pub(super) fn is_for_no_worker(&self) -> bool {
        self.draining.is_empty() && self.paused.is_empty() && self.weights.is_empty()
    }

    pub(super) fn apply(&self, workers: &[Arc<Worker>], now: Time) {
        // The current weight versions, by model and pool.
        let mut current = HashMap::<_, HashSet<_>>::new();
        for worker in workers {
            let url = worker.engine.base.as_str();
            let is_draining = self.draining.contains(url) || self.draining.contains(&*worker.name);
            worker.state.is_draining.store(is_draining, Relaxed);

            let mut state = worker.engine.state.lock();
            state.apply_marks(self, url, now);
            worker.engine.is_paused.store(state.pause.is_some(), Relaxed);
            let is_reference = state.update.as_ref().is_some_and(|mark| mark.is_for_all && !mark.is_missed);
            let version = is_reference.then(|| state.weight_version());
            drop(state);
            if let Some(version) = version {
                current.entry((worker.base_model(), worker.spec.pool)).or_default().insert(version);
            }
        }

        for worker in workers {
            let versions =
                if current.is_empty() { None } else { current.get(&(worker.base_model(), worker.spec.pool)) };
            let mut state = worker.engine.state.lock();
            state.is_stale = state.lacks_current_weights(versions);
        }
    }
}
