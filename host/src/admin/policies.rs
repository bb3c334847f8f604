//! The routes that show, swap and roll back policies.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use http::HeaderMap;
use pointsman_core::policy::{Kind, Scope};
use pointsman_core::supervisor::PolicyStatus;

use super::replies::PolicyList;
use super::state::Admin;
use super::upload::{MaybeParams, Named, Params, receive, refused};
use crate::control::Change;
use crate::net::ApiError;

const ONLY_HERE: &str =
    "this changes only this replica; to change them all, give each `--policy oci://...` and move the tag";

type Answer = Result<Json<PolicyStatus>, ApiError>;

async fn change(admin: &Admin, scope: Scope, change: Change) -> Answer {
    let status = admin.policies.apply(scope, change).await?;
    let notice = admin.cluster().is_shared().then(|| ONLY_HERE.to_owned());
    Ok(Json(PolicyStatus { notice: notice.inspect(|notice| tracing::warn!("{notice}")), ..status }))
}

/// The live policy
#[utoipa::path(
    get, path = "/admin/policy", operation_id = "getPolicy",
    params(Params),
    responses((status = 200, description = "Done", body = PolicyStatus))
)]
pub async fn status(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    Ok(Json(admin.router().status(&Params::of(query)?.scope()?).0))
}

/// All live policies, and the built-ins
#[utoipa::path(
    get, path = "/admin/policies", operation_id = "listPolicies",
    responses((status = 200, description = "Done", body = PolicyList))
)]
pub async fn list(State(admin): State<Arc<Admin>>) -> Json<PolicyList> {
    Json(PolicyList::new(admin.router().statuses().into_iter().map(|(status, _)| status).collect()))
}

/// Put the previous policy live
#[utoipa::path(
    post, path = "/admin/policy/rollback", operation_id = "rollBackPolicy",
    params(Params),
    responses((status = 200, description = "Done", body = PolicyStatus))
)]
pub async fn roll_back(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    change(&admin, Params::of(query)?.scope()?, Change::RollBack).await
}

/// Give a model or a pool back to the default policy
#[utoipa::path(
    delete, path = "/admin/policy", operation_id = "removePolicy",
    params(Params),
    responses((status = 200, description = "Done", body = PolicyStatus))
)]
pub async fn withdraw(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    change(&admin, Params::of(query)?.scope()?, Change::Remove).await
}

/// Put a policy live; on 422 the old one keeps routing
#[utoipa::path(
    put, path = "/admin/policy", operation_id = "pushPolicy",
    params(Params), request_body(content(("application/wasm"), (Named = "application/json"))),
    responses((status = 200, description = "Done", body = PolicyStatus))
)]
pub async fn push(State(admin): State<Arc<Admin>>, query: MaybeParams, headers: HeaderMap, body: Body) -> Answer {
    // A task of its own, so that a caller who hangs up during a long compile still gets its policy.
    let deploy = async move {
        let (scope, deployment) = receive(&admin, Kind::Policy, query, &headers, body).await?;
        change(&admin, scope, Change::Set(deployment)).await
    };
    tokio::spawn(deploy).await.map_err(refused)?
}
