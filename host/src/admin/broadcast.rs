//! Sends one control request to every engine, once for all its ranks, and reports what each answered.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::extract::{Request, State};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::management::{Problem, read_body};
use super::{Admin, pool_named};
use crate::fleet::Worker;
use crate::net::EngineClient;
use crate::proxy::empties_cache;
use crate::text::clip;

pub const PREFIX: &str = "/admin/broadcast";
/// Broadcasts in progress. With the next limit, this bounds their memory.
pub const MAX_BROADCASTS: usize = 16;
const MAX_BODY_BYTES: usize = 64 << 20;
/// Of each engine's answer, in the report.
const MAX_REPORTED_BYTES: usize = 64 << 10;
const MAX_TIMEOUT_SECS: f64 = 1e9;

/// Options are headers, because the query and the body belong to the engines.
const MODEL: &str = "x-pointsman-model";
const POOL: &str = "x-pointsman-pool";
const TIMEOUT: &str = "x-pointsman-timeout-secs";

pub struct BroadcastSettings {
    pub client: EngineClient,
    pub timeout: Duration,
    /// A weight update over NCCL returns only when every engine has joined, so this must cover the fleet.
    pub concurrency: usize,
}

#[derive(Serialize)]
struct Outcome {
    worker: String,
    ok: bool,
    status: Option<u16>,
    body: Value,
    error: Option<String>,
}

/// Whom to call and for how long.
struct Round {
    admin: Arc<Admin>,
    engines: Vec<Arc<Worker>>,
    timeout: Duration,
    _turn: OwnedSemaphorePermit,
}

impl Round {
    fn new(admin: Arc<Admin>, headers: &HeaderMap) -> Result<Self, Problem> {
        let ours = headers.keys().map(|name| name.as_str()).filter(|name| name.starts_with("x-pointsman-"));
        // A misspelled filter would otherwise widen the call to the whole fleet.
        if let Some(name) = ours.into_iter().find(|name| ![MODEL, POOL, TIMEOUT].contains(name)) {
            return Err(Problem::invalid(format!("{name} is unknown; the options are {MODEL}, {POOL} and {TIMEOUT}")));
        }
        let option = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
        let (model, pool) = (option(MODEL), option(POOL).map(|name| pool_named(&name)).transpose().context(POOL)?);
        let timeout = option(TIMEOUT).map(|text| {
            let seconds = text.parse().ok().filter(|seconds: &f64| *seconds > 0.0);
            let timeout = seconds.map(|seconds| Duration::from_secs_f64(seconds.min(MAX_TIMEOUT_SECS)));
            timeout.with_context(|| format!("{TIMEOUT}: expected seconds, above 0"))
        });
        let timeout = timeout.transpose()?.unwrap_or(admin.broadcast.timeout);

        let serves = |worker: &Worker, name: &str| {
            worker.models().iter().flat_map(|model| model.aliases.iter().chain([&model.id])).any(|id| &**id == name)
        };
        let mut engines = admin.router.fleet.roster().workers.clone();
        let mut seen = std::collections::HashSet::new();
        engines.retain(|worker| {
            pool.is_none_or(|pool| worker.spec.pool == pool)
                && model.as_deref().is_none_or(|name| serves(worker, name))
                && seen.insert(worker.engine.base.clone())
        });
        if engines.is_empty() && (model.is_some() || pool.is_some()) {
            return Err(Problem::no_worker("no worker is of that model and pool"));
        }
        let turn = admin.broadcasts.clone().try_acquire_owned().map_err(|_| {
            let message = format!("{MAX_BROADCASTS} broadcasts are in progress already");
            Problem::new(StatusCode::TOO_MANY_REQUESTS, "TOO_MANY_BROADCASTS", message)
        })?;
        Ok(Self { admin, engines, timeout, _turn: turn })
    }

