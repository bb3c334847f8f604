//! What the admin routes share.

use std::sync::Arc;

use pointsman_core::cluster::Cluster;
use pointsman_core::router::Router;
use pointsman_wasm::Runtime;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tracing_appender::non_blocking::ErrorCounter;

use super::guard::Guard;
use super::replies::{REPLICAS_UNLISTED, Rollout};
use super::timeline::Timeline;
use crate::control::broadcast::Broadcaster;
use crate::control::{Applied, Change, Members, Store, StoreError, Upkeep};
use crate::net::ApiError;
use crate::pipeline::{AWAITS_POLICY, Pipeline};

/// Pushes that are read and compiled at a time. Others wait their turn, with their bodies unread.
const CONCURRENT_PUSHES: usize = 2;
/// Broadcasts in progress. With the limit on a body, this bounds their memory.
pub const MAX_BROADCASTS: usize = 16;

pub struct Admin {
    pub pipeline: Arc<Pipeline>,
    pub runtime: Arc<Runtime>,
    pub store: Arc<Store>,
    pub members: Arc<Members>,
    pub upkeep: Arc<Upkeep>,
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

    /// Runs `work` to its end, even if the caller stops waiting.
    pub(super) async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let store = self.store.clone();
        Ok(spawn_blocking(move || work(&store)).await.map_err(|cause| StoreError::Invalid(cause.to_string()))??)
    }

    /// Makes the change, if there is one, and says how far the rules have got.
    pub(super) async fn rollout(&self, change: Option<Change>) -> Result<Rollout, ApiError> {
        self.with_store(move |store| {
            let Applied { revision, mut notices } = match change {
                Some(change) => store.apply(&change)?,
                None => Applied { revision: store.revision(), notices: Vec::new() },
            };
            if !store.is_ready() {
                notices.push(AWAITS_POLICY.to_owned());
            }
            let replicas = match store.replicas() {
                Ok(replicas) => replicas,
                Err(cause) => {
                    notices.push(format!("{REPLICAS_UNLISTED}, since {cause}"));
                    Vec::new()
                }
            };
            let notice = (!notices.is_empty()).then(|| notices.join(". Also, "));
            Ok(Rollout { revision, replicas, notice })
        })
        .await
    }

    pub(super) fn cluster(&self) -> &Cluster {
        self.pipeline.cluster()
    }
}
