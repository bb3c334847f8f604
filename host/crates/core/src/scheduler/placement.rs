//! One placement being asked for, and the answers that it can get.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cache::events::EventMatch;
use crate::fleet::{Pool, Subset, Worker};
use crate::policy::decisions::Decision;
use crate::policy::{Effects, Observers, Rejection};
use crate::request::Request;
use crate::request::tenant_loads::Seniority;
use crate::request::turn::Turn;
use crate::request::waiting::{Age, Flow};
use crate::routing::{Counted, Redirect};
use crate::scheduler::Reservation;
use crate::sessions::SessionKey;
use crate::types::{Millis, Share, Time};

/// What a request keeps from one placement to the next, so that a retry does not start its wait again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waited {
    pub(crate) age: Option<Age>,
    pub(crate) held: Millis,
    /// The part of `held` that can never fail the request: its waits for a cache, and before its client sent it again.
    pub(crate) excused: Millis,
    /// The pool for which the request was last held, and with what number.
    pub(crate) last_hold: Option<(Pool, f64)>,
}

pub struct RouteRequest {
    pub(crate) ticket: u64,
    pub(crate) request: Arc<Request>,
    pub(crate) pool: Pool,
    pub(crate) session: Option<SessionKey>,
    pub(crate) events: EventMatch,
    /// Ids of the workers that have already failed this request.
    pub tried: Vec<u64>,
    /// The worker that keeps something which the request refers to. No other can serve it.
    pub keeper: Option<Arc<Worker>>,
    pub subset: Option<Arc<Subset>>,
    /// Workers with a shorter context come last. 0 when context sets no worker apart.
    pub(crate) least_context: u64,
    /// For a decode leg: the worker that computes the prompt.
    pub prefill_worker: Option<Arc<Worker>>,
    pub waited: Waited,
    /// A dry run only asks whether the filters would let the request go on. If so, it is placed with no reservation.
    pub is_dry_run: bool,
    /// The request only waits, until this time, for its model to have a worker that it has not tried. It is placed with
    /// no reservation.
    pub(crate) awaits_worker: Option<Time>,
    /// Once the request has been held for this long in all, it moves on to a fallback.
    pub(crate) patience: Option<Millis>,
    /// The effects of the filters that have sent the request to this model.
    pub(crate) effects: Effects,
    pub(crate) held_since: Option<Time>,
    /// Set while the request's wait is a cache filter's doing.
    pub(crate) excused_since: Option<Time>,
    /// The request has taken over the place of an earlier request of its client's.
    pub(crate) has_kept_place: bool,
    /// Counts the request for the filter that holds it.
    pub(crate) held_by: Option<Share>,
    pub(crate) observers: Observers,
    pub(crate) counted: Counted,
    /// The records of the request's first hold, and of one that came too late.
    pub(crate) holds: Vec<Weak<Decision>>,
}

impl RouteRequest {
    pub(crate) fn new(ticket: u64, request: Arc<Request>, pool: Pool) -> Self {
        let key = |session| SessionKey::new(session, &request.model.id, pool, request.caller.tenant_id());
        let session = request.session_hash().map(key);
        Self {
            ticket,
            request,
            pool,
            session,
            events: EventMatch::default(),
            tried: Vec::new(),
            keeper: None,
            subset: None,
            least_context: 0,
            prefill_worker: None,
            waited: Waited::default(),
            is_dry_run: false,
            awaits_worker: None,
            patience: None,
            effects: Effects::default(),
            held_since: None,
            excused_since: None,
            has_kept_place: false,
            held_by: None,
            observers: Observers::default(),
            counted: Counted::default(),
            holds: Vec::new(),
        }
    }

    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    pub fn request(&self) -> &Arc<Request> {
        &self.request
    }

    /// Sessions are resident where their prompts are computed.
    pub(crate) fn turn(&self) -> Option<&Turn> {
        if self.pool == Pool::Decode { None } else { self.request.turn.as_deref() }
    }

    pub(crate) fn note_hold(&mut self, record: Option<Arc<Decision>>) {
        if let Some(record) = record {
            self.holds.push(Arc::downgrade(&record));
        }
    }