    /// `targets` gives the routes to try on an engine, until it has one. The round is a task of its own,
    /// so that a caller who hangs up does not leave half the fleet paused.
    async fn run(
        self,
        targets: impl Fn(&Worker) -> Vec<String> + Send + 'static,
        body: Bytes,
    ) -> Result<Vec<Outcome>, Problem> {
        let round = tokio::spawn(async move {
            let calls: Vec<_> = self.engines.iter().map(|w| self.call_any(w, targets(w), &body)).collect();
            let mut outcomes: Vec<_> =
                stream::iter(calls).buffer_unordered(self.admin.broadcast.concurrency).collect().await;
            outcomes.sort_by(|a, b| a.worker.cmp(&b.worker));
            outcomes
        });
        round.await.map_err(|cause| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL_ERROR", cause))
    }

    async fn call_any(&self, worker: &Worker, targets: Vec<String>, body: &Bytes) -> Outcome {
        let name = worker.engine.base.to_string();
        let mut outcome = Outcome { worker: name, ok: false, status: None, body: Value::Null, error: None };
        for target in &targets {
            match self.admin.broadcast.client.call(worker, Method::POST, target, body.clone(), self.timeout).await {
                Ok(answer) => outcome.record(answer.status, &answer.body),
                Err(failure) => outcome = Outcome { status: None, error: Some(failure.to_string()), ..outcome },
            }
            let path = target.split('?').next().unwrap_or_default();
            if outcome.ok && empties_cache(path) {
                self.admin.router.flushed(worker);
            }
            if outcome.status != Some(404) {
                break;
            }
        }
        if let Some(cause) = &outcome.error {
            tracing::warn!(worker = outcome.worker, cause, "a control request failed");
        }
        outcome
    }
}

impl Outcome {
    fn record(&mut self, status: StatusCode, body: &[u8]) {
        let text = String::from_utf8_lossy(body);
        let whole = serde_json::from_str::<Value>(&text).ok();
        self.error = match status {
            StatusCode::NOT_FOUND => {
                Some("it has no such route; vLLM has its control routes only with VLLM_SERVER_DEV_MODE=1".to_owned())
            }
            _ if !status.is_success() => Some(format!("it answered {status}")),
            // vLLM says so with a 200 when running requests keep it from resetting its cache.
            _ if whole.as_ref().is_some_and(|body| body["success"] == false) => {
                Some("it answered that it did not succeed".to_owned())
            }
            _ => None,
        };
        (self.ok, self.status) = (self.error.is_none(), Some(status.as_u16()));
        let whole = whole.filter(|_| text.len() <= MAX_REPORTED_BYTES);
        self.body = whole.unwrap_or_else(|| clip(&text, MAX_REPORTED_BYTES).into());
    }
}

pub async fn send(State(admin): State<Arc<Admin>>, request: Request) -> Result<(StatusCode, Json<Value>), Problem> {
    let (head, body) = request.into_parts();
    // As it was sent, so that the engine does the only decoding.
    let target = head.uri.path_and_query().and_then(|target| target.as_str().strip_prefix(PREFIX)).unwrap_or_default();
    let target = target.to_owned();
    let round = Round::new(admin, &head.headers)?;
    let body = read_body(body, MAX_BODY_BYTES).await?;
    if round.engines.is_empty() {
        return Err(Problem::no_worker("there are no workers"));
    }
    let outcomes = round.run(move |_| vec![target.clone()], body.into()).await?;
    let (total, failed) = (outcomes.len(), outcomes.iter().filter(|outcome| !outcome.ok).count());
    tracing::info!(path = clip(head.uri.path(), 200), total, failed, "a control request was broadcast");
    let status = if failed == 0 { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
    Ok((status, Json(json!({"success": failed == 0, "total": total, "failed": failed, "workers": outcomes}))))
}

pub async fn flush_cache(
    State(admin): State<Arc<Admin>>,
    request: Request,
) -> Result<(StatusCode, Json<Value>), Problem> {
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let targets = move |worker: &Worker| {
        let mut paths = ["/reset_prefix_cache", "/flush_cache"];
        paths.rotate_left(usize::from(worker.engine.state().is_sglang));
        paths.map(|path| format!("{path}{query}")).into()
    };
    let outcomes = Round::new(admin, request.headers())?.run(targets, Bytes::new()).await?;
    let (flushed, failed): (Vec<_>, Vec<_>) = outcomes.iter().partition(|outcome| outcome.ok);
    let (status, word) = match (flushed.len(), failed.len()) {
        (_, 0) => (StatusCode::OK, "success"),
        (0, _) => (StatusCode::BAD_GATEWAY, "failed"),
        _ => (StatusCode::PARTIAL_CONTENT, "partial_success"),
    };
    let answer = json!({
        "status": word,
        "message": format!("flushed the cache of {} of {} engines", flushed.len(), outcomes.len()),
        "workers_flushed": flushed.len(),
        "total_workers": outcomes.len(),
        "total_http_workers": outcomes.len(),
        "successful": flushed.iter().map(|outcome| &outcome.worker).collect::<Vec<_>>(),
        "failed": failed,
    });
    Ok((status, Json(answer)))
}
