//! `GET /admin/decisions/{request_id}`: why a recent request went where it did.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, RawQuery, State};
use http::StatusCode;
use pointsman_core::decisions::Decision;

use super::replies::{Cases, Decisions};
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
pub async fn by_query(admin: State<Arc<Admin>>, query: RawQuery) -> Result<Json<Decisions>, ApiError> {
    of_request(admin, Path(request_id(query)?)).await
}

/// All that is known of those decisions, for `pointsman policy replay`
#[utoipa::path(
    get, path = "/admin/cases", operation_id = "getCases",
    params(("request_id" = String, Query)),
    responses((status = 200, description = "Done", body = Cases))
)]
pub async fn cases(State(admin): State<Arc<Admin>>, query: RawQuery) -> Result<Json<Cases>, ApiError> {
    Ok(Json(Cases::of(&find(&admin, &request_id(query)?)?)))
}

fn request_id(RawQuery(query): RawQuery) -> Result<String, ApiError> {
    let mut pairs = url::form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    let id = pairs.find(|(name, _)| name == "request_id").map(|(_, id)| id.into_owned());
    id.ok_or_else(|| ApiError::bad_request("invalid_query", "give ?request_id="))
}

/// Why a recent request went where it did, by its reply's x-request-id
#[utoipa::path(
    get, path = "/admin/decisions/{request_id}", operation_id = "getDecisions",
    params(("request_id" = String, Path)),
    responses((status = 200, description = "Done", body = Decisions))
)]
pub async fn of_request(State(admin): State<Arc<Admin>>, Path(id): Path<String>) -> Result<Json<Decisions>, ApiError> {
    Ok(Json(Decisions { decisions: find(&admin, &id)?.iter().map(|decision| decision.detail()).collect() }))
}

fn find(admin: &Admin, id: &str) -> Result<Vec<Arc<Decision>>, ApiError> {
    let mut decisions = admin.router().decisions().of_request(id, MAX_DECISIONS);
    for [live, shadow] in admin.router().table().shadows().flat_map(|shadow| shadow.disagreements_of(id)) {
        match decisions.iter().position(|it| Arc::ptr_eq(it, &live)) {
            Some(at) => decisions.insert(at + 1, shadow),
            None => _ = decisions.splice(..0, [live, shadow]),
        }
    }
    if decisions.is_empty() {
        let message = "no recent decision has this request id: the request was not routed here, or too long ago";
        return Err(ApiError::new(StatusCode::NOT_FOUND, "decision_not_found", message));
    }
    Ok(decisions)
}
