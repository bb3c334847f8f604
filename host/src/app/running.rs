//! Ends a gateway without losing a request: at a signal, or after another has taken over.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::config::options::ListenOptions;
use crate::control::journal::CounterJournal;
use crate::pipeline::Pipeline;

/// After the last request has ended, the time for its last bytes to leave.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
/// After the grace period, the time for the errors of the requests that are left.
const ABORT_PATIENCE: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(20);

pub struct Running {
    pub listen: ListenOptions,
    pub counters: Option<Arc<CounterJournal>>,
    pub stop: CancellationToken,
    pub retire: CancellationToken,
    /// Each of these two tasks ends when its ports are closed and have no connections.
    pub public: AbortOnDropHandle<()>,
    pub private: AbortOnDropHandle<()>,
    /// A task that ends with the gateway that this one has taken over from.
    pub earlier: Option<AbortOnDropHandle<()>>,
}

async fn until(is_so: impl Fn() -> bool) {
    while !is_so() {
        sleep(POLL).await;
    }
}

fn is_idle(pipeline: &Pipeline) -> bool {
    pipeline.active_requests() + pipeline.queued_requests() == 0
}

impl Running {
    /// Another gateway accepts the connections from now on.
    pub fn retire(&self, pipeline: &Pipeline) {
        tracing::info!(
            requests = pipeline.active_requests(),
            "another gateway has taken over; this one finishes its requests"
        );
        self.retire.cancel();
        pipeline.router().admit_all_sessions();
    }

    /// Waits until a retired gateway can exit. Nothing waits for it, so its requests take as long as they need. It also
    /// outlasts an earlier gateway, whose news it passes on.
    pub async fn finished(&self, pipeline: &Pipeline) {
        let tasks = || [&self.public, &self.private].into_iter().chain(&self.earlier);
        until(|| tasks().all(|task| task.is_finished()) && is_idle(pipeline)).await;
    }

    /// The ports stay open to the end, so that `/readiness` can say what is going on.
    pub async fn shut_down(self, pipeline: &Pipeline) {
        tracing::info!(requests = pipeline.active_requests(), "shutting down; readiness is withdrawn");
        pipeline.drain();
        if !self.retire.is_cancelled() {
            sleep(self.listen.shutdown_delay_secs).await;
        }
        pipeline.refuse_new_requests();
        let is_late = timeout(self.listen.shutdown_grace_period_secs, until(|| is_idle(pipeline))).await.is_err();
        if is_late {
            tracing::warn!(requests = pipeline.active_requests(), "the grace period is over; requests are cut short");
            pipeline.abort();
        }
        self.stop.cancel();
        _ = timeout(if is_late { ABORT_PATIENCE } else { FLUSH_PATIENCE }, self.public).await;
        pipeline.flush_records();
        if let Some(counters) = &self.counters {
            counters.flush();
        }
    }
}
