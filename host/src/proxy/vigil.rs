//! Decides how long to wait for a worker that sends nothing.

use std::time::Duration;

use pointsman_core::fleet::{Pulse, Worker};
use tokio::time::Instant;

use crate::net::Failure;

/// How often a waiting request looks at its worker.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How long a worker that is down may send nothing, to this request or any other: if another can take the request
/// over; if it would be sending something; and otherwise. An engine that is told to stop may close its port first, and
/// then finish its requests.
const WITH_SUBSTITUTE: Duration = Duration::from_secs(3);
const WHEN_OVERDUE: Duration = Duration::from_secs(10);
const WHEN_IN_DOUBT: Duration = Duration::from_secs(60);

/// The wait for the next bytes of one reply.
#[derive(Clone, Copy)]
pub struct Vigil {
    deadline: Instant,
    since: Instant,
    last_look: Instant,
    has_begun: bool,
    /// When the worker was first seen down, and its count of signs of life then.
    down: Option<(Instant, u64)>,
}

impl Vigil {
    pub fn for_first_byte(timeout: Duration) -> Self {
        let now = Instant::now();
        Self { deadline: now + timeout, since: now, last_look: now, has_begun: false, down: None }
    }

    pub fn for_next_chunk(timeout: Duration) -> Self {
        Self { has_begun: true, ..Self::for_first_byte(timeout) }
    }

    pub fn next_look(&self) -> Instant {
        self.deadline.min(self.last_look + LOOK_EVERY)
    }

    /// Up to the last look, and since the last pause.
    pub fn silence(&self) -> Duration {
        self.last_look - self.since
    }

    /// The error says why the wait is over.
    pub fn look(&mut self, worker: &Worker, has_substitute: impl Fn() -> bool) -> Result<(), Failure> {
        let (now, pulse) = (Instant::now(), worker.engine.pulse());
        let since_last_look = now - std::mem::replace(&mut self.last_look, now);
        if pulse == Pulse::Paused {
            self.since = now;
            self.deadline = (self.deadline + since_last_look).max(now + LOOK_EVERY * 2);
        }
        if now >= self.deadline {
            return Err(Failure::TimedOut);
        }
        if !matches!(pulse, Pulse::Silent | Pulse::Closed) {
            self.down = None;
            return Ok(());
        }

        let progress = worker.progress();
        let (since, _) = *self.down.insert(self.down.filter(|(_, then)| *then == progress).unwrap_or((now, progress)));
        let is_overdue = self.has_begun || worker.engine.dialect().hangs_at_exit;
        let patience = match (pulse, has_substitute()) {
            // Its probes have timed out several times already.
            (Pulse::Silent, true) if !self.has_begun => Duration::ZERO,
            (_, true) => WITH_SUBSTITUTE,
            (Pulse::Closed, false) if is_overdue => WHEN_OVERDUE,
            _ => WHEN_IN_DOUBT,
        };
        match pulse {
            _ if now - since < patience => Ok(()),
            Pulse::Silent => Err(Failure::TimedOut),
            _ => Err(Failure::Broken("it has closed its port, and sends nothing more".to_owned())),
        }
    }
}
