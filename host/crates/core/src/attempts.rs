//! The rules for trying another worker, and for who is to blame for the tries that failed.

use std::sync::Arc;

use crate::cluster::Symptom;
use crate::fleet::{Pool, Subset, Worker};
use crate::placement::{Placed, RouteRequest, Waited};
use crate::request::Request;
use crate::reservation::Reservation;
use crate::retry_budget::RetryClass;
use crate::router::Router;

/// A connection that was never made costs a worker nothing, so these tries have their own, higher limit.
const MAX_UNREACHABLE: usize = 64;

/// Why a try gave no reply that the client should see yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttemptFailure {
    /// No connection could be made.
    Unreachable(Symptom),
    /// The connection broke, or no first byte came.
    Transport,
    /// One for which [`AttemptFailure::of_status`] holds.
    Status(u16),
}

impl AttemptFailure {
    /// None for a status that another worker would answer too.
    pub fn of_status(status: u16) -> Option<Self> {
        matches!(status, 408 | 429 | 500 | 502 | 503 | 504).then_some(Self::Status(status))
    }

    /// A busy worker is not a broken one.
    pub fn is_backpressure(self) -> bool {
        matches!(self, Self::Status(408 | 429 | 503))
    }

    fn class(self) -> Option<RetryClass> {
        match self {
            Self::Unreachable(_) => None,
            Self::Transport => Some(RetryClass::Transport),
            _ if self.is_backpressure() => Some(RetryClass::Busy),
            Self::Status(_) => Some(RetryClass::Status),
        }
    }
}

/// How a request may be sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// A policy places it.
    Routed,
    /// Any worker can answer it.
    Read,
    /// It changes an engine, so having reached one it must not quietly reach a second.
    Control,
}

/// What to do after a failed try.
pub struct Next {
    pub should_retry: bool,
    /// If no try does better, the client should hear of this one rather than of those before.
    pub is_most_telling: bool,
}

/// One request's tries so far.
pub struct Attempts<'a> {
    router: &'a Router,
    request: &'a Arc<Request>,
    delivery: Delivery,
    /// See [`RouteRequest::keeper`].
    pub keeper: Option<Arc<Worker>>,
    pub subset: Option<Arc<Subset>>,
    /// Ids of the workers not to be tried again.
    tried: Vec<u64>,
    waited: Waited,
    /// Workers that failed in a way that may be the request's fault.
    suspects: Vec<Arc<Worker>>,
    /// The last failure of a worker that was reached.
    last: Option<AttemptFailure>,
    reached: usize,
    unreachable: usize,
}

impl<'a> Attempts<'a> {
    pub fn new(router: &'a Router, request: &'a Arc<Request>, delivery: Delivery) -> Self {
        let (tried, waited, suspects) = Default::default();
        Self {
            router,
            request,
            delivery,
            keeper: None,
            subset: None,
            tried,
            waited,
            suspects,
            last: None,
            reached: 0,
            unreachable: 0,
        }
    }

    pub fn route_request(&self, pool: Pool) -> RouteRequest {
        let mut route = self.router.route_request(self.request.clone(), pool);
        (route.tried, route.waited, route.keeper) = (self.tried.clone(), self.waited, self.keeper.clone());
        route.subset.clone_from(&self.subset);
        route
    }

    pub fn placed(&mut self, placed: Placed) -> Option<Reservation> {
        self.waited = placed.waited;
        placed.reservation
    }

    /// A worker that has not been tried.
    pub fn any_worker(&self, pool: Pool) -> Option<Arc<Worker>> {
        let is_allowed =
            |worker: &Arc<Worker>| self.subset.as_ref().is_none_or(|subset| subset.has(&worker.engine.base));
        if let Some(keeper) = &self.keeper {
            return (keeper.engine.is_up() && !self.tried.contains(&keeper.id))
                .then(|| keeper.clone())
                .filter(is_allowed);
        }
        let fleet = self.router.cluster().fleet().snapshot();
        fleet
            .tiers(&self.request.model, pool, &self.tried)
            .find_map(|tier| tier.workers.iter().find(|it| is_allowed(it)).cloned())
    }

    pub fn failed(&mut self, worker: &Arc<Worker>, failure: AttemptFailure, cause: &dyn std::fmt::Display) -> Next {
        let cluster = self.router.cluster();
        let max_retries = cluster.settings.max_retries;
        self.tried.push(worker.id);
        worker.note_failure();
        if let AttemptFailure::Unreachable(symptom) = failure {
            cluster.engine_failed(&worker.engine, symptom, cause);
            self.tried.extend(cluster.fleet().workers_at(&worker.engine.base).iter().map(|rank| rank.id));
        }
        let may_retry = match failure.class() {
            None => {
                self.unreachable += 1;
                max_retries > 0 && self.unreachable < MAX_UNREACHABLE
            }
            Some(class) => {
                (self.reached, self.last) = (self.reached + 1, Some(failure));
                if self.delivery == Delivery::Routed && class != RetryClass::Busy {
                    self.suspects.push(worker.clone());
                }
                self.delivery != Delivery::Control
                    && self.reached <= max_retries
                    && self.router.retry_budget.allows(class, cluster.now())
            }
        };
        Next {
            should_retry: may_retry && self.any_worker(worker.spec.pool).is_some(),
            // A worker's own words say more than another's refused connection.
            is_most_telling: failure.class().is_some() || self.last.is_none(),
        }
    }

    /// A worker has answered with success, which shows that the earlier failures were not the request's fault.
    pub fn succeeded(self) {
        let cluster = self.router.cluster();
        self.suspects.iter().for_each(|worker| cluster.record_result(worker, false));
        if let Some(class) = self.last.and_then(AttemptFailure::class) {
            self.router.retry_budget.saved(class, cluster.now());
        }
    }

    /// No try is left.
    pub fn gave_up(self) {
        let cluster = self.router.cluster();
        if let Some(class) = self.last.and_then(AttemptFailure::class) {
            self.router.retry_budget.wasted(class, self.reached - 1, cluster.now());
        }
        if cluster.settings.max_retries == 0 {
            self.not_retried();
        }
    }

    /// Without a second opinion all failures count but a 500, which is how llama.cpp answers bad input.
    pub fn not_retried(self) {
        if self.last != Some(AttemptFailure::Status(500)) {
            self.suspects.iter().for_each(|worker| self.router.cluster().record_result(worker, false));
        }
    }
}
