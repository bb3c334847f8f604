//! The routes that send one control request to every engine, once for all its ranks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::extract::{Request, State};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use pointsman_core::fleet::Worker;
use pointsman_protocol::engines;
use pointsman_protocol::text::clip;
use serde::Serialize;
use tokio::sync::OwnedSemaphorePermit;
use utoipa::openapi::path::{Parameter, ParameterIn};
use utoipa::{IntoParams, PartialSchema, ToSchema};

use super::problem::{Problem, read_body};
use super::state::{Admin, MAX_BROADCASTS};
use crate::config::entry::pool_named;
use crate::config::values::seconds;
use crate::control::Notice;
use crate::control::broadcast::{Audience, EngineOutcome};
use crate::net::Command;

pub const PREFIX: &str = "/admin/broadcast";
const MAX_BODY_BYTES: usize = 64 << 20;

/// Options are headers, because the query and the body belong to the engines.
const MODEL: &str = "x-pointsman-model";
const POOL: &str = "x-pointsman-pool";
const WORKERS: &str = "x-pointsman-workers";
const TIMEOUT: &str = "x-pointsman-timeout-secs";

/// Whom to call and for how long.
struct Round {
    admin: Arc<Admin>,
    engines: Vec<Arc<Worker>>,
    audience: Audience,
    timeout: Duration,
    _turn: OwnedSemaphorePermit,
}

impl IntoParams for Round {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        let options = [
            (MODEL, "Only the engines of this model"),
            (POOL, "Only the engines of this pool"),
            (WORKERS, "Only the engines of these workers: their ids or URLs, with commas between"),
            (TIMEOUT, "The time for each engine"),
        ];
        let header = |(name, meaning)| {
            Parameter::builder().name(name).description(Some(meaning)).parameter_in(ParameterIn::Header)
        };
        options.map(|option| header(option).schema(Some(String::schema())).build()).into()
    }
}

impl Round {
    fn new(admin: Arc<Admin>, headers: &HeaderMap) -> Result<Self, Problem> {
        let mut ours = headers.keys().map(|name| name.as_str()).filter(|name| name.starts_with("x-pointsman-"));
        // A misspelled filter would otherwise widen the call to the whole fleet.
        if let Some(name) = ours.find(|name| ![MODEL, POOL, WORKERS, TIMEOUT].contains(name)) {
            return Err(Problem::invalid(format!(
                "{name} is unknown; the options are {MODEL}, {POOL}, {WORKERS} and {TIMEOUT}"
            )));
        }
        let option = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let model = option(MODEL);
        let pool = option(POOL).map(|name| pool_named(&name)).transpose().context(POOL)?;
        let timeout = match option(TIMEOUT) {
            Some(text) => seconds(&text).map_err(anyhow::Error::msg).context(TIMEOUT)?,
            None => admin.broadcaster.default_timeout,
        };

        let audience = Audience {
            model: model.as_deref().map(str::to_owned),
            is_named: headers.contains_key(WORKERS),
            is_one_pool: pool.is_some(),
        };
        let mut engines = if audience.is_named {
            named_workers(&admin, headers)?
        } else {
            admin.cluster().fleet().snapshot().workers.clone()
        };
        let mut seen = HashSet::new();
        engines.retain(|worker| {
            pool.is_none_or(|pool| worker.spec.pool == pool)
                && model.as_deref().is_none_or(|name| worker.serves(name))
                && seen.insert(worker.engine.base.clone())
        });
        if engines.is_empty() && (model.is_some() || pool.is_some()) {
            return Err(Problem::no_worker("no worker is of that model and pool"));
        }
        let turn = admin.turns.broadcasts.clone().try_acquire_owned().map_err(|_| {
            let message = format!("{MAX_BROADCASTS} broadcasts are in progress already");
            Problem::new(StatusCode::TOO_MANY_REQUESTS, "TOO_MANY_BROADCASTS", message)
        })?;
        Ok(Self { admin, engines, audience, timeout, _turn: turn })
    }

