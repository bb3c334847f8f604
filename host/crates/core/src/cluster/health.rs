//! Turns what probes and replies show into changes of the fleet, and says so in the log.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;

use pointsman_protocol::engines::{self, Condition, Conditions, Description};
use serde_json::Value;

use super::stalls::Wait;
use super::state::Cluster;
use crate::fleet::{Breaker, BreakerSettings, Confirmation, Engine, FleetFull, Health, MarkId, Mishap, Model, Worker};

/// How an engine failed to show that it is well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// Nothing listens on its port.
    Gone,
    /// It neither answers nor refuses.
    Silent,
    Other,
}

impl Cluster {
    pub fn engine_answered(&self, engine: &Engine) {
        let (before, after) = self.fleet().update(engine, |state| {
            state.health = state.health.after(true, self.settings.health);
            state.is_silent = false;
            if state.health.is_up() {
                state.probe_failure = None;
            }
        });
        if after.health.is_up() && !before.health.is_up() {
            let model = after.models.first().map(|model| &*model.id);
            tracing::info!(worker = %engine.base, model, "the worker is up");
            self.reported();
        }
    }

    pub fn engine_failed(&self, engine: &Engine, symptom: Symptom, cause: &dyn Display) {
        let (before, after) = self.fleet().update(engine, |state| {
            if symptom == Symptom::Silent && state.control_calls > 0 {
                return;
            }
            state.health = state.health.after(false, self.settings.health);
            state.probe_failure = Some(cause.to_string().into());
            state.is_silent = symptom == Symptom::Silent && matches!(state.health, Health::Down { .. });
            if symptom == Symptom::Gone {
                state.may_have_restarted = true;
                state.description = None;
                state.reported_version = None;
                state.end_pause();
                state.lose_update();
            }
        });
        let went_down = before.health.is_up() && !after.health.is_up();
        if went_down {
            tracing::warn!(worker = %engine.base, %cause, "the worker is down");
        }
        if went_down || (symptom == Symptom::Gone && before.health.is_up()) {
            self.forget_cache(engine);
        }
    }

    /// `cards` are the entries of its `/v1/models`. Says whether any of them is a model.
    pub fn engine_listed(&self, engine: &Engine, cards: Vec<Value>) -> bool {
        let mut models = Model::from_cards(cards);
        let Some(first) = models.first() else { return false };
        let dialect = engines::owned_by(first.card["owned_by"].as_str().unwrap_or_default());
        let version = self.fleet().version();
        self.fleet().update(engine, |state| {
            if dialect.renames_model {
                let launch_name = state.description.as_ref().and_then(|description| description.launch_name.as_deref());
                let known = state.models.iter().filter(|model| model.base.is_none() && !state.may_have_restarted);
                let names = launch_name.map(Arc::from).into_iter().chain(known.flat_map(Model::names).cloned());
                Model::keep_names(&mut models, names.collect());
            }
            state.models = models.into();
            state.dialect = dialect;
            state.may_have_restarted = false;
        });
        if self.fleet().version() != version {
            self.wake_holders();
        }
        true
    }

    pub fn engine_described(&self, engine: &Engine, description: Description) {
        for worker in self.fleet().workers_at(&engine.base) {
            self.update_capacity(&worker, |totals| totals.described_cache = description.cache);
        }
        self.fleet().update(engine, |state| state.description = Some(Arc::new(description)));
    }

    /// `during` is the pause that the engine was in when it was asked, and `can_show` whether its answers can show one.
    pub fn engine_reported(&self, engine: &Engine, conditions: Conditions, during: Option<MarkId>, can_show: bool) {
        let (before, after) = self.fleet().update(engine, |state| {
            let is_stopped = matches!(conditions.get(&None), Some(Condition::Paused | Condition::Asleep));
            state.conditions = conditions;
            let Some(pause) = state.pause.as_mut().filter(|pause| Some(pause.id) == during) else { return };
            if pause.confirmation == Confirmation::NotAsked {
                pause.confirmation = Confirmation::Unconfirmed;
            }
            if can_show && is_stopped {
                pause.confirmation = Confirmation::Confirmed;
            } else if can_show && (pause.confirmation == Confirmation::Confirmed || pause.is_inherited) {
                state.end_pause();
            }
        });
        if before.pause != after.pause {
            self.reported();
        }
        if before.conditions == after.conditions {
            return;
        }
        match after.conditions.values().max().copied().unwrap_or_default() {
            Condition::Serving => tracing::info!(worker = %engine.base, "the engine serves again"),
            worst => tracing::info!(worker = %engine.base, condition = worst.name(), "the engine cannot serve for now"),
        }
        self.reported();
    }

