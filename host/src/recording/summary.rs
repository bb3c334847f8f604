//! What became of one request.

use std::sync::Arc;
use std::time::Duration;

use pointsman_core::counters::Spent;
use pointsman_core::fleet::{Mishap, ServedModel, Worker};
use pointsman_core::policy::RuleName;
use pointsman_protocol::text::clip;

use crate::net::ApiError;

const MAX_MESSAGE_BYTES: usize = 300;

/// Times count from the request's arrival.
#[derive(Default)]
pub struct Summary {
    /// The model of the last try, or else the last model that the request was for. None until the body has been read,
    /// and if the request names no model that it can have.
    pub model: Option<Arc<ServedModel>>,
    pub is_streamed: bool,
    /// The worker of the last try.
    pub worker: Option<Arc<Worker>>,
    /// The time until `worker` was chosen.
    pub wait: Option<Duration>,
    pub first_token: Option<Duration>,
    pub total: Duration,
    /// [`Self::CLIENT_LEFT`] if the client left.
    pub status: u16,
    /// What the status alone does not say.
    pub fault: Option<Box<Fault>>,
    pub spent: Spent,
    /// How often the stream was continued.
    pub continuations: u32,
}

pub enum Fault {
    /// The gateway has answered with an error of its own.
    Gateway { code: &'static str, rule: Option<RuleName>, message: Option<String> },
    /// A reply has gone wrong after its status.
    Worker(Mishap),
}

impl Fault {
    pub fn of(error: &ApiError) -> Self {
        let message = error.public_message().map(|message| clip(message, MAX_MESSAGE_BYTES).to_owned());
        Self::Gateway { code: error.code, rule: error.rule.as_deref().cloned(), message }
    }
}

impl Summary {
    /// nginx's status for a client that has left.
    pub const CLIENT_LEFT: u16 = 499;

    /// The code of an error that the gateway has made.
    pub fn error(&self) -> Option<&'static str> {
        match self.fault.as_deref()? {
            Fault::Gateway { code, .. } => Some(code),
            Fault::Worker(_) => None,
        }
    }

    /// A request that never had a worker has waited to its end.
    pub fn waited(&self) -> Duration {
        self.wait.unwrap_or(self.total)
    }
}

/// Milliseconds, rounded to a hundredth.
pub(super) fn ms(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e5).round() / 100.0
}
