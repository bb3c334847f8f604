//! Runs a policy or a filter that is not live: as a shadow, or in a trial.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Router, Schedulers, Started, SwapError};
use crate::filters::Filter;
use crate::fleet::Pool;
use crate::policy::{Deployment, Kind, Scope};
use crate::request::Request;
use crate::scheduler::Scheduler;
use crate::shadow::{Evaluator, Shadows};
use crate::supervisor::Cause;
use crate::trial::{Observation, Plan, Trial};
use crate::types::Time;

/// A trial's candidate has a place beside what is live, so that both keep their memory from block to block.
pub(super) struct OnTrial {
    trial: Arc<Trial>,
    pub scheduler: Option<Arc<Scheduler>>,
    filter: Option<Arc<Filter>>,
    pub is_on: AtomicBool,
}

impl Router {
    pub fn shadows(&self) -> &Shadows {
        &self.context.shadows
    }

    /// Its shadow is shown decisions once it is among [`Router::shadows`]. Blocks while the candidate starts.
    pub fn start_shadow(&self, scope: Scope, deployment: Arc<Deployment>) -> Result<Evaluator, SwapError> {
        Evaluator::new(scope, deployment, self.context.surroundings.clone()).map_err(SwapError::Start)
    }

    /// Ends any other trial. Blocks while the candidate starts. A policy gets a scheduler, which must be ticked.
    pub fn start_trial(
        &self,
        scope: Scope,
        candidate: Arc<Deployment>,
        plan: Plan,
        start: impl FnOnce() -> Time,
    ) -> Result<(Arc<Trial>, Option<Arc<Scheduler>>), SwapError> {
        let (scheduler, filter) = match candidate.program.kind() {
            Kind::Filter => {
                let filter = self.context.filters.start(&scope, candidate.clone());
                (None, Some(filter.map_err(|cause| SwapError::Start(cause.into()))?))
            }
            Kind::Policy => {
                let (Started(deployment, instance), is_gate) =
                    (self.start(candidate.clone())?, self.default.supervisor.is_gate);
                let how = (is_gate, Cause::Trial);
                (Some(Scheduler::new(self.context.clone(), scope.clone(), how, (deployment, instance))), None)
            }
        };
        let trial = Trial::new(scope, candidate, plan, start());
        self.set_trial(Some(OnTrial {
            trial: trial.clone(),
            scheduler: scheduler.clone(),
            filter,
            is_on: false.into(),
        }));
        Ok((trial, scheduler))
    }

    /// Puts on the arm whose block it is. The driver calls it often, and at the start of each block.
    pub fn advance_trial(&self) {
        let Some(on_trial) = self.on_trial.load_full() else { return };
        let is_on = on_trial.trial.advance(self.cluster().now());
        if on_trial.is_on.swap(is_on, Ordering::AcqRel) != is_on {
            self.context.filters.candidate.store(on_trial.filter.clone().filter(|_| is_on));
            self.review_held();
        }
    }

    pub fn end_trial(&self) {
        self.set_trial(None);
    }

    fn set_trial(&self, next: Option<OnTrial>) {
        let changing = self.changing.lock();
        let before = self.on_trial.swap(next.map(Arc::new));
        self.context.filters.candidate.store(None);
        self.set_schedulers(Schedulers::clone(&self.schedulers.load()));
        drop(changing);
        if let Some(scheduler) = before.as_ref().and_then(|it| it.scheduler.as_ref()) {
            scheduler.close();
            _ = self.tick_scheduler(scheduler);
        }
    }

    /// For a request that has just arrived, if a trial is running that could have a say in it.
    pub fn observe_for_trial(&self, request: &Request) -> Option<Observation> {
        let on_trial = self.on_trial.load();
        let OnTrial { trial, filter, .. } = &**on_trial.as_ref()?;
        let is_its = match &trial.scope {
            Scope::Model(name) => request.model.known_as.contains(name),
            _ => {
                filter.is_some()
                    || Arc::ptr_eq(self.live_for(&self.schedulers.load(), request, Pool::Regular), &self.default)
            }
        };
        is_its.then(|| trial.observe(self.cluster().clock()))?
    }
}
