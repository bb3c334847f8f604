//! The operator's side of policies: put one live, go back, take one away, and see what is live.
//!
//! These calls block while a policy starts, so they belong on a thread that may block.

use std::sync::{Arc, mpsc};

use super::deployment::{Deployment, Earlier, Scope, State, Status};
use super::lane::Lane;
use super::tenure::{Cause, Order};
use super::{OnFault, Router};
use crate::policy::{Instance, LoadError};

/// Each has a thread and an instance.
const MAX_SCOPES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum SwapError {
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("no policy is set for {0}")]
    NoSuchScope(Scope),
    #[error("there is no earlier policy to go back to")]
    NoHistory,
    #[error("the default policy can be replaced but not removed")]
    DefaultStays,
    #[error("at most {MAX_SCOPES} models and pools can have a policy of their own")]
    TooManyScopes,
    #[error("the policy's thread could not be started: {0}")]
    Thread(#[from] std::io::Error),
}

impl Router {
    /// Starts a fresh instance and returns once it routes. On an error nothing has changed.
    pub fn deploy(self: &Arc<Self>, scope: Scope, deployment: Arc<Deployment>) -> Result<Status, SwapError> {
        let instance = deployment.start(&self.clock, self.seed())?;
        let changing_lanes = self.changing_lanes.lock();
        let lanes = self.lanes.load_full();
        if let Some(lane) = lanes.get(&scope) {
            drop(changing_lanes);
            let _one_at_a_time = lane.swapping.lock();
            return self.install(lane, deployment, instance, Cause::Push);
        }
        if lanes.len() > MAX_SCOPES {
            return Err(SwapError::TooManyScopes);
        }
        let wider = lanes.get(&Scope::Default).map(|lane| lane.record.lock().current.clone());
        let history = wider.map(|deployment| Earlier { deployment, was_sound: true, inherited: true });
        let lane = Lane::new(scope.clone(), deployment.clone(), instance, history.into_iter().collect());
        lane.spawn(self)?;
        let mut lanes = (*lanes).clone();
        lanes.insert(scope, lane.clone());
        self.lanes.store(Arc::new(lanes));
        lane.went_live(self, &deployment, "push");
        Ok(lane.record.lock().status(&lane.scope))
    }

    pub fn roll_back(self: &Arc<Self>, scope: &Scope) -> Result<Status, SwapError> {
        let lane = self.lanes.load().get(scope).cloned().ok_or_else(|| SwapError::NoSuchScope(scope.clone()))?;
        let _one_at_a_time = lane.swapping.lock();
        let earlier = lane.record.lock().history.last().cloned().ok_or(SwapError::NoHistory)?;
        if earlier.inherited {
            return self.withdraw(scope);
        }
        let instance = earlier.deployment.start(&self.clock, self.seed())?;
        self.install(&lane, earlier.deployment, instance, Cause::Rollback)
    }

    /// Removes a model's or a pool's own policy, and returns the status of the default.
    pub fn withdraw(&self, scope: &Scope) -> Result<Status, SwapError> {
        if *scope == Scope::Default {
            return Err(SwapError::DefaultStays);
        }
        let _changing_lanes = self.changing_lanes.lock();
        let mut lanes = (**self.lanes.load()).clone();
        let lane = lanes.remove(scope).ok_or_else(|| SwapError::NoSuchScope(scope.clone()))?;
        self.lanes.store(Arc::new(lanes));
        lane.mailbox.close();
        tracing::info!(%scope, "the policy is withdrawn");
        Ok(self.status(scope))
    }

    fn install(
        self: &Arc<Self>,
        lane: &Lane,
        deployment: Arc<Deployment>,
        instance: Instance,
        cause: fn(mpsc::Sender<Status>) -> Cause,
    ) -> Result<Status, SwapError> {
        let (done, live) = mpsc::channel();
        lane.mailbox.order(Order { deployment, instance: Ok(instance), cause: cause(done) });
        if !self.clock.is_real() {
            self.step();
        }
        live.recv().map_err(|_| SwapError::NoSuchScope(lane.scope.clone()))
    }

    /// The policy that routes a scope: its own, or else the default.
    pub fn status(&self, scope: &Scope) -> Status {
        let lanes = self.lanes.load();
        let lane = lanes.get(scope).unwrap_or(&self.default_lane);
        lane.record.lock().status(&lane.scope)
    }

    /// Whether every request is being refused, because the default policy is a gate and is backed off.
    pub fn gate_is_closed(&self) -> bool {
        self.settings.on_fault == OnFault::Reject && self.default_lane.record.lock().state == State::BackedOff
    }

    /// Names need not be unique, so the scope's own policy comes first.
    pub fn live_policy(&self, name: &str, scope: &Scope) -> Option<Arc<Deployment>> {
        let lanes = self.lanes.load();
        lanes
            .get(scope)
            .into_iter()
            .chain(lanes.values())
            .map(|lane| lane.record.lock().current.clone())
            .find(|live| &*live.name == name)
    }

    /// The default policy first.
    pub fn statuses(&self) -> Vec<Status> {
        self.lanes.load().values().map(|lane| lane.record.lock().status(&lane.scope)).collect()
    }
}
