//! Tells an idle HTTP/1 connection from one that is slow to send its headers, and limits how long each may last.
//!
//! hyper has one timeout for both. Slow headers must be cut soon, but an idle connection must outlast the client's own
//! limit: a request that is sent while the server closes the connection is lost.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::rt::{Sleep, Timer};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::connection_limit::ConnectionLimit;

/// Most proxies and clients keep an idle connection for 60 to 300 s, and Google Cloud's load balancers for 600 s.
const KEEP_ALIVE: Duration = Duration::from_secs(620);
/// A connection that was in use more recently is likely to have its next request on the way, so it keeps its place.
const LEAST_IDLE: Duration = Duration::from_secs(1);
/// A busy connection changes its phase thousands of times a second, which must not cost a timer each.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A new connection starts here, so one that never sends a byte is cut as soon as a slow one.
    ReadingHeaders {
        since: Instant,
    },
    Serving,
    Idle {
        since: Instant,
    },
}

/// Why a connection should close.
pub enum Overdue {
    Headers,
    Idle,
}

/// What one connection is doing. Only that connection's task uses it.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Phase>>);

impl Activity {
    pub fn start() -> Self {
        Self(Arc::new(Mutex::new(Phase::ReadingHeaders { since: Instant::now() })))
    }

    pub fn bytes_arrived(&self) {
        let mut phase = self.0.lock();
        if matches!(*phase, Phase::Idle { .. }) {
            *phase = Phase::ReadingHeaders { since: Instant::now() };
        }
    }

    pub fn request_arrived(&self) {
        *self.0.lock() = Phase::Serving;
    }

    fn exchange_ended(&self) {
        let mut phase = self.0.lock();
        if *phase == Phase::Serving {
            *phase = Phase::Idle { since: Instant::now() };
        }
    }

    fn phase(&self) -> Phase {
        *self.0.lock()
    }

    /// A change of phase wakes nothing, so poll this each time that the connection has been polled.
    pub async fn overdue(&self, header_timeout: Duration, connections: &ConnectionLimit) -> Overdue {
        loop {
            let phase = self.phase();
            let changed = poll_fn(|_| if self.phase() == phase { Poll::Pending } else { Poll::Ready(()) });
            tokio::select! {
                biased;
                () = changed => {}
                overdue = limit_of(phase, header_timeout, connections) => return overdue,
            }
            sleep(LOOK_AGAIN).await;
        }
    }
}

async fn limit_of(phase: Phase, header_timeout: Duration, connections: &ConnectionLimit) -> Overdue {
    match phase {
        Phase::Serving => pending().await,
        Phase::ReadingHeaders { since } => {
            sleep_until(since + header_timeout).await;
            Overdue::Headers
        }
        Phase::Idle { since } => {
            sleep_until(since + LEAST_IDLE).await;
            _ = timeout_at(since + KEEP_ALIVE.max(header_timeout), connections.place_wanted()).await;
            Overdue::Idle
        }
    }
}

/// hyper starts its header timer when it has finished with a request's body and its reply, and has no other way to
/// say so. This timer takes note of that moment, and never fires.
impl Timer for Activity {
    fn sleep(&self, _: Duration) -> Pin<Box<dyn Sleep>> {
        self.exchange_ended();
        Box::pin(Never)
    }

    fn sleep_until(&self, _: std::time::Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(Duration::MAX)
    }
}

struct Never;

impl Sleep for Never {}

impl Future for Never {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}
