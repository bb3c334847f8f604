//! A worker's load for one request, held by a guard until the request really ends.

use std::sync::{Arc, Weak};

use super::ledger::Entry;
use super::mailbox::Observer;
use super::{Decision, Router};
use crate::fleet::Worker;
use crate::policy::{End, Outcome};
use crate::reply::Usage;

/// Dropping it releases the load. Unless [`Charge::finish`] said otherwise, the request was cancelled.
pub struct Charge {
    pub worker: Arc<Worker>,
    /// The record of why it went there, while the journal has it.
    pub decision: Weak<Decision>,
    pub(super) router: Arc<Router>,
    pub(super) entry: Box<Entry>,
    pub(super) sent_ms: f64,
    pub(super) outcome: Outcome,
    pub(super) observer: Option<Box<Observer>>,
}

impl Charge {
    pub fn answered(&mut self, status: u16) {
        self.outcome.status = Some(status);
    }

    /// A stream has brought its first token.
    pub fn first_token(&mut self) {
        self.outcome.first_token_ms = Some(self.router.clock.now_ms() - self.sent_ms);
        self.prefilled();
    }

    /// The worker is done with the prompt.
    pub fn prefilled(&mut self) {
        self.router.ledger.lock().prefilled(&mut self.entry, self.router.clock.now_ms());
        self.router.released();
    }

    pub fn finish(mut self, end: End, usage: Usage) {
        self.outcome.end = end;
        self.outcome.usage = usage;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let now_ms = self.router.clock.now_ms();
        self.outcome.total_ms = now_ms - self.sent_ms;
        // First, so that a policy never sees load fall without having been told why.
        if let Some(mut observer) = self.observer.take() {
            observer.outcome = self.outcome;
        }
        let divergence = self.router.ledger.lock().release(&mut self.entry, &self.outcome, now_ms);
        self.router.released();
        if let Some(gap) = divergence.filter(|_| self.router.clock.is_real()) {
            tracing::warn!(
                worker = &*self.worker.name,
                predicted = format_args!("{:.0}%", gap.predicted * 100.0),
                reported = format_args!("{:.0}%", gap.reported * 100.0),
                "predicted and reported cached tokens diverge; {}",
                if gap.reported < gap.predicted {
                    "check that the engine has prefix caching on, and that the gateway knows all its ranks"
                } else {
                    "the worker has traffic, or a cache, that this gateway does not know of"
                }
            );
        }
    }
}
