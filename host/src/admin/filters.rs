//! The routes that show, push, remove and roll back filters. Each answers with all the filters.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use http::HeaderMap;
use pointsman_core::policy::Kind;

use super::replies::FilterList;
use super::state::Admin;
use super::upload::{MaybeParams, Named, Params, receive, refused};
use crate::control::{Change, Place};
use crate::net::ApiError;

type Answer = Result<Json<FilterList>, ApiError>;

async fn all(admin: &Admin, changed: Option<u64>) -> Json<FilterList> {
    let live = admin.router().filters().iter().map(|filter| filter.status()).collect();
    Json(FilterList::new(live, admin.rollout(changed).await))
}

async fn change(admin: &Admin, change: Change) -> Answer {
    Ok(all(admin, Some(admin.policies.apply(change).await?)).await)
}

/// The live filters in the order in which they run, and the built-ins
#[utoipa::path(get, path = "/admin/filters", operation_id = "listFilters", responses((status = 200, description = "Done", body = FilterList)))]
pub async fn list(State(admin): State<Arc<Admin>>) -> Json<FilterList> {
    all(&admin, None).await
}

/// Replace the scope's filter of that name, or add one after the others
#[utoipa::path(
    put, path = "/admin/filter", operation_id = "pushFilter", params(Params),
    request_body(content(("application/wasm"), (Named = "application/json"))),
    responses((status = 200, description = "Done", body = FilterList))
)]
pub async fn push(State(admin): State<Arc<Admin>>, query: MaybeParams, headers: HeaderMap, body: Body) -> Answer {
    // A task of its own, so that a caller who hangs up during a long compile still gets its filter.
    let deploy = async move {
        let (scope, deployment) = receive(&admin, Kind::Filter, query, &headers, body).await?;
        change(&admin, Change::Set(scope, Kind::Filter, deployment)).await
    };
    tokio::spawn(deploy).await.map_err(refused)?
}

/// Remove the filter of that name
#[utoipa::path(
    delete, path = "/admin/filter", operation_id = "removeFilter", params(Params),
    responses((status = 200, description = "Done", body = FilterList))
)]
pub async fn remove(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    let params = Params::of(query)?;
    let name =
        params.name.clone().ok_or_else(|| ApiError::bad_request("invalid_query", "name the filter with ?name="))?;
    change(&admin, Change::Remove(Place { scope: params.scope()?, filter: Some(name) })).await
}

/// Undo the scope's last change of a filter, or the last to the filter of that name
#[utoipa::path(
    post, path = "/admin/filter/rollback", operation_id = "rollBackFilter", params(Params),
    responses((status = 200, description = "Done", body = FilterList))
)]
pub async fn roll_back(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    let params = Params::of(query)?;
    change(&admin, Change::RollBack(params.scope()?, Kind::Filter, params.name)).await
}
