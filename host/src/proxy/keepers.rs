//! Finds the worker that keeps what a request refers to, such as a stored response, and checks that it is the caller's.
//!
//! The gateway notes both from the reply that made the thing. For a name that it does not know, it asks the other
//! replicas, and then the engines.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, Method, StatusCode, header};
use pointsman_core::cluster::replicas::StoredEntry;
use pointsman_core::fleet::{Pool, Worker};
use pointsman_protocol::stored::{Kind, Stored, recorded_owner};
use tokio::time::timeout;

use super::leg;
use super::payload::Payload;
use super::state::{CONCURRENT_QUESTIONS, Proxy};
use crate::net::{ApiError, ReplyBody, read_limited};
use crate::pipeline::{Job, Owner, Target, entries, new_entry};

const ENGINE_TIMEOUT: Duration = Duration::from_secs(3);
const SEARCH_TIMEOUT: Duration = Duration::from_secs(15);
/// Far above a stored response with the longest output.
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// None if no engine has what the job needs. Then any of them can tell the client so.
pub async fn find(proxy: &Proxy, job: &Job) -> Result<Option<Arc<Worker>>, ApiError> {
    let cluster = proxy.pipeline.cluster();
    let known = entries(cluster, &job.needs).await;
    let mut keeper = None;
    for (stored, mut entry) in job.needs.iter().zip(known) {
        let worker_of = |entry: Option<StoredEntry>| cluster.fleet().by_id(entry?.worker?);
        if worker_of(entry).is_none() && entry.is_none_or(|entry| job.owns(entry)) {
            entry = search(proxy, job, stored, entry).await?.or(entry);
        }
        let worker = worker_of(entry);
        // Another tenant's thing and one that never was get the same answer.
        if job.owner.is_some() && (worker.is_none() || !entry.is_some_and(|entry| job.owns(entry))) {
            let message = format!("there is no {} with that id", stored.kind.name());
            return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found", message));
        }
        keeper = keeper.or(worker);
    }
    Ok(keeper)
}

/// Asks the engines. `known` tells whose the thing is, though its worker has gone.
async fn search(
    proxy: &Proxy,
    job: &Job,
    stored: &Stored,
    known: Option<StoredEntry>,
) -> Result<Option<StoredEntry>, ApiError> {
    let cluster = proxy.pipeline.cluster();
    // Only a response says whose it is.
    let tells_enough = job.owner.is_none() || known.is_some() || stored.kind == Kind::Response;
    if !tells_enough {
        return Ok(None);
    }
    let Some(route) = stored.route() else { return Ok(None) };

    let mut engines = cluster.fleet().engines();
    engines.retain(|worker| worker.engine.is_up() && worker.spec.pool != Pool::Prefill);
    engines.retain(|worker| !job.names_model || worker.serves(&job.request.model.id));
    let lasts = known.is_some_and(|known| known.must_outlast_restart);
    let entry = |worker: &Worker, owner| new_entry(cluster, stored, owner, Some(worker), lasts);
    if job.owner.is_none() && engines.len() < 2 {
        return Ok(engines.first().map(|only| entry(only, Owner::default())));
    }

    let look_at = |worker: Arc<Worker>| {
        let route = &route;
        let entry = &entry;
        async move {
            let answer = ask(proxy, job, &worker, route, None).await?;
            let owner = match known {
                Some(known) => Owner(known.owner),
                None if stored.kind != Kind::Response => Owner::default(),
                None => {
                    recorded_owner(read(answer).await?).and_then(|text| Owner::from_text(&text)).unwrap_or_default()
                }
            };
            Some(entry(&worker, owner))
        }
    };
    let answers = stream::iter(engines).map(look_at).buffer_unordered(CONCURRENT_QUESTIONS);
    let found = timeout(SEARCH_TIMEOUT, Box::pin(answers.filter_map(std::future::ready)).next()).await;
    let busy =
        |_| ApiError::unavailable("gateway_overloaded", "the engines could not all be asked for that id in time");
    let found = found.map_err(busy)?;
    if let Some(entry) = found {
        cluster.note_stored(entry);
    }
    Ok(found)
}

/// Gets a route, or posts JSON to it. That is done with the client's own headers, since its key may be what the engine
/// wants. None unless the engine answers with success.
pub async fn ask(
    proxy: &Proxy,
    job: &Job,
    worker: &Arc<Worker>,
    route: &str,
    json: Option<Bytes>,
) -> Option<ReplyBody> {
    let _permit = proxy.questions.acquire().await;
    let uri: http::Uri = format!("{}{route}", worker.engine.base.prefix).parse().ok()?;
    let method = if json.is_some() { Method::POST } else { Method::GET };
    let payload = Payload { edited: Some(json.unwrap_or_default()), is_read_here: true, ..Payload::default() };
    let question = || {
        let mut request = leg::request(proxy, job, &Target::unreserved(worker.clone()), &payload);
        *request.method_mut() = method.clone();
        *request.uri_mut() = uri.clone();
        request.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request
    };
    let answer = timeout(ENGINE_TIMEOUT, proxy.upstream.send(&worker.engine, true, question)).await.ok()?.ok()?;
    answer.status().is_success().then(|| answer.into_body())
}

pub async fn read(mut answer: ReplyBody) -> Option<Bytes> {
    let chunks = stream::poll_fn(|cx| answer.poll_chunk(cx));
    Some(timeout(ENGINE_TIMEOUT, read_limited(chunks, MAX_ANSWER_BYTES)).await.ok()?.ok()?.into())
}
