//! Reads what is pushed as a policy or a filter, and for which scope.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, ensure};
use axum::body::{Body, Bytes};
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use http::{HeaderMap, StatusCode, header};
use pointsman_core::fleet::Pool;
use pointsman_core::policy::{Deployment, Kind, Origin, PolicySettings, Scope};
use pointsman_core::routing::Rule;
use pointsman_wasm::LoadError;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::problem::UPLOAD_TIMEOUT;
use super::state::Admin;
use crate::config::source::PolicySource;
use crate::control::{ChangeError, StoreError, open};
use crate::net::ApiError;

/// Twice the limit on a file of settings.
const MAX_JSON_BYTES: usize = 32 << 20;
const MAX_MODEL_NAME_BYTES: usize = 512;

#[derive(Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Params {
    /// Act on this model's rules
    model: Option<String>,
    /// Act on this pool's rules
    pool: Option<Pool>,
    /// What logs and metrics call a pushed component; which filter is meant
    pub name: Option<String>,
    /// For a pushed component: a JSON object
    settings: Option<String>,
    /// For a pushed filter: the scope's filter that it is to run before
    before: Option<String>,
}

pub type MaybeParams = Result<Query<Params>, QueryRejection>;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Named {
    /// A built-in, or what is live already. It is also read under the key `filter`.
    #[serde(alias = "filter")]
    policy: String,
    /// What logs and metrics call it, if not that.
    name: Option<String>,
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    settings: Option<PolicySettings>,
    model: Option<String>,
    pool: Option<Pool>,
    /// For a filter: the scope's filter that it is to run before.
    before: Option<String>,
}

/// For settings that are too long for a query.
#[derive(ToSchema)]
pub struct Form {
    #[schema(value_type = String, format = Binary)]
    component: Bytes,
    /// A JSON object
    #[schema(value_type = Option<String>)]
    settings: Option<Bytes>,
}

pub struct Upload {
    pub rule: Rule,
    pub before: Option<String>,
}

impl Upload {
    /// Refuses `before`, which only the push of a filter may have.
    pub fn without_before(self) -> Result<Rule, ApiError> {
        match self.before {
            Some(_) => Err(refused("only a filter that goes live can be placed before another")),
            None => Ok(self.rule),
        }
    }
}

pub fn refused(reason: impl ToString) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "policy_refused", reason)
}

impl Params {
    pub fn of(query: MaybeParams) -> Result<Self, ApiError> {
        query.map(|Query(params)| params).map_err(|cause| ApiError::bad_request("invalid_query", cause.body_text()))
    }

    pub fn scope(&self) -> Result<Scope, ApiError> {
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
            StoreError::Rules(_) | StoreError::Invalid(_) => refused(error),
            StoreError::Disk(_) => Self::new(StatusCode::INSUFFICIENT_STORAGE, "not_stored", error),
            StoreError::Sharing(_) | StoreError::Unconfirmed(_) => Self::unavailable("not_shared", error),
            StoreError::Change(ChangeError::NoSuchFilter(_) | ChangeError::NothingToPrecede(..)) => {
                Self::new(StatusCode::NOT_FOUND, "filter_not_found", error)
            }
            StoreError::Change(ChangeError::NoSuchPolicy(_)) => {
                Self::new(StatusCode::NOT_FOUND, "policy_not_found", error)
            }
            StoreError::Change(_) | StoreError::TrialIsRunning(_) => Self::new(StatusCode::CONFLICT, "conflict", error),
        }
    }
}

