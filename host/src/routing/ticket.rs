//! One placement being asked for, and the answers it can get.

use std::sync::Arc;

use super::Charge;
use super::mailbox::Observer;
use crate::cache::SessionKey;
use crate::fleet::{Pool, Worker};
use crate::policy::{Rejection, Request};

pub struct Ticket {
    pub(super) number: u64,
    pub(super) request: Arc<Request>,
    pub(super) pool: Pool,
    pub(super) session: Option<SessionKey>,
    /// Ids of the workers that have already failed this request.
    pub tried: Vec<u64>,
    /// For a decode leg: the worker that computes the prompt.
    pub prefill_worker: Option<Arc<Worker>>,
    pub(super) held_since_ms: Option<f64>,
    /// The instance that is owed this ticket's outcome.
    pub(super) observer: Option<Box<Observer>>,
}

impl Ticket {
    pub(super) fn new(number: u64, request: Arc<Request>, pool: Pool) -> Self {
        let session = request.session().map(|session| SessionKey::new(session, &request.model, pool as u8));
        Self {
            number,
            request,
            pool,
            session,
            tried: Vec::new(),
            prefill_worker: None,
            held_since_ms: None,
            observer: None,
        }
    }

    pub(super) fn held_ms(&self, now_ms: f64) -> f64 {
        self.held_since_ms.map_or(0.0, |since_ms| now_ms - since_ms)
    }

    /// A stream's first token marks the end of its prefill, and so does a prefill worker's reply.
    pub(super) fn shows_prefill_end(&self) -> bool {
        self.request.prompt.streamed() || self.pool == Pool::Prefill
    }
}

/// A worker, charged; or none when the policy skipped the prefill pool.
pub type Placement = Result<Option<Charge>, Refusal>;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("no healthy {} worker serves this model", .0.name())]
    NoWorker(Pool),
    #[error("{}", .0.message)]
    Rejected(Rejection),
    #[error("the routing policy failed, and this gateway refuses requests that its policy has not passed")]
    PolicyFailed,
    #[error("the routing policy is holding as many requests as --max-held-requests and --max-held-bytes allow")]
    HeldTooMany,
    #[error("the routing policy held this request for longer than --max-hold-secs allows")]
    HeldTooLong,
}
