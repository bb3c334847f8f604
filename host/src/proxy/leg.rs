//! One exchange with one worker, up to the point where its reply is ours to relay or to retry.

use std::pin::{Pin, pin};
use std::sync::Arc;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderValue, Uri, header};
use http_body_util::Full;
use pointsman_core::fleet::Worker;
use pointsman_core::policy::End;
use pointsman_core::router::attempts::{AttemptFailure, Delivery};
use pointsman_protocol::engines::{LogprobMerge, aborts};
use pointsman_protocol::prompt::Route;
use pointsman_protocol::reply::Usage;
use pointsman_protocol::stored::STREAM_HEADER;
use tokio::time::sleep_until;

use super::failures;
use super::headers::{REQUEST_ID, strip_private};
use super::opening::Opening;
use super::payload::Payload;
use super::state::Proxy;
use super::watchdog::Watchdog;
use crate::net::{Failure, ReplyBody};
use crate::pipeline::{Job, Target, is_event_stream};

/// A worker's reply, of which the client has seen nothing yet.
pub struct Reply {
    pub head: Parts,
    /// The first chunk, if it came close behind the headers.
    pub first: Option<Bytes>,
    pub body: ReplyBody,
    pub target: Target,
    pub watchdog: Watchdog,
    pub rewrite: Option<Box<LogprobMerge>>,
}

impl Reply {
    pub fn is_event_stream(&self) -> bool {
        is_event_stream(&self.head.headers)
    }

    pub fn is_compressed(&self) -> bool {
        self.head.headers.contains_key(header::CONTENT_ENCODING)
    }
}

/// A try that another worker might do better.
pub struct LegError {
    pub worker: Arc<Worker>,
    pub cause: Cause,
}

pub enum Cause {
    Failure(Failure),
    /// The client gets this reply if no other worker does better.
    Reply(AttemptFailure, Box<Reply>),
}

impl LegError {
    pub fn failure(mut target: Target, failure: Failure) -> Self {
        target.finish(End::Failed, Usage::default());
        Self { worker: target.worker, cause: Cause::Failure(failure) }
    }

    pub fn reply(failure: AttemptFailure, reply: Reply) -> Self {
        Self { worker: reply.target.worker.clone(), cause: Cause::Reply(failure, Box::new(reply)) }
    }
}

pub async fn send(proxy: &Proxy, job: &Job, mut target: Target, payload: Payload) -> Result<Reply, LegError> {
    target.begin(&proxy.pipeline, proxy.owners.as_ref(), job);
    let mut watchdog = Watchdog::for_first_byte(proxy.settings.first_byte_timeout);
    let opened = watched(proxy, job, &target.worker, &mut watchdog, pin!(open(proxy, job, &target, &payload))).await;
    let (head, body, Opening { bytes: first, error }) = match opened {
        Ok(opened) => opened,
        Err(failure) => {
            if let Some(span) = &mut target.span {
                span.failed(failure.name());
            }
            return Err(LegError::failure(target, failure));
        }
    };

    let status = error.unwrap_or(head.status.as_u16());
    target.answered(status);
    let mut reply = Reply { head, first, body, target, watchdog, rewrite: None };
    let Some(failure) = failures::of_reply(job, status, reply.first.as_deref().unwrap_or_default()) else {
        return Ok(reply);
    };
    reply.target.finish(End::Failed, Usage::default());
    reply.target.span = None;
    Err(LegError::reply(failure, reply))
}

async fn open(
    proxy: &Proxy,
    job: &Job,
    target: &Target,
    payload: &Payload,
) -> Result<(Parts, ReplyBody, Opening), Failure> {
    let worker = &*target.worker;
    let mut is_resend = false;
    let counted_request = || {
        if std::mem::replace(&mut is_resend, true) {
            proxy.pipeline.metrics.retries.with_label_values(&["closed_connection"]).inc();
        }
        request(proxy, job, target, payload)
    };
    let may_repeat = proxy.settings.may_retry && job.delivery != Delivery::Control;
    let (mut head, mut body) = proxy.upstream.send(&worker.engine, may_repeat, counted_request).await?.into_parts();
    if may_be_outside(job, worker) {
        strip_private(&mut head.headers);
    }
    let is_stream = is_event_stream(&head.headers);
    if is_stream && worker.engine.likely_dialect().closes_after_stream {
        body.close_at_end();
    }

    let is_readable = head.status.is_success() && !head.headers.contains_key(header::CONTENT_ENCODING);
    let opening = if !is_readable || !proxy.settings.may_retry || job.route == Route::Other {
        Opening::first_chunk(&mut body).await
    } else if is_stream {
        Opening::of_stream(&mut body, || has_substitute(proxy, job, worker)).await
    } else {
        open_whole(proxy, job, &target.worker, &head, &mut body).await
    };
    Ok((head, body, opening?))
}

