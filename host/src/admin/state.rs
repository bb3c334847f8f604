//! What the admin routes share.

use std::sync::Arc;

use pointsman_core::cluster::Cluster;
use pointsman_core::router::Router;
use pointsman_wasm::Runtime;
use tokio::sync::Semaphore;
use tracing_appender::non_blocking::ErrorCounter;

use super::guard::Guard;
use super::timeline::Timeline;
use crate::control::broadcast::Broadcaster;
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
    pub members: Arc<Members>,
    pub broadcaster: Broadcaster,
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

    pub(super) fn cluster(&self) -> &Cluster {
        self.pipeline.cluster()
    }
}