    /// `targets` gives the routes to try on an engine, until it has one. The round is a task of its own,
    /// so that a caller who hangs up does not leave half the fleet paused.
    async fn run(
        self,
        targets: impl Fn(&Worker) -> Vec<String>,
        body: Bytes,
    ) -> Result<(Vec<EngineOutcome>, Notice), Problem> {
        let calls = self.engines.iter().map(|worker| (worker.clone(), targets(worker))).collect();
        let round = tokio::spawn(async move {
            let round = self;
            round.admin.broadcaster.send(calls, Command::from_operator(body, round.timeout), round.audience).await
        });
        round.await.map_err(|cause| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL_ERROR", cause))
    }
}

/// A name that matches nothing is an error, or a trainer would take an engine for updated that was never called.
fn named_workers(admin: &Admin, headers: &HeaderMap) -> Result<Vec<Arc<Worker>>, Problem> {
    let mut workers = Vec::new();
    for list in headers.get_all(WORKERS) {
        for (at, name) in String::from_utf8_lossy(list.as_bytes()).split(',').enumerate() {
            let found = admin.find(name.trim());
            if found.is_empty() {
                return Err(Problem::no_worker(&format!("{WORKERS}: no worker has the id or URL in place {}", at + 1)));
            }
            workers.extend(found);
        }
    }
    Ok(workers)
}

#[derive(Serialize, ToSchema)]
pub struct Broadcast {
    success: bool,
    total: usize,
    failed: usize,
    workers: Vec<EngineOutcome>,
    /// Present if a pause or a weight update could not be stored, or another replica does not know of it yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    notice: Notice,
}

#[derive(Serialize, ToSchema)]
pub struct Flush {
    status: &'static str,
    message: String,
    workers_flushed: usize,
    total_workers: usize,
    total_http_workers: usize,
    successful: Vec<String>,
    failed: Vec<EngineOutcome>,
}

/// Post to every engine's route `path`, with this query and body
#[utoipa::path(
    post, path = "/admin/broadcast/{path}", operation_id = "broadcast",
    params(("path" = String, Path), Round), request_body = serde_json::Value,
    responses((status = 200, description = "Done", body = Broadcast),
        (status = 502, description = "Some engine did not accept", body = Broadcast))
)]
pub async fn send(State(admin): State<Arc<Admin>>, request: Request) -> Result<(StatusCode, Json<Broadcast>), Problem> {
    let (head, body) = request.into_parts();
    // The target stays as it was sent, so that the engine does the only decoding.
    let target = head.uri.path_and_query().and_then(|target| target.as_str().strip_prefix(PREFIX)).unwrap_or_default();
    let target = target.to_owned();
    let round = Round::new(admin, &head.headers)?;
    let body = read_body(body, MAX_BODY_BYTES).await?;
    if round.engines.is_empty() {
        return Err(Problem::no_worker("there are no workers"));
    }
    let (outcomes, notice) = round.run(move |_| vec![target.clone()], body.into()).await?;
    let total = outcomes.len();
    let failed = outcomes.iter().filter(|outcome| !outcome.ok).count();
    tracing::info!(path = clip(head.uri.path(), 200), total, failed, "a control request was broadcast");
    let status = if failed == 0 { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
    Ok((status, Json(Broadcast { success: failed == 0, total, failed, workers: outcomes, notice })))
}

/// Empty the engines' caches
#[utoipa::path(
    post, path = "/flush_cache", operation_id = "flushCaches",
    params(Round),
    responses((status = 200, description = "Done", body = Flush),
        (status = 206, description = "Only some engines did", body = Flush),
        (status = 502, description = "No engine did", body = Flush))
)]
pub async fn flush_cache(
    State(admin): State<Arc<Admin>>,
    request: Request,
) -> Result<(StatusCode, Json<Flush>), Problem> {
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let targets = move |worker: &Worker| {
        let mut tried = HashSet::new();
        let routes = engines::starting_with(worker.engine.dialect()).filter_map(|dialect| dialect.flush_route);
        routes.filter(|route| tried.insert(*route)).map(|route| format!("{route}{query}")).collect()
    };
    let (outcomes, _) = Round::new(admin, request.headers())?.run(targets, Bytes::new()).await?;
    let total = outcomes.len();
    let (flushed, failed): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(|outcome| outcome.ok);
    let (status, word) = match (flushed.len(), failed.len()) {
        (_, 0) => (StatusCode::OK, "success"),
        (0, _) => (StatusCode::BAD_GATEWAY, "failed"),
        _ => (StatusCode::PARTIAL_CONTENT, "partial_success"),
    };
    let answer = Flush {
        status: word,
        message: format!("flushed the cache of {} of {total} engines", flushed.len()),
        workers_flushed: flushed.len(),
        total_workers: total,
        total_http_workers: total,
        successful: flushed.into_iter().map(|outcome| outcome.worker).collect(),
        failed,
    };
    Ok((status, Json(answer)))
}
