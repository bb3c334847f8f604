//! The routes that show, swap and roll back policies.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use http::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Admin;
use crate::fleet::Pool;
use crate::net::ApiError;
use crate::policy::{LoadError, Source, builtins};
use crate::routing::{Deployment, Scope, Status, SwapError};

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_JSON_BYTES: usize = 1 << 20;
const MAX_MODEL_NAME_BYTES: usize = 512;
const ONLY_HERE: &str =
    "this changes only this replica; to change them all, give each `--policy oci://...` and move the tag";

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    model: Option<String>,
    pool: Option<Pool>,
    /// For a pushed component, which has no other place for these two.
    name: Option<String>,
    settings: Option<String>,
}

type MaybeParams = Result<Query<Params>, QueryRejection>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Named {
    policy: String,
    #[serde(default)]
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

impl From<SwapError> for ApiError {
    fn from(error: SwapError) -> Self {
        match error {
            SwapError::Load(_) | SwapError::TooManyScopes | SwapError::Thread(_) => refused(error),
            SwapError::NoSuchScope(_) => Self::new(StatusCode::NOT_FOUND, "policy_not_found", error),
            SwapError::NoHistory | SwapError::DefaultStays => Self::new(StatusCode::CONFLICT, "conflict", error),
        }
    }
}

async fn change(
    admin: Arc<Admin>,
    work: impl FnOnce(&Admin) -> Result<Status, ApiError> + Send + 'static,
) -> Result<Json<Status>, ApiError> {
    let notice = admin.router.is_shared().then_some(ONLY_HERE);
    let status = tokio::task::spawn_blocking(move || work(&admin)).await.map_err(refused)??;
    notice.inspect(|notice| tracing::warn!("{notice}"));
    Ok(Json(Status { notice, ..status }))
}

pub async fn status(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Result<Json<Status>, ApiError> {
    Ok(Json(admin.router.status(&Params::of(query)?.scope()?)))
}

pub async fn list(State(admin): State<Arc<Admin>>) -> Json<Value> {
    let builtins: Vec<_> = builtins::ALL.iter().map(|b| json!({"name": b.name, "summary": b.summary})).collect();
    Json(json!({"live": admin.router.statuses(), "builtins": builtins}))
}

pub async fn roll_back(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Result<Json<Status>, ApiError> {
    let scope = Params::of(query)?.scope()?;
    change(admin, move |admin| Ok(admin.router.roll_back(&scope)?)).await
}

pub async fn withdraw(State(admin): State<Arc<Admin>>, query: MaybeParams) -> Result<Json<Status>, ApiError> {
    let scope = Params::of(query)?.scope()?;
    change(admin, move |admin| Ok(admin.router.withdraw(&scope)?)).await
}

pub async fn push(
    State(admin): State<Arc<Admin>>,
    query: MaybeParams,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Status>, ApiError> {
    let params = Params::of(query)?;
    let says_wasm =
        headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/wasm"));
    let turn = admin.pushes.clone().acquire_owned().await.map_err(refused)?;
    let limit = admin.runtime.limits().component_bytes;
    let bytes = tokio::time::timeout(UPLOAD_TIMEOUT, crate::net::read_up_to(body, limit.max(MAX_JSON_BYTES))).await;
    let bytes = bytes.map_err(|_| refused("the upload took too long"))??;
    let bytes = bytes.ok_or_else(|| refused(LoadError::TooLarge(limit)))?;
    change(admin, move |admin| {
        let _turn = turn;
        // curl labels a body as a form unless told otherwise, so the bytes have the last word.
        let is_wasm = says_wasm || bytes.starts_with(b"\0asm");
        let (scope, deployment) =
            if is_wasm { component(admin, &params, &bytes) } else { named(admin, params, &bytes) }?;
        Ok(admin.router.deploy(scope, deployment)?)
    })
    .await
}

fn component(admin: &Admin, params: &Params, bytes: &[u8]) -> Result<(Scope, Arc<Deployment>), ApiError> {
    let scope = params.scope()?;
    let settings = serde_json::from_str(params.settings.as_deref().unwrap_or("{}"));
    let settings = settings.map_err(|cause| refused(format!("`settings` must be a JSON object: {cause}")))?;
    let program = admin.runtime.load(bytes).map_err(refused)?;
    let name = params.name.as_deref().filter(|name| !name.is_empty()).unwrap_or("custom");
    Ok((scope, Deployment::new(name, "pushed".to_owned(), program, settings)))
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
    let deployment = match (Source::builtin(&named.policy), admin.router.live_policy(&named.policy, &scope)) {
        (Ok(source), _) => Deployment::open(&admin.runtime, &source, settings).map_err(refused)?,
        (Err(_), Some(live)) => Deployment::new(&live.name, live.origin.clone(), live.program.clone(), settings),
        (Err(unknown), None) => return Err(refused(unknown)),
    };
    Ok((scope, deployment))
}
