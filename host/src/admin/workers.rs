//! The routes that add, change and remove workers.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::response::IntoResponse;
use http::{Method, header};
use serde_json::{Map, Value, json};

use super::listing::{Target, id};
use super::management::{Problem, read_body};
use super::{Admin, WorkerEntry};
use crate::fleet::{Worker, WorkerSpec};

const MAX_BODY_BYTES: usize = 1 << 20;

/// A request's fields. Other routers take many more, so those without a meaning here are named, not refused.
struct Fields {
    entry: WorkerEntry,
    ignored: Vec<String>,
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
        let (mut entry, mut ignored) = (WorkerEntry::default(), Vec::new());
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let starts_with = |word| value.as_str().is_some_and(|text| text.to_lowercase().starts_with(word));
            let taken = match name.as_str() {
                "worker_type" => entry.set("pool", value),
                "model_id" if value == "unknown" || fields.get("models").is_some_and(|list| !list.is_null()) => Ok(()),
                "model_id" => entry.set("models", value),
                "priority" | "cost" => entry.set("labels", &json!({name: value})),
                "connection_mode" if !starts_with("http") => Err(anyhow!("workers are reached over HTTP only")),
                "kv_connector" if !starts_with("nixl") => Err(anyhow!("only NIXL's handoff is supported")),
                "connection_mode" | "kv_connector" => Ok(()),
                field if WorkerEntry::FIELDS.contains(&field) => entry.set(field, value),
                _ => {
                    ignored.push(name.clone());
                    Ok(())
                }
            };
            taken.with_context(|| format!("`{name}`"))?;
        }
        Ok(Self { entry, ignored })
    }
}

fn names(workers: &[Arc<Worker>]) -> HashSet<Arc<str>> {
    workers.iter().map(|worker| worker.name.clone()).collect()
}

/// What the operator would call these workers, which share an engine.
fn url(workers: &[Arc<Worker>]) -> &str {
    match workers {
        [] => "",
        [only] => &only.name,
        [first, ..] => first.engine.base.as_str(),
    }
}

fn done(workers: &[Arc<Worker>], message: &str) -> Value {
    let worker_id = workers.first().map(|worker| id(worker));
    json!({"status": "accepted", "success": true, "worker_id": worker_id, "url": url(workers), "message": message})
}

/// A worker that is already there keeps the settings that the entry does not give.
async fn add(admin: &Admin, entry: &WorkerEntry) -> Result<(Vec<Arc<Worker>>, String), Problem> {
    let defaults = &admin.members.defaults;
    let specs = entry.specs(defaults)?;
    let turn = admin.members.turn().await;
    let present = specs.first().map(|spec| admin.find(spec.address.base.as_str())).unwrap_or_default();
    let merge = |spec: WorkerSpec| match present.iter().find(|worker| worker.spec.address.rank == spec.address.rank) {
        Some(worker) => entry.amend(worker.spec.clone(), defaults),
        None => Ok(spec),
    };
    let specs = specs.into_iter().flat_map(|spec| admin.router.fleet.resolve(spec));
    let specs = specs.map(merge).collect::<Result<_, _>>()?;
    let mut workers = turn.plan(HashSet::new(), specs)?.apply().await?;
    tracing::info!(worker = url(&workers), "the worker is added");
    let note = admin.members.probe(&workers).await.map(|cause| format!(" (it gets no requests yet: {cause})"));
    // The probe may have found ranks.
    if let Some(whole) = workers.first().filter(|worker| worker.spec.address.rank.is_none()) {
        workers = Some(admin.find(&whole.name)).filter(|found| !found.is_empty()).unwrap_or(workers);
    }
    let message = format!("Successfully added worker: {}{}", url(&workers), note.unwrap_or_default());
    Ok((workers, message))
}

pub async fn create(State(admin): State<Arc<Admin>>, body: Body) -> Result<impl IntoResponse, Problem> {
    let Fields { entry, ignored } = Fields::of_body(body).await?;
    let (workers, message) = add(&admin, &entry).await?;
    let mut answer = done(&workers, &message);
    let location = format!("/workers/{}", answer["worker_id"].as_str().unwrap_or_default());
    answer["location"] = location.as_str().into();
    answer["workers"] = admin.describe(&workers).into();
    answer["ignored_fields"] = ignored.into();
    Ok(([(header::LOCATION, location)], Json(answer)))
}

pub async fn add_by_query(State(admin): State<Arc<Admin>>, RawQuery(query): RawQuery) -> Result<String, Problem> {
    Ok(add(&admin, &Fields::of_query(query)?.entry).await?.1)
}

/// PUT starts from the defaults, but for the pool and the key, which no answer shows for sending back.
pub async fn update(
    State(admin): State<Arc<Admin>>,
    method: Method,
    target: Target,
    body: Body,
) -> Result<Json<Value>, Problem> {
    let Fields { entry, ignored } = Fields::of_body(body).await?;
    let turn = admin.members.turn().await;
    let workers = admin.targets(target)?;
    let moves = |worker: &Arc<Worker>| entry.address.as_ref().is_some_and(|to| to.base != worker.engine.base);
    if entry.ranks.is_some() || workers.iter().any(moves) {
        return Err(Problem::invalid("a worker's URL and ranks do not change; add the new one and remove this one"));
    }
    let amend = |worker: &Arc<Worker>| {
        let spec = worker.spec.clone();
        let spec = if method == Method::PUT {
            WorkerSpec { ranks: spec.ranks, ..WorkerSpec::new(spec.address, spec.pool) }
        } else {
            spec
        };
        entry.amend(spec, &admin.members.defaults)
    };
    let specs = workers.iter().map(amend).collect::<Result<_, _>>()?;
    let workers = turn.plan(names(&workers), specs)?.apply().await?;
    tracing::info!(worker = url(&workers), "the worker's settings are changed");
    let mut answer = done(&workers, &format!("Successfully updated worker: {}", url(&workers)));
    answer["workers"] = admin.describe(&workers).into();
    answer["ignored_fields"] = ignored.into();
    Ok(Json(answer))
}

pub async fn delete(State(admin): State<Arc<Admin>>, target: Target) -> Result<Json<Value>, Problem> {
    let turn = admin.members.turn().await;
    let workers = admin.targets(target)?;
    turn.plan(names(&workers), Vec::new())?.apply().await?;
    Ok(Json(done(&workers, &format!("Successfully removed worker: {}", url(&workers)))))
}

/// An unknown worker is no error, as in vllm-router.
pub async fn remove_by_query(State(admin): State<Arc<Admin>>, RawQuery(query): RawQuery) -> Result<String, Problem> {
    let address = Fields::of_query(query)?.entry.address.context("name the worker with ?url=")?;
    let name = WorkerSpec::new(address, Default::default()).name();
    let turn = admin.members.turn().await;
    let workers = admin.find(&name);
    turn.plan(names(&workers), Vec::new())?.apply().await?;
    Ok(if workers.is_empty() {
        format!("No such worker: {name}")
    } else {
        format!("Successfully removed worker: {name}")
    })
}