    /// The first call fixes the request's age.
    pub(crate) fn age(&mut self, now: Time) -> Age {
        *self.waited.age.get_or_insert(Age { since: now, ticket: self.ticket })
    }

    pub(crate) fn seniority(&self) -> Seniority {
        let age = self.waited.age.unwrap_or(Age { since: Time::NEVER, ticket: self.ticket });
        Seniority { priority: Reverse(self.request.caller.priority), age }
    }

    /// Takes over the place of the client's earlier request, which had waited from `since`.
    pub(crate) fn take_place(&mut self, since: Time, now: Time) {
        self.waited.age = Some(Age { since, ticket: self.ticket });
        self.waited.held = now - since;
        self.waited.excused = now - since;
        self.has_kept_place = true;
    }

    /// The request's flow, without the tenant's cap.
    pub(crate) fn flow(&self) -> Flow {
        Flow::of(&self.request.caller, xxh3_64_with_seed(self.request.model.base().as_bytes(), self.pool as u64))
    }

    /// The time for which the request has been held, over all its placements.
    pub(crate) fn held(&self, now: Time) -> Millis {
        self.waited.held + self.held_since.map_or(Millis::ZERO, |since| now - since)
    }

    fn excused(&self, now: Time) -> Millis {
        self.waited.excused + self.excused_since.map_or(Millis::ZERO, |since| now - since)
    }

    /// The part of the request's wait that counts towards a refusal.
    pub(crate) fn held_strictly(&self, now: Time) -> Millis {
        self.held(now) - self.excused(now)
    }

    pub(crate) fn set_excused(&mut self, is_excused: bool, now: Time) {
        self.waited.excused = self.excused(now);
        self.excused_since = is_excused.then_some(now);
    }

    fn waited_until(&mut self, now: Time) -> Waited {
        self.age(now);
        Waited { held: self.held(now), excused: self.excused(now), ..self.waited }
    }

    pub(crate) fn placed(&mut self, reservation: Option<Reservation>, now: Time) -> Placed {
        Placed { reservation, waited: self.waited_until(now) }
    }

    /// Without a redirect, the request moves because its model has kept it waiting for too long.
    pub(crate) fn moved(&mut self, redirect: Option<Redirect>, now: Time) -> Refusal {
        Refusal::Moved(Box::new(Move { redirect, waited: Waited { last_hold: None, ..self.waited_until(now) } }))
    }
}

#[derive(Debug)]
pub struct Move {
    pub redirect: Option<Redirect>,
    pub(crate) waited: Waited,
}

pub struct Placed {
    /// None when the policy skipped the prefill pool, and for a dry run.
    pub reservation: Option<Reservation>,
    pub waited: Waited,
}

pub type Placement = Result<Placed, Refusal>;

/// What the caller hears of a request that could not be decided at once.
pub enum Update {
    /// A policy has begun to hold the request. This comes at most once.
    Held,
    /// This comes exactly once, and last, unless the caller withdraws the request.
    Decided(Placement),
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("no healthy {} worker serves this model", .0.name())]
    NoWorker(Pool),
    #[error("{}", .0.message)]
    Rejected(Rejection),
    #[error("the routing policy failed, and this gateway refuses requests that its policy has not passed")]
    PolicyFailed,
    #[error("the filter {0} failed, and a request is never routed without its filters")]
    FilterFailed(Arc<str>),
    #[error("the filter {0} leaves no healthy worker for this request")]
    FilteredOut(Arc<str>),
    #[error(
        "the gateway is holding as many requests as --max-held-requests and --max-held-bytes allow, in all or of this tenant's"
    )]
    HeldTooMany,
    #[error("the gateway held this request for longer than --max-hold-secs allows")]
    HeldTooLong,
    #[error("an abort has ended this request before it reached a worker")]
    Aborted,
    /// [`ModelChoice`](crate::router::models::ModelChoice) follows the move.
    #[error("the request is to go to another model")]
    Moved(Box<Move>),
    #[error("the filter {0} sends this request back to a model that has passed it on")]
    ModelLoop(Arc<str>),
    #[error("the filter {0} sends this request to a model that its tenant may not use")]
    ModelNotAllowed(Arc<str>),
    #[error("the filter {0} sends this request to a model that no worker serves")]
    ModelUnknown(Arc<str>),
}
