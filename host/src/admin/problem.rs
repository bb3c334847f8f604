//! The errors of the routes that manage the fleet, in the shape that SMG and vllm-router give them.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use pointsman_core::fleet::Conflict;

use crate::net::read_up_to;

pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(serde::Serialize, utoipa::ToSchema)]
pub struct Problem {
    #[serde(skip)]
    status: StatusCode,
    error: String,
    code: &'static str,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, message: impl std::fmt::Display) -> Self {
        Self { status, code, error: format!("{message:#}") }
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
        (self.status, Json(self)).into_response()
    }
}

pub async fn read_body(body: Body, limit: usize) -> Result<Vec<u8>, Problem> {
    let read = tokio::time::timeout(UPLOAD_TIMEOUT, read_up_to(body, limit)).await;
    let Ok(Ok(read)) = read else { return Err(Problem::invalid("the body was cut short or too slow")) };
    read.ok_or_else(|| {
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "BODY_TOO_LARGE", format!("the body is over {limit} bytes"))
    })
}
