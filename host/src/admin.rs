//! The admin port: metrics, explanations, and everything that changes the gateway.

mod broadcast;
mod dashboard;
mod decisions;
mod entry;
mod exposition;
mod guard;
mod listing;
mod management;
mod members;
mod policies;
mod workers;

use std::sync::Arc;

use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::sync::Semaphore;

pub use broadcast::BroadcastSettings;
use dashboard::Timeline;
pub use entry::{WorkerDefaults, WorkerEntry, check_pool, pool_named};
pub use guard::Guard;
pub use members::Members;

use crate::net::ApiError;
use crate::policy::Runtime;
use crate::proxy::Proxy;
use crate::routing::Router;

/// Pushes that are read and compiled at a time. Others wait their turn, with their bodies unread.
const CONCURRENT_PUSHES: usize = 2;

pub struct Admin {
    router: Arc<Router>,
    runtime: Arc<Runtime>,
    proxy: Arc<Proxy>,
    guard: Arc<Guard>,
    pushes: Arc<Semaphore>,
    members: Arc<Members>,
    broadcast: BroadcastSettings,
    broadcasts: Arc<Semaphore>,
    timeline: Arc<Timeline>,
}

impl Admin {
    pub fn new(
        router: Arc<Router>,
        runtime: Arc<Runtime>,
        proxy: Arc<Proxy>,
        guard: Guard,
        members: Arc<Members>,
        broadcast: BroadcastSettings,
    ) -> Arc<Self> {
        let pushes = Arc::new(Semaphore::new(CONCURRENT_PUSHES));
        let broadcasts = Arc::new(Semaphore::new(broadcast::MAX_BROADCASTS));
        let (guard, timeline) = (Arc::new(guard), Timeline::start(router.clone()));
        Arc::new(Self { router, runtime, proxy, guard, pushes, members, broadcast, broadcasts, timeline })
    }

    pub fn routes(self: &Arc<Self>) -> axum::Router {
        axum::Router::new()
            .route("/admin/policy", get(policies::status).put(policies::push).delete(policies::withdraw))
            .route("/admin/policy/rollback", post(policies::roll_back))
            .route("/admin/policies", get(policies::list))
            .route("/admin/overview", get(dashboard::overview))
            .route("/admin/decisions", get(decisions::by_query))
            .route("/admin/decisions/{*request_id}", get(decisions::of_request))
            .method_not_allowed_fallback(async || {
                ApiError::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "method_not_allowed",
                    "the admin route takes other methods",
                )
            })
            .merge(management::routes())
            .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "not_found", "the admin port has no such route"))
            .layer(from_fn_with_state(self.guard.clone(), guard::on_admin_port))
            .route("/metrics", get(exposition::metrics))
            .route("/openapi.json", get(([(CONTENT_TYPE, "application/json")], include_str!("admin/openapi.json"))))
            .merge(dashboard::files())
            .with_state(self.clone())
    }

    /// The routes that the public port serves too, to those with the admin key.
    pub fn public_routes(self: &Arc<Self>) -> axum::Router {
        management::routes()
            .route_layer(from_fn_with_state(self.guard.clone(), guard::on_public_port))
            .with_state(self.clone())
    }
}
