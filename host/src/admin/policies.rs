//! The routes that show, swap and roll back policies.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use http::HeaderMap;
use pointsman_core::policy::{Kind, Scope};

use super::replies::{PolicyList, PolicyReply};
use super::state::Admin;
use super::upload::{Form, MaybeParams, Named, Params, receive, refused};
use crate::control::{Change, Place};
use crate::net::ApiError;

type Answer = Result<Json<PolicyReply>, ApiError>;

async fn answer(admin: &Admin, scope: &Scope, change: Option<Change>) -> Answer {
    let rollout = admin.rollout(change).await?;
    Ok(Json(PolicyReply { status: admin.router().table().status(scope).0, rollout }))
}

/// The live policy
#[utoipa::path(
    get, path = "/admin/policy", operation_id = "getPolicy",
    params(Params),
    responses((status = 200, description = "Done", body = PolicyReply))
)]
pub async fn status(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    answer(&admin, &Params::of(query)?.scope()?, None).await
}

/// All live policies, and the built-ins
#[utoipa::path(
    get, path = "/admin/policies", operation_id = "listPolicies",
    responses((status = 200, description = "Done", body = PolicyList))
)]
pub async fn list(State(admin): State<Arc<Admin>>) -> Json<PolicyList> {
    Json(PolicyList::new(admin.router().table().statuses().into_iter().map(|(status, _)| status).collect()))
}

/// Put the previous policy live
#[utoipa::path(
    post, path = "/admin/policy/rollback", operation_id = "rollBackPolicy",
    params(Params),
    responses((status = 200, description = "Done", body = PolicyReply))
)]
pub async fn roll_back(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    let scope = Params::of(query)?.scope()?;
    answer(&admin, &scope, Some(Change::RollBack { scope: scope.clone(), kind: Kind::Policy, name: None })).await
}

/// Give a model or a pool back to the default policy
#[utoipa::path(
    delete, path = "/admin/policy", operation_id = "removePolicy",
    params(Params),
    responses((status = 200, description = "Done", body = PolicyReply))
)]
pub async fn withdraw(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Answer {
    let scope = Params::of(query)?.scope()?;
    answer(&admin, &scope, Some(Change::Remove(Place::of_policy(&scope)))).await
}

/// Put a policy live; on 422 the old one keeps routing
#[utoipa::path(
    put, path = "/admin/policy", operation_id = "pushPolicy",
    params(Params), request_body(content(("application/wasm"), (Named = "application/json"), (Form = "multipart/form-data"))),
    responses((status = 200, description = "Done", body = PolicyReply))
)]
pub async fn push(State(admin): State<Arc<Admin>>, query: MaybeParams, headers: HeaderMap, body: Body) -> Answer {
    // A task of its own, so that a caller who hangs up during a long compile still gets its policy.
    let deploy = async move {
        let rule = receive(&admin, Kind::Policy, query, &headers, body).await?.without_before()?;
        answer(&admin, &rule.scope.clone(), Some(Change::Push { rule, kind: Kind::Policy, before: None })).await
    };
    tokio::spawn(deploy).await.map_err(refused)?
}