/// Blocks no thread of the runtime while it compiles.
pub async fn receive(
    admin: &Arc<Admin>,
    kind: Kind,
    query: MaybeParams,
    headers: &HeaderMap,
    body: Body,
) -> Result<Upload, ApiError> {
    let params = Params::of(query)?;
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let turn = admin.turns.pushes.clone().acquire_owned().await.map_err(refused)?;
    let limit = admin.runtime.limits().component_bytes;
    let reading = crate::net::read_up_to(body, limit.saturating_add(MAX_JSON_BYTES));
    let bytes =
        tokio::time::timeout(UPLOAD_TIMEOUT, reading).await.map_err(|_| refused("the upload took too long"))??;
    let bytes = Bytes::from(bytes.ok_or_else(|| refused(LoadError::TooLarge(limit)))?);

    let form = match multer::parse_boundary(content_type) {
        Ok(boundary) => Some(read_form(bytes.clone(), boundary).await.map_err(|cause| refused(format!("{cause:#}")))?),
        // curl labels a body as a form unless told otherwise, so the bytes have the last word.
        Err(_) if content_type.starts_with("application/wasm") || bytes.starts_with(b"\0asm") => {
            Some(Form { component: bytes.clone(), settings: None })
        }
        Err(_) => None,
    };

    let admin = admin.clone();
    let load = move || {
        let _turn = turn;
        match form {
            Some(form) => component(&admin, kind, &params, &form),
            None => named(&admin, kind, params, &bytes),
        }
    };
    tokio::task::spawn_blocking(load).await.map_err(refused)?
}

async fn read_form(body: Bytes, boundary: String) -> anyhow::Result<Form> {
    let limit = multer::SizeLimit::new().for_field("settings", MAX_JSON_BYTES as u64);
    let constraints = multer::Constraints::new().allowed_fields(vec!["component", "settings"]).size_limit(limit);
    let body = futures_util::stream::iter([Ok::<_, Infallible>(body)]);
    let mut parts = multer::Multipart::with_constraints(body, boundary, constraints);
    let mut component = None;
    let mut settings = None;
    while let Some(part) = parts.next_field().await? {
        let field = if part.name() == Some("component") { &mut component } else { &mut settings };
        ensure!(field.replace(part.bytes().await?).is_none(), "the form has a field twice");
    }
    Ok(Form { component: component.context("the form needs the field `component`")?, settings })
}

fn component(admin: &Admin, kind: Kind, params: &Params, form: &Form) -> Result<Upload, ApiError> {
    let scope = params.scope()?;
    let settings = match (&form.settings, &params.settings) {
        (Some(_), Some(_)) => return Err(refused("give `settings` in the form or in the query, not in both")),
        (Some(bytes), None) => encoding_rs::UTF_8.decode(bytes).0,
        (None, text) => text.as_deref().unwrap_or("{}").into(),
    };
    let settings = serde_json::from_str(&settings);
    let settings = settings.map_err(|cause| refused(format!("`settings` must be a JSON object: {cause}")))?;
    let program = admin.runtime.load(kind, &form.component).map_err(refused)?;
    let name = params.name.as_deref().filter(|name| !name.is_empty()).unwrap_or("custom");
    let deployment = Deployment::new(name, Origin::Pushed, program, settings);
    Ok(Upload { rule: Rule { scope, deployment }, before: params.before.clone() })
}

/// A built-in, or a policy that is live already, with other settings. Never a path: the admin key
/// should not open the gateway's files.
fn named(admin: &Admin, kind: Kind, params: Params, bytes: &[u8]) -> Result<Upload, ApiError> {
    let expected = r#"send a component as application/wasm, or JSON such as {"policy": "prefix_hash", "settings": {}}"#;
    if bytes.len() > MAX_JSON_BYTES {
        return Err(refused(format!("{expected}, of at most {MAX_JSON_BYTES} bytes")));
    }
    if params.name.is_some() || params.settings.is_some() {
        return Err(refused(format!("`name` and `settings` in the query are for a component; {expected}")));
    }
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let named: Named = serde_json::from_str(&text).map_err(|cause| refused(format!("{expected}: {cause}")))?;

    let before = named.before.or(params.before.clone());
    let scope = Params { model: named.model.or(params.model), pool: named.pool.or(params.pool), ..params }.scope()?;
    let settings = named.settings.unwrap_or_default();
    let deployment = match (PolicySource::builtin(kind, &named.policy), admin.store.live(kind, &named.policy, &scope)) {
        (Ok(source), _) => open(&admin.runtime, kind, &source, settings).map_err(refused)?,
        (Err(_), Some(live)) => live.with_settings(settings),
        (Err(unknown), None) => return Err(refused(unknown)),
    };
    let deployment = match named.name {
        Some(name) if !name.is_empty() => deployment.renamed(&name),
        _ => deployment,
    };
    Ok(Upload { rule: Rule { scope, deployment }, before })
}
