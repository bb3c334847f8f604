//! Decides how long to wait for a worker that sends nothing.

use std::time::Duration;

use pointsman_core::fleet::{Pulse, Worker};
use tokio::time::Instant;

use crate::net::Failure;

/// How often a waiting request checks its worker.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
// How long a worker that is down may send nothing, to this request or any other. An engine that is told to stop may
// close its port first, and then finish its requests.
/// Another worker can take the request over.
const GRACE_WITH_SUBSTITUTE: Duration = Duration::from_secs(3);
/// The worker would be sending something if it were still at work.
const GRACE_WHEN_OVERDUE: Duration = Duration::from_secs(10);
const GRACE_OTHERWISE: Duration = Duration::from_secs(60);

/// The wait for the next bytes of one reply.
#[derive(Clone, Copy)]
pub struct Watchdog {
    deadline: Instant,
    since: Instant,
    last_check: Instant,
    has_begun: bool,
    down: Option<Down>,
}

/// A spell in which the worker is down and makes no progress.
#[derive(Clone, Copy)]
struct Down {
    since: Instant,
    /// The worker's count of signs of life when the spell began.
    progress: u64,
}

impl Watchdog {
    pub fn for_first_byte(timeout: Duration) -> Self {
        let now = Instant::now();
        Self { deadline: now + timeout, since: now, last_check: now, has_begun: false, down: None }
    }

    pub fn for_next_chunk(timeout: Duration) -> Self {
        Self { has_begun: true, ..Self::for_first_byte(timeout) }
    }

    pub fn next_check(&self) -> Instant {
        self.deadline.min(self.last_check + CHECK_INTERVAL)
    }

    /// How long the reply had been silent at the last check, counted from the engine's last pause if there was one.
    pub fn silence(&self) -> Duration {
        self.last_check - self.since
    }

    /// The error says why the wait is over.
    pub fn check(&mut self, worker: &Worker, has_substitute: impl Fn() -> bool) -> Result<(), Failure> {
        let now = Instant::now();
        let pulse = worker.engine.pulse();
        let since_last_check = now - std::mem::replace(&mut self.last_check, now);
        if pulse == Pulse::Paused {
            self.since = now;
            self.deadline = (self.deadline + since_last_check).max(now + CHECK_INTERVAL * 2);
        }
        if now >= self.deadline {
            return Err(Failure::TimedOut);
        }
        if !matches!(pulse, Pulse::Silent | Pulse::Closed) {
            self.down = None;
            return Ok(());
        }

        let progress = worker.progress();
        let since = match self.down {
            Some(down) if down.progress == progress => down.since,
            _ => now,
        };
        self.down = Some(Down { since, progress });

        let is_overdue = self.has_begun || worker.engine.dialect().hangs_at_exit;
        let grace = match (pulse, has_substitute()) {
            // Its probes have timed out several times already.
            (Pulse::Silent, true) if !self.has_begun => Duration::ZERO,
            (_, true) => GRACE_WITH_SUBSTITUTE,
            (Pulse::Closed, false) if is_overdue => GRACE_WHEN_OVERDUE,
            _ => GRACE_OTHERWISE,
        };
        match pulse {
            _ if now - since < grace => Ok(()),
            Pulse::Silent => Err(Failure::TimedOut),
            _ => Err(Failure::Broken("it has closed its port, and sends nothing more".to_owned())),
        }
    }
}
