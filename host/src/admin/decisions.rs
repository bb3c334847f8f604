//! `GET /admin/decisions/{request_id}`: why a recent request went where it did, what it waits for, or why it failed.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, RawQuery, State};
use http::StatusCode;
use pointsman_core::policy::decisions::Decision;

use super::replies::{Cases, Decisions};
use super::state::Admin;
use super::waiters::waiters;
use crate::net::ApiError;

/// Clients choose request ids, and some use one for a whole session.
const MAX_DECISIONS: usize = 256;

/// Why a recent request went where it did, for an id that a path cannot hold, such as `..`
#[utoipa::path(
    get, path = "/admin/decisions", operation_id = "findDecisions",
    params(("request_id" = String, Query)),
    responses((status = 200, description = "Done", body = Decisions))
)]
pub async fn by_query(admin: State<Arc<Admin>>, query: RawQuery) -> Result<Json<Decisions>, ApiError> {
    of_request(admin, Path(request_id(query)?)).await
}

/// All that is known of a request's decisions, for `pointsman policy replay`
#[utoipa::path(
    get, path = "/admin/cases", operation_id = "getCases",
    params(("request_id" = String, Query)),
    responses((status = 200, description = "Done", body = Cases))
)]
pub async fn cases(State(admin): State<Arc<Admin>>, query: RawQuery) -> Result<Json<Cases>, ApiError> {
    let decisions = find(&admin, &request_id(query)?);
    if decisions.is_empty() {
        return Err(not_found(
            "no recent decision has this request id: the request was not routed here, or too long ago",
        ));
    }
    Ok(Json(Cases::of(&decisions)))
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
    let decisions: Vec<_> = find(&admin, &id).iter().map(|decision| decision.detail()).collect();
    let waiting: Vec<_> =
        waiters(&admin.pipeline).into_iter().filter(|waiter| *waiter.request_id == id).take(MAX_DECISIONS).collect();
    let mut unserved = admin.pipeline.unserved.newest(MAX_DECISIONS, |request| *request.request_id == id);
    unserved.reverse();
    if decisions.is_empty() && waiting.is_empty() && unserved.is_empty() {
        return Err(not_found("no recent request has this id: it went to another replica, or came too long ago"));
    }
    Ok(Json(Decisions { decisions, waiting, unserved }))
}

/// A request's decisions. Where a shadow disagreed, its decision follows the live one.
fn find(admin: &Admin, id: &str) -> Vec<Arc<Decision>> {
    let mut decisions = admin.router().decisions().of_request(id, MAX_DECISIONS);
    for [live, shadow] in admin.router().table().shadows().flat_map(|shadow| shadow.disagreements_of(id)) {
        match decisions.iter().position(|decision| Arc::ptr_eq(decision, &live)) {
            Some(at) => decisions.insert(at + 1, shadow),
            None => _ = decisions.splice(..0, [live, shadow]),
        }
    }
    decisions
}

fn not_found(message: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "decision_not_found", message)
}