/// A reply that its engine has cut short in order to exit is a failure, though it looks like any abort.
async fn open_whole(
    proxy: &Proxy,
    job: &Job,
    worker: &Arc<Worker>,
    head: &Parts,
    body: &mut ReplyBody,
) -> Result<Opening, Failure> {
    let aborts_at_exit = worker.engine.likely_dialect().continuation.is_some_and(|habits| habits.aborts_at_exit);
    let opening = Opening::of_whole(body, aborts_at_exit && head.headers.contains_key(header::CONTENT_LENGTH)).await?;
    let is_aborted = aborts_at_exit && opening.bytes.as_deref().is_some_and(aborts::is_in_reply);
    if is_aborted && has_substitute(proxy, job, worker) && Box::pin(proxy.pipeline.is_exiting(worker.clone())).await {
        return Err(Failure::exiting());
    }
    Ok(opening)
}

/// The worker has a key of its own, and the client has not asked for its model.
fn may_be_outside(job: &Job, worker: &Worker) -> bool {
    job.request.model.detour.is_some() && worker.spec.address.authorization.is_some()
}

pub fn has_substitute(proxy: &Proxy, job: &Job, worker: &Worker) -> bool {
    let fleet = proxy.pipeline.cluster().fleet().snapshot();
    let others = fleet.candidates(&job.request.model, worker.spec.pool, &[worker.id]);
    proxy.settings.may_retry && job.needs.is_empty() && others.is_some()
}

/// Waits for `work` for as long as the watchdog allows.
pub async fn watched<T>(
    proxy: &Proxy,
    job: &Job,
    worker: &Worker,
    watchdog: &mut Watchdog,
    mut work: Pin<&mut impl Future<Output = Result<T, Failure>>>,
) -> Result<T, Failure> {
    loop {
        tokio::select! {
            biased;
            result = &mut work => return result,
            () = sleep_until(watchdog.next_check()) => watchdog.check(worker, || has_substitute(proxy, job, worker))?,
        }
    }
}

pub fn request(proxy: &Proxy, job: &Job, target: &Target, payload: &Payload) -> http::Request<Full<Bytes>> {
    let worker = &target.worker;
    let base = &target.worker.engine.base;
    let mut headers = job.request.headers.clone();
    if may_be_outside(job, worker) {
        strip_private(&mut headers);
    }
    if payload.edited.is_some() || job.request.earlier.is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    if payload.is_read_here {
        headers.remove(header::ACCEPT_ENCODING);
        headers.remove(header::RANGE);
    }
    if job.is_websocket {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
    headers.insert(header::HOST, base.authority.clone());
    headers.entry(REQUEST_ID).or_insert_with(|| job.upstream_id.clone());
    if let Some(authorization) = proxy.settings.worker_keys.for_inference(worker) {
        headers.insert(header::AUTHORIZATION, authorization);
    }
    if payload.additions.resumes_stream
        && let Some(owner) = job.owner
        && let Some(name) = headers.remove(STREAM_HEADER)
        && let Ok(prefixed) = HeaderValue::try_from([owner.prefix().as_bytes(), name.as_bytes()].concat())
    {
        headers.insert(STREAM_HEADER, prefixed);
    }
    payload.additions.set_headers(target.effects(), &mut headers);
    if let Some(span) = &target.span {
        span.continue_in(&mut headers);
    }

    let uri = job.rewritten_uri.as_ref().unwrap_or(&job.request.uri);
    let path = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let mut request = http::Request::new(Full::new(payload.edited.as_ref().unwrap_or(&job.body).clone()));
    *request.uri_mut() = match base.prefix.as_str() {
        "" => path,
        prefix => format!("{prefix}{path}").parse().unwrap_or(path),
    };
    *request.method_mut() = job.method.clone();
    *request.headers_mut() = headers;
    request
}
