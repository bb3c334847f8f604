//! Tells a policy how its placements ended.

use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_protocol::reply::Usage;

use crate::types::{Millis, Signal};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum End {
    Completed,
    Failed,
    /// The client left, which is what it means when nobody says otherwise.
    #[default]
    Cancelled,
}

impl End {
    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// How a placement ended. Times count from when the request was sent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub ticket: u64,
    pub end: End,
    /// None if it was never sent.
    pub worker_id: Option<u64>,
    pub status: Option<u16>,
    pub first_token: Option<Millis>,
    pub total: Millis,
    pub usage: Usage,
}

/// The outcomes that wait for one instance, each with its request's id.
#[derive(Default)]
pub struct Outcomes(Mutex<Vec<(Arc<str>, Outcome)>>);

impl Outcomes {
    pub fn take(&self) -> Vec<(Arc<str>, Outcome)> {
        std::mem::take(&mut self.0.lock())
    }
}

/// Sends an instance the outcome of a ticket when dropped, and so exactly once on every path.
pub struct Observer {
    /// Gone with the instance.
    outcomes: std::sync::Weak<Outcomes>,
    scheduler: Arc<Signal>,
    request_id: Arc<str>,
    pub outcome: Outcome,
}

impl Observer {
    pub fn new(outcomes: &Arc<Outcomes>, scheduler: Arc<Signal>, request_id: Arc<str>, ticket: u64) -> Self {
        Self {
            outcomes: Arc::downgrade(outcomes),
            scheduler,
            request_id,
            outcome: Outcome { ticket, ..Outcome::default() },
        }
    }

    pub fn is_for(&self, outcomes: &Arc<Outcomes>) -> bool {
        self.outcomes.as_ptr() == Arc::as_ptr(outcomes)
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        if let Some(outcomes) = self.outcomes.upgrade() {
            outcomes.0.lock().push((self.request_id.clone(), self.outcome));
            self.scheduler.wake();
        }
    }
}

/// All who are owed one ticket's outcome: its policy, and its filters.
#[derive(Default)]
pub struct Observers {
    pub policy: Option<Observer>,
    pub filters: Vec<Observer>,
}

impl Observers {
    pub fn is_empty(&self) -> bool {
        self.policy.is_none() && self.filters.is_empty()
    }

    /// Sends each observer's outcome now, once `fill` has completed it.
    pub fn tell(&mut self, fill: impl Fn(&mut Outcome)) {
        if let Some(mut observer) = self.policy.take() {
            fill(&mut observer.outcome);
        }
        for mut observer in self.filters.drain(..) {
            fill(&mut observer.outcome);
        }
    }
}
