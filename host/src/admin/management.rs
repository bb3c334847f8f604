//! The routes that manage the fleet, under the paths and with the errors of SMG and vllm-router.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use http::StatusCode;
use serde_json::json;

use super::{Admin, broadcast, listing, workers};
use crate::fleet::Conflict;
use crate::net::read_up_to;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);

/// Every method of every path is answered here, so that none reaches an engine from the public port.
pub fn routes() -> axum::Router<Arc<Admin>> {
    let paths = [
        ("/workers", get(listing::all).post(workers::create)),
        ("/add_worker", post(workers::add_by_query)),
        ("/remove_worker", post(workers::remove_by_query)),
        ("/list_workers", get(listing::urls)),
        ("/get_loads", get(listing::loads)),
        ("/flush_cache", post(broadcast::flush_cache)),
        (broadcast::PREFIX, any(async || Problem::invalid("name the engines' route, as in /admin/broadcast/pause"))),
    ];
    let add = |routes: axum::Router<_>, (path, methods): (&str, axum::routing::MethodRouter<_>)| {
        routes.route(&format!("{path}/"), methods.clone()).route(path, methods)
    };
    paths
        .into_iter()
        .fold(axum::Router::new(), add)
        .route("/workers/{*x}", get(listing::one).put(workers::update).patch(workers::update).delete(workers::delete))
        .route(&format!("{}/{{*path}}", broadcast::PREFIX), post(broadcast::send))
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", "this route does not take that method")
        })
}

pub struct Problem {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, message: impl std::fmt::Display) -> Self {
        Self { status, code, message: format!("{message:#}") }
    }

    pub fn invalid(message: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "INVALID_REQUEST", message)
    }

    pub fn no_worker(message: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "WORKER_NOT_FOUND", message)
    }
}

impl From<anyhow::Error> for Problem {
    fn from(cause: anyhow::Error) -> Self {
        Self::invalid(cause)
    }
}

impl From<Box<Conflict>> for Problem {
    fn from(conflict: Box<Conflict>) -> Self {
        Self::new(StatusCode::CONFLICT, "WORKER_CONFLICT", conflict)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"error": self.message, "code": self.code}))).into_response()
    }
}

pub async fn read_body(body: Body, limit: usize) -> Result<Vec<u8>, Problem> {
    let read = tokio::time::timeout(UPLOAD_TIMEOUT, read_up_to(body, limit)).await;
    let read = read.ok().and_then(Result::ok).ok_or_else(|| Problem::invalid("the body was cut short or too slow"))?;
    read.ok_or_else(|| {
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "BODY_TOO_LARGE", format!("the body is over {limit} bytes"))
    })
}
