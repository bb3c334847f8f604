//! Answers llama.cpp's lookup of resumable streams, which may be on several engines and may be other tenants'.

use std::collections::HashMap;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use http::StatusCode;
use pointsman_protocol::stored::{STREAM_LOOKUP_ROUTE, Stored};
use serde_json::{Value, json};

use super::keepers;
use super::state::Proxy;
use crate::net::ApiError;
use crate::pipeline::{Job, MAX_NEEDS, Owner, entries};

const IDS: &str = "conversation_ids";

pub async fn look_up(proxy: &Proxy, job: &Job) -> Result<Response, ApiError> {
    let cluster = proxy.pipeline.cluster();
    let list = job.request.prompt.document().root().get(IDS);
    let prefix = job.owner.map(Owner::prefix).unwrap_or_default();
    let ids = list.into_iter().flat_map(|list| list.elements()).filter_map(|id| id.string());
    let ids: Vec<_> = ids.take(MAX_NEEDS + 1).map(|id| format!("{prefix}{id}")).collect();
    if ids.len() > MAX_NEEDS {
        return Err(ApiError::bad_request("too_many_ids", format!("{IDS} can have at most {MAX_NEEDS} ids")));
    }
    let streams: Vec<_> = ids.iter().map(|id| Stored::stream(id)).collect();
    let mut by_worker: HashMap<u64, Vec<&str>> = HashMap::new();
    for (id, entry) in ids.iter().zip(entries(cluster, &streams).await) {
        if let Some(worker) = entry.filter(|entry| job.owns(*entry)).and_then(|entry| entry.worker) {
            by_worker.entry(worker).or_default().push(id);
        }
    }
    let ask = async |worker, ids| {
        let Some(worker) = cluster.fleet().by_id(worker).filter(|worker| worker.engine.is_up()) else {
            return Some(Vec::new());
        };
        let question = json!({IDS: ids}).to_string().into();
        let answer = keepers::ask(proxy, job, &worker, STREAM_LOOKUP_ROUTE, Some(question)).await?;
        serde_json::from_slice::<Vec<Value>>(&keepers::read(answer).await?).ok()
    };
    let found: Option<Vec<_>> =
        join_all(by_worker.into_iter().map(|(worker, ids)| ask(worker, ids))).await.into_iter().collect();
    let failed = || ApiError::new(StatusCode::BAD_GATEWAY, "worker_failed", "an engine did not list its streams");
    let mut found = found.ok_or_else(failed)?.concat();
    for id in found.iter_mut().filter_map(|stream| stream.get_mut("conversation_id")) {
        if let Some(own) = id.as_str().and_then(|id| id.strip_prefix(&prefix)) {
            *id = own.into();
        }
    }
    Ok(Json(found).into_response())
}
