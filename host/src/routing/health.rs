//! Turns what probes and replies show into changes of the fleet, and says so in the log.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;

use super::Router;
use crate::fleet::{Breaker, Engine, FleetFull, Health, Worker};

/// How an engine failed to show that it is well.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    /// Nothing listens on its port.
    Gone,
    /// It neither answers nor refuses.
    Silent,
    Other,
}

impl Router {
    pub fn engine_answered(&self, engine: &Engine) {
        let (before, after) = self.fleet.update(engine, |state| {
            state.health = state.health.after(true, self.settings.health);
            state.silent = false;
        });
        if after.health.is_up() && !before.health.is_up() {
            tracing::info!(worker = %engine.base, model = after.models.first().map(|m| &*m.id), "the worker is up");
            self.wake_holders();
        }
    }

    pub fn engine_failed(&self, engine: &Engine, symptom: Symptom, cause: &dyn Display) {
        let (before, after) = self.fleet.update(engine, |state| {
            state.health = state.health.after(false, self.settings.health);
            state.silent = symptom == Symptom::Silent && matches!(state.health, Health::Down { .. });
        });
        let went_down = before.health.is_up() && !after.health.is_up();
        if went_down {
            tracing::warn!(worker = %engine.base, %cause, "the worker is down");
        }
        if went_down || (symptom == Symptom::Gone && before.health.is_up()) {
            self.forget_cache(engine);
        }
    }

    /// Makes a worker of each of the engine's `size` ranks, unless the operator has chosen its ranks.
    /// A rank that was removed by hand stays away until the size changes.
    pub fn engine_has_ranks(&self, engine: &Engine, size: u32) -> Result<(), FleetFull> {
        let _changing = self.fleet.changing.lock();
        let known = engine.state().ranks;
        if known == Some(size) {
            return Ok(());
        }
        let names = (0..known.unwrap_or(0)).map(|rank| format!("{}@{rank}", engine.base));
        let mut old: Vec<_> = names.chain([engine.base.to_string()]).filter_map(|it| self.fleet.named(&it)).collect();
        old.retain(|worker| worker.spec.follows_engine() && std::ptr::eq(&*worker.engine, engine));
        let Some(first) = old.first() else { return Ok(()) };

        let (mut wanted, mut added) = (HashSet::new(), Vec::new());
        for spec in first.spec.clone().with_found_ranks(size) {
            let name = spec.name();
            if self.fleet.named(&name).is_none() {
                let worker =
                    self.add_worker(spec).inspect_err(|_| added.iter().for_each(|it: &Arc<_>| self.fleet.retire(it)));
                added.push(worker?);
            }
            wanted.insert(name);
        }
        old.iter().filter(|worker| !wanted.contains(&*worker.name)).for_each(|worker| self.fleet.retire(worker));
        self.fleet.update(engine, |state| state.ranks = Some(size));
        tracing::info!(worker = %engine.base, ranks = size, "the engine has told its data-parallel ranks");
        Ok(())
    }

    /// Counts a request that the worker served, or one that it failed through no fault of the request.
    pub fn judge(&self, worker: &Worker, served: bool) {
        let Some(settings) = self.settings.breaker else { return };
        if served && worker.breaker() == Breaker::CLEAN {
            return;
        }
        if self.fleet.move_breaker(worker, |breaker| breaker.after(served, settings, self.clock.now_ms())) {
            let seconds = settings.open_ms / 1e3;
            tracing::warn!(worker = &*worker.name, seconds, "the worker keeps failing requests; its breaker is open");
        }
    }

    /// Puts workers whose breakers have been open long enough back on trial.
    pub fn retry_breakers(&self) {
        let now_ms = self.clock.now_ms();
        for worker in &self.fleet.roster().workers {
            self.fleet.move_breaker(worker, |breaker| breaker.at(now_ms));
        }
    }
}
