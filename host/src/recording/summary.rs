//! What became of one request.

use std::sync::Arc;
use std::time::Duration;

use pointsman_core::counters::Spent;
use pointsman_core::fleet::{ServedModel, Worker};

/// Times count from its arrival.
#[derive(Default)]
pub struct Summary {
    /// That of its last try, or else the last that it was for. None until its body has been read, and if it names none that it can have.
    pub model: Option<Arc<ServedModel>>,
    pub is_streamed: bool,
    /// That of its last try.
    pub worker: Option<Arc<Worker>>,
    /// Until that worker was chosen.
    pub wait: Option<Duration>,
    pub first_token: Option<Duration>,
    pub total: Duration,
    /// It is 499 if the client left.
    pub status: u16,
    /// The code of an error that the gateway has made.
    pub error: Option<&'static str>,
    pub spent: Spent,
    /// How often its stream was continued.
    pub continuations: u32,
}

impl Summary {
    /// nginx's status for that.
    pub const CLIENT_LEFT: u16 = 499;

    /// A request that never had a worker has waited to its end.
    pub fn waited(&self) -> Duration {
        self.wait.unwrap_or(self.total)
    }
}

/// To a hundredth.
pub(super) fn ms(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e5).round() / 100.0
}
