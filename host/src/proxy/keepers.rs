//! Finds the worker that keeps what a request refers to, such as a stored response.
//!
//! The gateway notes it from the reply that made the thing. After a restart, or when another replica had that reply and
//! does not share state, it asks the engines.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{Method, header};
use pointsman_core::fleet::{Pool, Worker};
use pointsman_protocol::prompt::Route;
use pointsman_protocol::stored::{Stored, opens_session};
use tokio::time::timeout;

use super::job::{Job, Payload};
use super::leg::{self, Reply};
use super::state::{CONCURRENT_QUESTIONS, Proxy};
use crate::net::ApiError;

/// For one engine, and for the whole search.
const PATIENCE: Duration = Duration::from_secs(3);
const SEARCH_PATIENCE: Duration = Duration::from_secs(15);

/// None if no engine has it. Then any of them can tell the client so.
pub async fn find(proxy: &Proxy, job: &Job, stored: &Stored) -> Result<Option<Arc<Worker>>, ApiError> {
    let cluster = proxy.pipeline.cluster();
    let known = cluster.keeper_of(&stored.name());
    let Some(route) = stored.route().filter(|_| known.is_none()) else { return Ok(known) };
    let mut engines = cluster.fleet().engines();
    engines.retain(|it| it.engine.is_up() && it.spec.pool != Pool::Prefill);
    engines.retain(|it| !job.prepared.names_model || it.serves(&job.request().model.id));
    if engines.len() < 2 {
        return Ok(engines.pop());
    }
    let answers =
        stream::iter(engines).map(|worker| ask(proxy, job, worker, &route)).buffer_unordered(CONCURRENT_QUESTIONS);
    let found = timeout(SEARCH_PATIENCE, Box::pin(answers.filter_map(std::future::ready)).next()).await;
    let busy =
        |_| ApiError::unavailable("gateway_overloaded", "the engines could not all be asked for that response in time");
    Ok(found.map_err(busy)?.inspect(|worker| cluster.note_stored(&stored.name(), worker)))
}

/// With the client's own headers, since its key may be what the engine wants.
async fn ask(proxy: &Proxy, job: &Job, worker: Arc<Worker>, route: &str) -> Option<Arc<Worker>> {
    let _turn = proxy.questions.acquire().await;
    let uri: http::Uri = format!("{}{route}", worker.engine.base.prefix).parse().ok()?;
    let question = || {
        let mut request =
            leg::request(proxy, job, &worker, &Payload { edited: Some(Default::default()), is_read_here: true }, None);
        (*request.method_mut(), *request.uri_mut()) = (Method::GET, uri.clone());
        request.headers_mut().remove(header::CONTENT_TYPE);
        request
    };
    let answer = timeout(PATIENCE, proxy.upstream.send(&worker.engine, question)).await;
    answer.ok()?.ok()?.status().is_success().then_some(worker)
}

/// Notes what a successful reply says that its engine has made.
pub async fn note(proxy: &Proxy, job: &Job, reply: &mut Reply) {
    let request = job.request();
    // A stored response can be asked for later, but an opened session can be learned only now.
    if reply.first.is_none() && job.route == Route::Other {
        reply.first = timeout(PATIENCE, reply.body.chunk()).await.ok().flatten().and_then(Result::ok);
    }
    let made =
        Stored::made_by(job.route, request.uri.path(), &request.prompt, reply.first.as_deref().unwrap_or_default());
    made.inspect(|made| proxy.pipeline.cluster().note_stored(&made.name(), &reply.target.worker));
}

pub fn may_make_something(job: &Job) -> bool {
    job.route == Route::Responses || (job.route == Route::Other && opens_session(job.request().uri.path()))
}