    /// Notes that the engine is being sent an abort, so that aborts in its replies are not taken for its exit.
    pub fn sending_abort(&self, engine: &Engine) {
        self.fleet().update(engine, |state| state.aborted_at = Some(self.now()));
    }

    /// `version` is None while the engine has not been given one.
    pub fn engine_has_version(&self, engine: &Engine, version: Option<Arc<str>>) {
        let (before, after) = self.fleet().update(engine, |state| {
            if state.reported_version.is_some() && version.is_none() {
                state.lose_update();
            }
            state.reported_version = version;
        });
        if before.reported_version != after.reported_version {
            self.reported();
        }
    }

    /// Makes a worker of each of the engine's `size` ranks, unless the operator has chosen its ranks.
    /// A rank that was removed by hand stays away until the size changes.
    pub fn engine_has_ranks(&self, engine: &Engine, size: u32) -> Result<(), FleetFull> {
        let fleet = self.fleet();
        fleet.change(|| {
            let mut old = fleet.workers_at(&engine.base);
            old.retain(|worker| worker.spec.follows_engine() && std::ptr::eq(&*worker.engine, engine));
            let Some(first) = old.first() else { return Ok(()) };
            if engine.state().ranks == Some(size) {
                return Ok(());
            }

            let mut wanted = HashSet::new();
            let mut added = Vec::<Arc<Worker>>::new();
            for spec in first.spec.clone().with_found_ranks(size) {
                let name = spec.name();
                if fleet.named(&name).is_none() {
                    match self.add_worker(spec) {
                        Ok(worker) => added.push(worker),
                        Err(full) => {
                            for worker in &added {
                                fleet.remove(worker);
                            }
                            return Err(full);
                        }
                    }
                }
                wanted.insert(name);
            }

            for worker in old.iter().filter(|worker| !wanted.contains(&*worker.name)) {
                self.remove_worker(worker);
            }
            fleet.update(engine, |state| state.ranks = Some(size));
            tracing::info!(worker = %engine.base, ranks = size, "the engine has told its data-parallel ranks");
            Ok(())
        })
    }

    /// Counts a request that the worker served, or one that it failed through no fault of the request.
    pub fn record_result(&self, worker: &Arc<Worker>, served: bool) {
        let is_news = if served { worker.breaker() != Breaker::CLEAN } else { !worker.engine.state().is_excused() };
        if is_news {
            let next = |breaker: Breaker, settings| breaker.after(served, settings, self.now());
            self.move_breaker(worker, next, "the worker keeps failing requests");
        }
    }

    fn move_breaker(&self, worker: &Arc<Worker>, next: impl FnOnce(Breaker, BreakerSettings) -> Breaker, why: &str) {
        let Some(settings) = self.settings.breaker else { return };
        if self.fleet().move_breaker(worker, |breaker| next(breaker, settings)) {
            self.open_breakers.lock().push(worker.clone());
            let seconds = settings.open_for.as_secs();
            tracing::warn!(worker = &*worker.name, seconds, "{why}; its breaker is open");
        }
    }

    pub(crate) fn client_gave_up(&self, wait: &Wait<'_>) {
        if self.settings.breaker.is_some() {
            let prefill_rate = self.accounting.lock().loads.all()[wait.worker.slot()].prefill_rate;
            if let Some(at_fault) = self.stalls.abandoned(self.fleet(), wait, prefill_rate) {
                self.stalled(&at_fault);
            }
        }
    }

    pub(crate) fn client_was_served(&self, wait: &Wait<'_>) {
        wait.worker.note_progress();
        if wait.worker.engine.is_paused() {
            self.fleet().update(&wait.worker.engine, |state| {
                if state.pause.is_some_and(|pause| wait.sent > pause.since) {
                    state.end_pause();
                }
            });
        }
        for at_fault in &self.stalls.served(self.fleet(), wait) {
            self.stalled(at_fault);
        }
    }

    fn stalled(&self, worker: &Arc<Worker>) {
        let open = |_, settings: BreakerSettings| Breaker::Open { until: self.now() + settings.open_for };
        worker.note_failure(Mishap::Stalled);
        self.move_breaker(worker, open, "the worker takes requests and makes no token");
    }

    /// Puts workers whose breakers have been open long enough back on trial, and lets go of removed ones that have
    /// finished. Due several times a second.
    pub fn review_health(&self) {
        for worker in self.fleet().leaving().iter().filter(|worker| !self.has_requests(worker)) {
            self.fleet().set_leaving(worker, false);
        }
        let now = self.now();
        self.stalls.expire(self.fleet(), now);
        self.open_breakers.lock().retain(|worker| {
            self.fleet().move_breaker(worker, |breaker| breaker.at(now));
            worker.breaker().is_open()
        });
    }
}
