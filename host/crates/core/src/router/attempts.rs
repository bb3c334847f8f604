//! The rules for trying another worker, and for who is to blame for the tries that failed.

use std::sync::Arc;

use pointsman_protocol::{engines, paths};

use crate::cluster::Symptom;
use crate::fleet::{Mishap, Pool, Subset, Worker};
use crate::request::Request;
use crate::router::Router;
use crate::router::retry_budget::RetryClass;
use crate::router::witnesses::RequestKind;
use crate::scheduler::{Placed, Reservation, RouteRequest, Waited};

/// A connection that was never made costs a worker nothing, so these tries have their own, higher limit.
const MAX_UNREACHABLE: usize = 64;

/// Why a try gave no reply that the client should see yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttemptFailure {
    /// No connection could be made.
    Unreachable(Symptom),
    /// The connection broke, or no first byte came.
    Transport,
    /// A status for which [`AttemptFailure::of_status`] holds.
    Status(u16),
    /// A 401, 403, 404 or 405. It is the request's fault, unless the worker has a wrong key or has lost its model.
    Denied(u16),
    /// The worker's context cannot hold the request.
    TooLong,
}

impl AttemptFailure {
    /// None for a status that another worker would answer too.
    pub fn of_status(status: u16) -> Option<Self> {
        matches!(status, 408 | 429 | 500 | 502 | 503 | 504).then_some(Self::Status(status))
    }

    pub fn of_denial(status: u16) -> Option<Self> {
        matches!(status, 401 | 403..=405).then_some(Self::Denied(status))
    }

    /// The worker has turned the request away without running it, and may be right to.
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Denied(_) | Self::TooLong)
    }

    /// The failure's label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unreachable(_) => "unreachable",
            Self::Transport => "broken",
            Self::Status(_) if self.is_backpressure() => "busy",
            Self::Status(_) => "server_error",
            Self::Denied(_) => "denied",
            Self::TooLong => "too_long",
        }
    }

    /// A busy worker is not a broken one.
    pub fn is_backpressure(self) -> bool {
        matches!(self, Self::Status(408 | 429 | 503))
    }

    fn mishap(self) -> Mishap {
        match self {
            Self::Unreachable(_) => Mishap::Unreachable,
            Self::Transport => Mishap::NoAnswer,
            Self::Status(status) | Self::Denied(status) => Mishap::Status(status),
            Self::TooLong => Mishap::Status(400),
        }
    }

    fn class(self) -> Option<RetryClass> {
        match self {
            Self::Unreachable(_) => None,
            Self::Transport => Some(RetryClass::Transport),
            Self::Denied(_) | Self::TooLong => Some(RetryClass::Refusal),
            _ if self.is_backpressure() => Some(RetryClass::Busy),
            Self::Status(_) => Some(RetryClass::Status),
        }
    }
}

/// How a request may be sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    /// A policy places the request.
    Routed,
    /// Any worker can answer the request.
    Read,
    /// The request changes an engine, so having reached one it must not quietly reach a second.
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
    suspects: Vec<(Arc<Worker>, AttemptFailure)>,
    /// Some try has failed with more than a refusal.
    has_failed: bool,
    /// The last failure of a worker that was reached.
    last: Option<AttemptFailure>,
    reached: usize,
    unreachable: usize,
}

impl<'a> Attempts<'a> {
    pub fn new(router: &'a Router, request: &'a Arc<Request>, delivery: Delivery) -> Self {
        Self {
            router,
            request,
            delivery,
            keeper: None,
            subset: None,
            tried: Vec::new(),
            waited: Waited::default(),
            suspects: Vec::new(),
            has_failed: false,
            last: None,
            reached: 0,
            unreachable: 0,
        }
    }

    /// Keeps the request from these workers.
    pub fn avoid(&mut self, worker_ids: &[u64]) {
        self.tried.extend(worker_ids);
    }

