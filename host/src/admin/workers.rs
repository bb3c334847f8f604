//! The routes that add, change and remove workers.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::response::IntoResponse;
use http::{StatusCode, header};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa::openapi::schema::SchemaType;
use utoipa::openapi::{Array, Object, RefOr, Schema, Type};

use super::listing::{Target, id, named};
use super::problem::{Problem, read_body};
use super::replies::WorkerInfo;
use super::state::Admin;
use crate::config::entry::WorkerEntry;
use crate::control::Notice;
use pointsman_core::fleet::{Address, Worker, WorkerSpec};

const MAX_BODY_BYTES: usize = 1 << 20;
const MAX_VERSION_BYTES: usize = 512;

/// A request's fields. Other routers take many more, so those without a meaning here are named, not refused.
#[derive(Default)]
struct Fields {
    entry: WorkerEntry,
    /// Whether any of the entry's fields is given.
    has_settings: bool,
    draining: Option<bool>,
    weight_version: Option<Arc<str>>,
    ignored: Vec<String>,
}

/// The fields are read one at a time, and so have no type to be described by.
impl utoipa::PartialSchema for Fields {
    fn schema() -> RefOr<Schema> {
        let field = |kind: Type| Object::with_type(kind);
        let mut object = Object::builder();
        for name in ["url", "pool", "worker_type", "api_key", "engine_admin_key", "model_id", "weight_version"] {
            object = object.property(name, field(Type::String));
        }
        for name in ["weight", "priority", "cost", "bootstrap_port", "kv_capacity"] {
            object = object.property(name, field(Type::Number));
        }
        let ranks = Object::builder()
            .schema_type(SchemaType::AnyValue)
            .description(Some(r#"Such as "0-3", a list, or "none""#));
        object
            .property("ranks", ranks)
            .property("draining", field(Type::Boolean))
            .property("labels", field(Type::Object))
            .property("models", Array::new(field(Type::String)))
            .into()
    }
}

impl ToSchema for Fields {
    fn name() -> std::borrow::Cow<'static, str> {
        "WorkerFields".into()
    }
}

impl Fields {
    async fn of_body(body: Body) -> Result<Self, Problem> {
        let bytes = read_body(body, MAX_BODY_BYTES).await?;
        match serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0) {
            Ok(Value::Object(fields)) => Self::of(&fields),
            Ok(_) => Err(Problem::invalid(r#"expected a JSON object, such as {"url": "http://HOST:PORT"}"#)),
            Err(cause) => Err(Problem::invalid(format!("the body is not JSON: {cause}"))),
        }
    }

    fn of_query(query: Option<String>) -> Result<Self, Problem> {
        let pairs = url::form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
        Self::of(&pairs.map(|(name, value)| (name.into_owned(), value.into())).collect())
    }

    fn of(fields: &Map<String, Value>) -> Result<Self, Problem> {
        let has_models = fields.get("models").is_some_and(|list| !list.is_null());
        let mut read = Self::default();
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            read.has_settings |= !matches!(name.as_str(), "draining" | "weight_version");
            // The list of models outranks the one name.
            if name == "model_id" && has_models {
                continue;
            }
            read.set(name, value).with_context(|| format!("`{name}`"))?;
        }
        Ok(read)
    }

    fn set(&mut self, name: &str, value: &Value) -> anyhow::Result<()> {
        let starts_with = |word| value.as_str().is_some_and(|text| text.to_lowercase().starts_with(word));
        match name {
            "draining" => self.draining = Some(flag(value)?),
            "weight_version" => self.weight_version = Some(version(value)?),
            "worker_type" => self.entry.set("pool", value)?,
            "admin_key" | "admin_api_key" => self.entry.set("engine_admin_key", value)?,
            "model_id" if value == "unknown" => {}
            "model_id" => self.entry.set("models", value)?,
            "priority" | "cost" => self.entry.set("labels", &json!({name: value}))?,
            "connection_mode" => ensure!(starts_with("http"), "workers are reached over HTTP only"),
            "kv_connector" => ensure!(starts_with("nixl"), "only NIXL's handoff is supported"),
            _ if WorkerEntry::FIELDS.contains(&name) => self.entry.set(name, value)?,
            // A caller must not have the gateway's files or variables sent to a worker of its choice.
            _ if WorkerEntry::KEY_SOURCES.contains(&name) => bail!(
                "only the config file can name a file or a variable; send `{}` with the key itself",
                WorkerEntry::key_field(name)
            ),
            _ => self.ignored.push(name.to_owned()),
        }
        Ok(())
    }
}

fn flag(value: &Value) -> anyhow::Result<bool> {
    value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok()).context("expected true or false")
}

fn version(value: &Value) -> anyhow::Result<Arc<str>> {
    let text = value.as_str().map(str::to_owned).or_else(|| Some(value.as_u64()?.to_string())).unwrap_or_default();
    ensure!((1..=MAX_VERSION_BYTES).contains(&text.len()), "expected text of up to {MAX_VERSION_BYTES} bytes");
    Ok(text.into())
}

