//! What the admin routes share.

use std::sync::Arc;

use pointsman_core::cluster::Cluster;
use pointsman_core::router::Router;
use pointsman_wasm::Runtime;
use tokio::sync::Semaphore;
use tracing_appender::non_blocking::ErrorCounter;

use super::guard::Guard;
use super::replies::Rollout;
use super::timeline::Timeline;
use crate::control::broadcast::Broadcaster;
use crate::control::trials::Trials;
use crate::control::{Members, PolicyStore};
use crate::pipeline::Pipeline;

/// Pushes that are read and compiled at a time. Others wait their turn, with their bodies unread.
const CONCURRENT_PUSHES: usize = 2;
/// Broadcasts in progress. With the limit on a body, this bounds their memory.
pub const MAX_BROADCASTS: usize = 16;

pub struct Admin {
    pub pipeline: Arc<Pipeline>,
    pub runtime: Arc<Runtime>,
    pub policies: Arc<PolicyStore>,
    pub trials: Arc<Trials>,
    pub members: Arc<Members>,
    pub broadcaster: Arc<Broadcaster>,
    pub guard: Arc<Guard>,
    pub dropped_log_lines: ErrorCounter,
    pub timeline: Arc<Timeline>,
    pub turns: Turns,
}

pub struct Turns {
    pub(super) pushes: Arc<Semaphore>,
    pub(super) broadcasts: Arc<Semaphore>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { pushes: Semaphore::new(CONCURRENT_PUSHES).into(), broadcasts: Semaphore::new(MAX_BROADCASTS).into() }
    }
}

impl Admin {
    pub(super) fn router(&self) -> &Router {
        self.pipeline.router()
    }

    /// `changed` is the revision that the request has just made.
    pub(super) async fn rollout(&self, changed: Option<u64>) -> Rollout {
        let replicas =
            self.policies.replicas().await.unwrap_or_default().into_iter().map(|(_, replica)| replica).collect();
        let notice = changed.and_then(|_| self.policies.notice());
        notice.iter().filter(|_| self.cluster().is_shared()).for_each(|notice| tracing::warn!("{notice}"));
        Rollout { revision: changed.unwrap_or_else(|| self.policies.revision()), replicas, notice }
    }

    pub(super) fn cluster(&self) -> &Cluster {
        self.pipeline.cluster()
    }
}