    pub fn route_request(&self, pool: Pool) -> RouteRequest {
        let mut route = self.router.route_request(self.request.clone(), pool);
        route.tried.clone_from(&self.tried);
        route.waited = self.waited;
        route.keeper.clone_from(&self.keeper);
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
            let is_usable = keeper.engine.is_up() && !self.tried.contains(&keeper.id) && is_allowed(keeper);
            return is_usable.then(|| keeper.clone());
        }
        let fleet = self.router.cluster().fleet().snapshot();
        fleet
            .tiers(&self.request.model, pool, &self.tried)
            .find_map(|tier| tier.workers.iter().find(|worker| is_allowed(worker)).cloned())
    }

    pub fn failed(&mut self, worker: &Arc<Worker>, failure: AttemptFailure, cause: &dyn std::fmt::Display) -> Next {
        let cluster = self.router.cluster();
        let max_retries = cluster.settings.max_retries;
        self.tried.push(worker.id);
        if !failure.is_refusal() {
            worker.note_failure(failure.mishap());
            self.has_failed = true;
        }
        if failure == AttemptFailure::TooLong {
            let fleet = cluster.fleet().snapshot();
            let no_longer = fleet.workers.iter().filter(|other| other.engine.context() <= worker.engine.context());
            self.tried.extend(no_longer.map(|other| other.id));
        }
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
                self.reached += 1;
                self.last = Some(failure);
                if self.delivery == Delivery::Routed && self.casts_doubt(worker, failure) {
                    self.suspects.push((worker.clone(), failure));
                }
                // A refusal costs an engine little, and no flood of bad requests may keep a broken worker from being found.
                let is_free = failure.is_refusal() && self.reached == 1;
                self.delivery != Delivery::Control
                    && self.reached <= max_retries
                    && (is_free || self.router.retry_budget.allows(class, cluster.now()))
            }
        };
        Next {
            should_retry: may_retry && self.any_worker(worker.spec.pool).is_some(),
            is_most_telling: match failure {
                // The worker that failed might have served what this one refuses.
                AttemptFailure::Denied(_) | AttemptFailure::TooLong => !self.has_failed,
                // A worker's own words say more than another's refused connection.
                AttemptFailure::Unreachable(_) => self.last.is_none_or(AttemptFailure::is_refusal),
                AttemptFailure::Transport | AttemptFailure::Status(_) => true,
            },
        }
    }

    /// Whether the failure is the worker's, if another serves the request.
    fn casts_doubt(&self, worker: &Worker, failure: AttemptFailure) -> bool {
        match failure {
            // A worker is not broken because it has unloaded an adapter, or is of a kind that lacks the route.
            AttemptFailure::Denied(_) => {
                let dialect = worker.engine.likely_dialect();
                self.request.model.adapter.is_none()
                    && engines::should_serve(dialect, &paths::canonical(self.request.uri.path()))
            }
            AttemptFailure::TooLong => false,
            _ => !failure.is_backpressure(),
        }
    }

    fn blame(&self, worker: &Arc<Worker>, failure: AttemptFailure) {
        if failure.is_refusal() {
            worker.note_failure(failure.mishap());
        }
        self.router.cluster().record_result(worker, false);
    }

    /// A worker has answered with success, which shows that the earlier failures were not the request's fault.
    pub fn succeeded(self) {
        let cluster = self.router.cluster();
        for (worker, failure) in &self.suspects {
            self.blame(worker, *failure);
        }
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

    /// Without a second opinion, a denial or a 500, which is how llama.cpp answers bad input, counts only while
    /// requests like this one are being served.
    pub fn not_retried(self) {
        for (worker, failure) in &self.suspects {
            let may_be_requests_fault = matches!(failure, AttemptFailure::Denied(_) | AttemptFailure::Status(500));
            if !may_be_requests_fault || self.router.witnesses.take(RequestKind::of(self.request)) {
                self.blame(worker, *failure);
            }
        }
    }
}
