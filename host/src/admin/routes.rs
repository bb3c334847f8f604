//! Which route does what. Those that manage the fleet have the paths of SMG and vllm-router.

use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::routing::{any, delete, get, post, put};
use http::StatusCode;
use pointsman_core::policy::Kind;

use super::problem::Problem;
use super::state::Admin;
use super::{
    broadcast, candidates, dashboard, decisions, exposition, filters, guard, listing, openapi, policies, workers,
};
use crate::net::ApiError;

pub fn routes(admin: &Arc<Admin>) -> Router {
    Router::new()
        .route("/admin/policy", get(policies::status).put(policies::push).delete(policies::withdraw))
        .route("/admin/policy/rollback", post(policies::roll_back))
        .route("/admin/policies", get(policies::list))
        .route("/admin/filter", put(filters::push).delete(filters::remove))
        .route("/admin/filter/rollback", post(filters::roll_back))
        .route("/admin/filters", get(filters::list))
        .route("/admin/policy/shadow", candidates::shadow_route(Kind::Policy))
        .route("/admin/policy/trial", candidates::trial_route(Kind::Policy))
        .route("/admin/filter/shadow", candidates::shadow_route(Kind::Filter))
        .route("/admin/filter/trial", candidates::trial_route(Kind::Filter))
        .route("/admin/models/{*name}", delete(workers::forget_model))
        .route("/admin/overview", get(dashboard::overview))
        .route("/admin/cases", get(decisions::cases))
        .route("/admin/decisions", get(decisions::by_query))
        .route("/admin/decisions/{*request_id}", get(decisions::of_request))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "the admin route takes other methods")
        })
        .merge(management())
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "not_found", "the admin port has no such route"))
        .layer(from_fn_with_state(admin.guard.clone(), guard::on_admin_port))
        .route("/metrics", get(exposition::metrics))
        .route("/openapi.json", get(openapi::description))
        .merge(dashboard::files())
        .with_state(admin.clone())
}

/// The routes that the public port serves too, to those with the admin key.
pub fn public_routes(admin: &Arc<Admin>) -> Router {
    management().route_layer(from_fn_with_state(admin.guard.clone(), guard::on_public_port)).with_state(admin.clone())
}

/// Every method of every path is answered here, so that none reaches an engine from the public port.
fn management() -> Router<Arc<Admin>> {
    let paths = [
        ("/workers", get(listing::all).post(workers::create)),
        ("/add_worker", post(workers::add_by_query)),
        ("/remove_worker", post(workers::remove_by_query)),
        ("/list_workers", get(listing::urls)),
        ("/get_loads", get(listing::loads)),
        ("/flush_cache", post(broadcast::flush_cache)),
        (broadcast::PREFIX, any(async || Problem::invalid("name the engines' route, as in /admin/broadcast/pause"))),
    ];
    let mut routes = Router::new();
    for (path, methods) in paths {
        routes = routes.route(&format!("{path}/"), methods.clone()).route(path, methods);
    }
    routes
        .route("/workers/{*x}", get(listing::one).put(workers::replace).patch(workers::amend).delete(workers::delete))
        .route("/admin/broadcast/{*path}", post(broadcast::send))
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", "this route does not take that method")
        })
}