/// What the operator would call these workers, which share an engine.
fn url(workers: &[Arc<Worker>]) -> &str {
    match workers {
        [] => "",
        [only] => &only.name,
        [first, ..] => first.engine.base.as_str(),
    }
}

#[derive(serde::Serialize, ToSchema)]
pub struct Changed {
    status: &'static str,
    success: bool,
    worker_id: String,
    url: String,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    location: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    workers: Option<Vec<WorkerInfo>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ignored_fields: Option<Vec<String>>,
    /// Present if the change could not be stored, or has not reached every replica.
    #[serde(skip_serializing_if = "Option::is_none")]
    notice: Notice,
}

impl Changed {
    fn new(workers: &[Arc<Worker>], message: String, notice: Notice) -> Self {
        Self {
            status: "accepted",
            success: true,
            worker_id: workers.first().map(|worker| id(worker)).unwrap_or_default(),
            url: url(workers).to_owned(),
            message,
            location: None,
            workers: None,
            ignored_fields: None,
            notice,
        }
    }
}

/// A worker that is already there keeps the settings that the entry does not give.
async fn add(admin: &Admin, fields: Fields) -> Result<Changed, Problem> {
    let entry = &fields.entry;
    let defaults = &admin.members.defaults;
    let specs = entry.specs(defaults)?;

    // The drain comes first, before the worker is there to be given a request.
    let mut notice = None;
    if let Some(is_draining) = fields.draining
        && let Some(Address { base, rank, .. }) = &entry.address
    {
        notice = admin.upkeep.drain(base, *rank, is_draining).await;
    }

    let turn = admin.members.turn().await;
    let present = specs.first().map(|spec| admin.find(spec.address.base.as_str())).unwrap_or_default();
    let merge = |spec: WorkerSpec| match present.iter().find(|worker| worker.spec.address.rank == spec.address.rank) {
        Some(worker) => entry.amend(worker.spec.clone(), defaults),
        None => Ok(spec),
    };
    let specs = specs.into_iter().flat_map(|spec| admin.cluster().fleet().resolve(spec));
    let specs = specs.map(merge).collect::<Result<_, _>>()?;
    let (mut workers, of_change) = admin.upkeep.change_workers(turn, &[], specs).await?;
    notice = notice.or(of_change);
    if let Some(version) = fields.weight_version
        && let Some(worker) = workers.first()
    {
        notice = admin.upkeep.declare_weights(worker, version).await.or(notice);
    }
    tracing::info!(worker = url(&workers), "the worker is added");

    let note = admin.members.probe(&workers).await.map(|cause| format!(" (it gets no requests yet: {cause})"));
    // The probe may have found ranks.
    if let Some(whole) = workers.first().filter(|worker| worker.spec.address.rank.is_none()) {
        let found = admin.find(&whole.name);
        if !found.is_empty() {
            workers = found;
        }
    }
    let message = format!("Successfully added worker: {}{}", url(&workers), note.unwrap_or_default());
    let answer = Changed::new(&workers, message, notice);
    Ok(Changed { workers: Some(admin.describe(&workers)), ignored_fields: Some(fields.ignored), ..answer })
}

/// Add an engine, or change one that is there
#[utoipa::path(
    post, path = "/workers", operation_id = "addWorker",
    request_body = Fields,
    responses((status = 200, description = "Done", body = Changed))
)]
pub async fn create(State(admin): State<Arc<Admin>>, body: Body) -> Result<impl IntoResponse, Problem> {
    let mut answer = add(&admin, Fields::of_body(body).await?).await?;
    let location = format!("/workers/{}", answer.worker_id);
    answer.location = Some(location.clone());
    Ok(([(header::LOCATION, location)], Json(answer)))
}

/// Add an engine
#[utoipa::path(
    post, path = "/add_worker", operation_id = "addWorkerByUrl",
    params(("url" = String, Query)),
    responses((status = 200, description = "Done", body = String))
)]
pub async fn add_by_query(State(admin): State<Arc<Admin>>, RawQuery(query): RawQuery) -> Result<String, Problem> {
    Ok(add(&admin, Fields::of_query(query)?).await?.message)
}

/// Set its fields; the others go back to their defaults
#[utoipa::path(
    put, path = "/workers/{worker}", operation_id = "replaceWorker",
    params(("worker" = String, Path)), request_body = Fields,
    responses((status = 200, description = "Done", body = Changed))
)]
pub async fn replace(State(admin): State<Arc<Admin>>, target: Target, body: Body) -> Result<Json<Changed>, Problem> {
    // No answer shows the keys for sending back, so they stay, as the pool does.
    let reset = |WorkerSpec { address, pool, ranks, admin_authorization, .. }| WorkerSpec {
        ranks,
        admin_authorization,
        ..WorkerSpec::new(address, pool)
    };
    update(&admin, target, Fields { has_settings: true, ..Fields::of_body(body).await? }, reset).await
}

