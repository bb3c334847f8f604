//! The routes that show, swap and roll back policies.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use http::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

use super::problem::UPLOAD_TIMEOUT;
use super::replies::PolicyList;
use super::state::Admin;
use crate::config::source::PolicySource;
use crate::control::{Change, StoreError, open};
use crate::net::ApiError;
use pointsman_core::fleet::Pool;
use pointsman_core::policy::{Deployment, Origin, Scope};
use pointsman_core::router::SwapError;
use pointsman_core::supervisor::PolicyStatus;
use pointsman_wasm::LoadError;

const MAX_JSON_BYTES: usize = 1 << 20;
const MAX_MODEL_NAME_BYTES: usize = 512;
const ONLY_HERE: &str =
    "this changes only this replica; to change them all, give each `--policy oci://...` and move the tag";

#[derive(Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Params {
    /// The policy of this model
    model: Option<String>,
    /// The policy of this pool
    pool: Option<Pool>,
    /// For a pushed component: what logs and metrics call it
    name: Option<String>,
    /// For a pushed component: a JSON object
    settings: Option<String>,
}

type MaybeParams = Result<Query<Params>, QueryRejection>;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    /// A built-in, or a live policy.
    policy: String,
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    settings: Option<Map<String, Value>>,
    model: Option<String>,
    pool: Option<Pool>,
}

fn refused(reason: impl ToString) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "policy_refused", reason)
}

impl Params {
    fn of(query: MaybeParams) -> Result<Self, ApiError> {
        query.map(|Query(params)| params).map_err(|cause| ApiError::bad_request("invalid_query", cause.body_text()))
    }

    fn scope(&self) -> Result<Scope, ApiError> {
        match (self.model.as_deref(), self.pool) {
            (None, None | Some(Pool::Regular)) => Ok(Scope::Default),
            (None, Some(pool)) => Ok(Scope::Pool(pool)),
            (Some(model), None) if (1..=MAX_MODEL_NAME_BYTES).contains(&model.len()) => Ok(Scope::Model(model.into())),
            (Some(_), None) => Err(refused(format!("a model's name has 1 to {MAX_MODEL_NAME_BYTES} bytes"))),
            (Some(_), Some(_)) => Err(refused("a policy is set for a model or for a pool, not for both")),
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Thread(_) | StoreError::Swap(SwapError::Start(_) | SwapError::TooManyScopes) => refused(error),
            StoreError::Swap(SwapError::NoSuchScope(_)) => Self::new(StatusCode::NOT_FOUND, "policy_not_found", error),
            StoreError::Swap(SwapError::NoHistory | SwapError::DefaultStays) => {
                Self::new(StatusCode::CONFLICT, "conflict", error)
            }
        }
    }
}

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
    let params = Params::of(query)?;
    let says_wasm =
        headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/wasm"));
    let turn = admin.turns.pushes.clone().acquire_owned().await.map_err(refused)?;
    let limit = admin.runtime.limits().component_bytes;
    let bytes = tokio::time::timeout(UPLOAD_TIMEOUT, crate::net::read_up_to(body, limit.max(MAX_JSON_BYTES))).await;
    let bytes = bytes.map_err(|_| refused("the upload took too long"))??;
    let bytes = bytes.ok_or_else(|| refused(LoadError::TooLarge(limit)))?;
    // A task of its own, so that a caller who hangs up during a long compile still gets its policy.
    let deploy = async move {
        let (_turn, loading) = (turn, admin.clone());
        // curl labels a body as a form unless told otherwise, so the bytes have the last word.
        let is_wasm = says_wasm || bytes.starts_with(b"\0asm");
        let load = move || if is_wasm { component(&loading, &params, &bytes) } else { named(&loading, params, &bytes) };
        let (scope, deployment) = tokio::task::spawn_blocking(load).await.map_err(refused)??;
        change(&admin, scope, Change::Set(deployment)).await
    };
    tokio::spawn(deploy).await.map_err(refused)?
}

fn component(admin: &Admin, params: &Params, bytes: &[u8]) -> Result<(Scope, Arc<Deployment>), ApiError> {
    let scope = params.scope()?;
    let settings = serde_json::from_str(params.settings.as_deref().unwrap_or("{}"));
    let settings = settings.map_err(|cause| refused(format!("`settings` must be a JSON object: {cause}")))?;
    let program = admin.runtime.load(bytes).map_err(refused)?;
    let name = params.name.as_deref().filter(|name| !name.is_empty()).unwrap_or("custom");
    Ok((scope, Deployment::new(name, Origin::Pushed, program, settings)))
}

/// A built-in, or a policy that is live already, with other settings. Never a path: the admin key
/// should not open the gateway's files.
fn named(admin: &Admin, params: Params, bytes: &[u8]) -> Result<(Scope, Arc<Deployment>), ApiError> {
    let expected = r#"send a component as application/wasm, or JSON such as {"policy": "prefix_hash", "settings": {}}"#;
    if bytes.len() > MAX_JSON_BYTES {
        return Err(refused(format!("{expected}, of at most {MAX_JSON_BYTES} bytes")));
    }
    if params.name.is_some() || params.settings.is_some() {
        return Err(refused(format!("`name` and `settings` in the query are for a component; {expected}")));
    }
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let named: Named = serde_json::from_str(&text).map_err(|cause| refused(format!("{expected}: {cause}")))?;
    let scope = Params { model: named.model.or(params.model), pool: named.pool.or(params.pool), ..params }.scope()?;
    let settings = named.settings.unwrap_or_default();
    let deployment = match (PolicySource::builtin(&named.policy), admin.policies.live_policy(&named.policy, &scope)) {
        (Ok(source), _) => open(&admin.runtime, &source, settings).map_err(refused)?,
        (Err(_), Some(live)) => live.with_settings(settings),
        (Err(unknown), None) => return Err(refused(unknown)),
    };
    Ok((scope, deployment))
}
