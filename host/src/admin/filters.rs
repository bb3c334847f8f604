//! The routes that show, push, remove and roll back filters. Each answers with all the filters.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use http::HeaderMap;
use pointsman_core::policy::Kind;

use super::replies::FilterList;
use super::state::Admin;
use super::upload::{Form, MaybeParams, Named, Params, Upload, receive, refused};
use crate::control::{Change, Place};
use crate::net::ApiError;

type Answer = Result<Json<FilterList>, ApiError>;

async fn answer(admin: &Admin, change: Option<Change>) -> Answer {
    let rollout = admin.rollout(change).await?;
    Ok(Json(FilterList::new(
        admin.router().table().filters().map(|filter| filter.status()).collect(),
        admin.store.overrides(),
        rollout,
    )))
}

/// The live filters in the order in which they run, and the built-ins
#[utoipa::path(get, path = "/admin/filters", operation_id = "listFilters", responses((status = 200, description = "Done", body = FilterList)))]
pub async fn list(State(admin): State<Arc<Admin>>) -> Answer {
    answer(&admin, None).await
}

/// Replace the scope's filter of that name, or add one after the others or `before` one of them
#[utoipa::path(
    put, path = "/admin/filter", operation_id = "pushFilter", params(Params),
    request_body(content(("application/wasm"), (Named = "application/json"), (Form = "multipart/form-data"))),
    responses((status = 200, description = "Done", body = FilterList))
)]
pub async fn push(State(admin): State<Arc<Admin>>, query: MaybeParams, headers: HeaderMap, body: Body) -> Answer {
    // A task of its own, so that a caller who hangs up during a long compile still gets its filter.
    let deploy = async move {
        let Upload { rule, before } = receive(&admin, Kind::Filter, query, &headers, body).await?;
        answer(&admin, Some(Change::Push { rule, kind: Kind::Filter, before })).await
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
    answer(&admin, Some(Change::Remove(Place::new(params.scope()?, Kind::Filter, &name)))).await
}

/// Undo the scope's last change of a filter, or the last to the filter of that name
#[utoipa::path(
    post, path = "/admin/filter/rollback", operation_id = "rollBackFilter", params(Params),
    responses((status = 200, description = "Done", body = FilterList))
)]
pub async fn roll_back(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    let params = Params::of(query)?;
    answer(&admin, Some(Change::RollBack { scope: params.scope()?, kind: Kind::Filter, name: params.name })).await
}