/// Change the given fields
#[utoipa::path(
    patch, path = "/workers/{worker}", operation_id = "changeWorker",
    params(("worker" = String, Path)), request_body = Fields,
    responses((status = 200, description = "Done", body = Changed))
)]
pub async fn amend(State(admin): State<Arc<Admin>>, target: Target, body: Body) -> Result<Json<Changed>, Problem> {
    update(&admin, target, Fields::of_body(body).await?, |spec| spec).await
}

async fn update(
    admin: &Admin,
    target: Target,
    Fields { entry, has_settings, draining, weight_version, ignored }: Fields,
    start_from: fn(WorkerSpec) -> WorkerSpec,
) -> Result<Json<Changed>, Problem> {
    let turn = admin.members.turn().await;
    let mut workers = admin.targets(target)?;
    let moves = |worker: &Arc<Worker>| entry.address.as_ref().is_some_and(|to| to.base != worker.engine.base);
    if entry.ranks.is_some() || workers.iter().any(moves) {
        return Err(Problem::invalid("a worker's URL and ranks do not change; add the new one and remove this one"));
    }
    let amend = |worker: &Arc<Worker>| entry.amend(start_from(worker.spec.clone()), &admin.members.defaults);
    let specs = workers.iter().map(amend).collect::<Result<_, _>>()?;
    let mut notice = None;
    if has_settings {
        (workers, notice) = admin.upkeep.change_workers(turn, &workers, specs).await?;
        tracing::info!(worker = url(&workers), "the worker's settings are changed");
    } else {
        drop(turn);
    }
    if let Some(version) = weight_version
        && let Some(worker) = workers.first()
    {
        notice = admin.upkeep.declare_weights(worker, version).await.or(notice);
    }
    if let Some(is_draining) = draining
        && let Some(worker) = workers.first()
    {
        // The engine may have been restarted since its last probe.
        if worker.is_draining() && !is_draining {
            admin.broadcaster.prober.verify(worker).await;
        }
        let rank = if workers.len() == 1 { worker.rank() } else { None };
        notice = admin.upkeep.drain(&worker.engine.base, rank, is_draining).await.or(notice);
    }
    let answer = Changed::new(&workers, format!("Successfully updated worker: {}", url(&workers)), notice);
    Ok(Json(Changed { workers: Some(admin.describe(&workers)), ignored_fields: Some(ignored), ..answer }))
}

/// Remove it; its requests finish
#[utoipa::path(
    delete, path = "/workers/{worker}", operation_id = "removeWorker",
    params(("worker" = String, Path)),
    responses((status = 200, description = "Done", body = Changed))
)]
pub async fn delete(State(admin): State<Arc<Admin>>, target: Target) -> Result<Json<Changed>, Problem> {
    let turn = admin.members.turn().await;
    let workers = admin.targets(target)?;
    let (_, notice) = admin.upkeep.change_workers(turn, &workers, Vec::new()).await?;
    Ok(Json(Changed::new(&workers, format!("Successfully removed worker: {}", url(&workers)), notice)))
}

/// Forget a model that has no workers, so that its requests get 404
#[utoipa::path(
    delete, path = "/admin/models/{model}", operation_id = "forgetModel",
    params(("model" = String, Path)),
    responses((status = 200, description = "Done", body = serde_json::Value))
)]
pub async fn forget_model(State(admin): State<Arc<Admin>>, name: Target) -> Result<Json<Value>, Problem> {
    let name = named(name)?;
    if admin.cluster().fleet().snapshot().workers.iter().any(|worker| worker.serves(&name)) {
        return Err(Problem::new(
            StatusCode::CONFLICT,
            "WORKER_CONFLICT",
            "a worker lists that model; remove it first",
        ));
    }
    if admin.cluster().aliases().named(&name).is_some() {
        let message = "the config file names that model; take it out of [[models]] first";
        return Err(Problem::new(StatusCode::CONFLICT, "WORKER_CONFLICT", message));
    }
    if !admin.upkeep.forget_model(&name).await {
        return Err(Problem::new(
            StatusCode::NOT_FOUND,
            "MODEL_NOT_FOUND",
            "no model of that name has lost its workers",
        ));
    }
    Ok(Json(json!({"success": true, "model": name})))
}

/// Remove an engine; an unknown one is no error, as in vllm-router
#[utoipa::path(
    post, path = "/remove_worker", operation_id = "removeWorkerByUrl",
    params(("url" = String, Query)),
    responses((status = 200, description = "Done", body = String))
)]
pub async fn remove_by_query(State(admin): State<Arc<Admin>>, RawQuery(query): RawQuery) -> Result<String, Problem> {
    let address = Fields::of_query(query)?.entry.address.context("name the worker with ?url=")?;
    let name = WorkerSpec::new(address, Default::default()).name();
    let turn = admin.members.turn().await;
    let workers = admin.find(&name);
    admin.upkeep.change_workers(turn, &workers, Vec::new()).await?;
    Ok(if workers.is_empty() {
        format!("No such worker: {name}")
    } else {
        format!("Successfully removed worker: {name}")
    })
}
