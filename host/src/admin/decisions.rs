//! `GET /admin/decisions/{request_id}`: why a recent request went where it did.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, RawQuery, State};
use http::StatusCode;

use super::replies::Decisions;
use super::state::Admin;
use crate::net::ApiError;

/// Clients choose request ids, and some use one for a whole session.
const MAX_DECISIONS: usize = 256;

/// The same, for an id that a path cannot hold, such as `..`
#[utoipa::path(
    get, path = "/admin/decisions", operation_id = "findDecisions",
    params(("request_id" = String, Query)),
    responses((status = 200, description = "Done", body = Decisions))
)]
pub async fn by_query(admin: State<Arc<Admin>>, RawQuery(query): RawQuery) -> Result<Json<Decisions>, ApiError> {
    let mut pairs = url::form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    let id = pairs.find(|(name, _)| name == "request_id").map(|(_, id)| id.into_owned());
    of_request(admin, Path(id.ok_or_else(|| ApiError::bad_request("invalid_query", "give ?request_id="))?)).await
}

/// Why a recent request went where it did, by its reply's x-request-id
#[utoipa::path(
    get, path = "/admin/decisions/{request_id}", operation_id = "getDecisions",
    params(("request_id" = String, Path)),
    responses((status = 200, description = "Done", body = Decisions))
)]
pub async fn of_request(State(admin): State<Arc<Admin>>, Path(id): Path<String>) -> Result<Json<Decisions>, ApiError> {
    let decisions = admin.router().decisions().of_request(&id, MAX_DECISIONS);
    if decisions.is_empty() {
        let message = "no recent decision has this request id: the request was not routed here, or too long ago";
        return Err(ApiError::new(StatusCode::NOT_FOUND, "decision_not_found", message));
    }
    Ok(Json(Decisions { decisions: decisions.iter().map(|decision| decision.detail()).collect() }))
}
