//! The routes that show, push, remove and roll back filters. Each answers with all the filters.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use http::HeaderMap;
use pointsman_core::policy::{Kind, Scope};

use super::replies::FilterList;
use super::state::Admin;
use super::upload::{MaybeParams, Named, Params, receive, refused};
use crate::control::Change;
use crate::net::ApiError;

const ONLY_HERE: &str =
    "this changes only this replica; to change them all, give each `--filter oci://...` and move the tag";

type Answer = Result<Json<FilterList>, ApiError>;

fn all(admin: &Admin) -> FilterList {
    FilterList::new(admin.router().filters().iter().map(|filter| filter.status()).collect())
}

async fn change(admin: &Admin, scope: Scope, name: Option<String>, change: Change) -> Answer {
    admin.policies.apply_to_filter(scope, name, change).await?;
    let notice = admin.cluster().is_shared().then(|| ONLY_HERE.to_owned());
    Ok(Json(FilterList { notice: notice.inspect(|notice| tracing::warn!("{notice}")), ..all(admin) }))
}

/// The live filters in the order in which they run, and the built-ins
#[utoipa::path(get, path = "/admin/filters", operation_id = "listFilters", responses((status = 200, description = "Done", body = FilterList)))]
pub async fn list(State(admin): State<Arc<Admin>>) -> Json<FilterList> {
    Json(all(&admin))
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
        change(&admin, scope, None, Change::Set(deployment)).await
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
    change(&admin, params.scope()?, Some(name), Change::Remove).await
}

/// Undo the scope's last change of a filter, or the last to the filter of that name
#[utoipa::path(
    post, path = "/admin/filter/rollback", operation_id = "rollBackFilter", params(Params),
    responses((status = 200, description = "Done", body = FilterList))
)]
pub async fn roll_back(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    let params = Params::of(query)?;
    change(&admin, params.scope()?, params.name, Change::RollBack).await
}
