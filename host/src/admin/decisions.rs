//! `GET /admin/decisions/{request_id}`: why a recent request went where it did.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, RawQuery, State};
use http::StatusCode;
use serde_json::{Value, json};

use super::Admin;
use crate::net::ApiError;

/// Clients choose request ids, and some use one for a whole session.
const MAX_DECISIONS: usize = 256;

/// For an id that a path cannot hold, such as `..`.
pub async fn by_query(admin: State<Arc<Admin>>, RawQuery(query): RawQuery) -> Result<Json<Value>, ApiError> {
    let mut pairs = url::form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    let id = pairs.find(|(name, _)| name == "request_id").map(|(_, id)| id.into_owned());
    of_request(admin, Path(id.ok_or_else(|| ApiError::bad_request("invalid_query", "give ?request_id="))?)).await
}

pub async fn of_request(State(admin): State<Arc<Admin>>, Path(id): Path<String>) -> Result<Json<Value>, ApiError> {
    let decisions = admin.router.journal.of_request(&id, MAX_DECISIONS);
    if decisions.is_empty() {
        let message = "no recent decision has this request id: the request was not routed here, or too long ago";
        return Err(ApiError::new(StatusCode::NOT_FOUND, "decision_not_found", message));
    }
    Ok(Json(json!({"decisions": decisions.iter().map(|decision| decision.to_json()).collect::<Vec<_>>()})))
}
