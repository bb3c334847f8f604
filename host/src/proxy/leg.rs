//! One exchange with one worker, up to the point where its reply is ours to relay or to retry.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode, Uri, header};
use http_body_util::Full;
use tokio::time::{Instant, sleep_until, timeout};

use super::Proxy;
use super::dispatch::Job;
use super::headers::{RANK, REQUEST_ID};
use super::relay::Reply;
use super::spans::Span;
use crate::fleet::Worker;
use crate::net::Failure;
use crate::policy::End;
use crate::reply::Usage;
use crate::routing::Charge;

/// Headers wait this long for the first chunk. They then leave in one packet, and a worker that dies
/// between the two can still be replaced.
const FIRST_CHUNK_PATIENCE: Duration = Duration::from_millis(100);
/// How often a waiting request checks whether its worker has gone silent.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// A worker to send to. Requests that no policy places carry no charge.
pub struct Target {
    pub worker: Arc<Worker>,
    pub charge: Option<Charge>,
}

impl From<Charge> for Target {
    fn from(charge: Charge) -> Self {
        Self { worker: charge.worker.clone(), charge: Some(charge) }
    }
}

impl Target {
    pub fn finish(&mut self, end: End, usage: Usage) {
        if let Some(charge) = self.charge.take() {
            charge.finish(end, usage);
        }
    }
}

/// A try that another worker might do better.
pub struct Setback {
    pub worker: Arc<Worker>,
    pub cause: Cause,
}

pub enum Cause {
    Failure(Failure),
    /// The client gets this reply if no other worker does better.
    Status(Box<Reply>),
}

impl Setback {
    pub fn failure(mut target: Target, failure: Failure) -> Self {
        target.finish(End::Failed, Usage::default());
        Self { worker: target.worker, cause: Cause::Failure(failure) }
    }
}

/// How the body differs from the client's.
pub enum Payload {
    Original,
    Edited(Bytes),
    /// Edited, and the reply is for the gateway to read, so it must not be compressed.
    ForUs(Bytes),
}

pub async fn send(proxy: &Proxy, job: &Job, mut target: Target, payload: Payload) -> Result<Reply, Setback> {
    let decision = || target.charge.as_ref()?.decision.upgrade();
    let worker = &target.worker;
    let mut span = proxy.settings.tracer.as_ref().map(|it| it.leg(&job.request.headers, worker, decision().as_deref()));
    let deadline = Instant::now() + proxy.settings.first_byte_timeout;
    let open = async {
        let (head, mut body) =
            proxy.upstream.send(&worker.engine, || request(job, worker, &payload, span.as_deref())).await?.into_parts();
        let first = timeout(FIRST_CHUNK_PATIENCE, body.chunk()).await.ok().flatten().transpose()?;
        Ok((head, body, first))
    };
    let (head, body, first) = match watched(proxy, job, worker, deadline, open).await {
        Ok(opened) => opened,
        Err(failure) => {
            span.iter_mut().for_each(|span| span.failed(failure.name()));
            return Err(Setback::failure(target, failure));
        }
    };
    span.iter_mut().for_each(|span| span.answered(head.status.as_u16()));
    if let Some(charge) = &mut target.charge {
        charge.answered(head.status.as_u16());
    }
    let mut reply = Reply { head, first, body, target, first_byte_deadline: deadline, rewrite: None, span };
    if job.is_routed && is_worth_retrying(reply.head.status) {
        reply.target.finish(End::Failed, Usage::default());
        reply.span = None;
        return Err(Setback { worker: reply.target.worker.clone(), cause: Cause::Status(Box::new(reply)) });
    }
    Ok(reply)
}

fn is_worth_retrying(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502 | 503 | 504)
}

/// Waits for `work` until the deadline. It gives up sooner on a worker that has stopped answering its
/// probes, but only when another could take over: it may just be very busy.
pub async fn watched<T>(
    proxy: &Proxy,
    job: &Job,
    worker: &Worker,
    deadline: Instant,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let mut work = pin!(work);
    loop {
        tokio::select! {
            biased;
            result = &mut work => return result,
            () = sleep_until(deadline.min(Instant::now() + WATCH_INTERVAL)) => {}
        }
        let has_substitute = || {
            let others = proxy.router.fleet.roster().candidates(&job.request.model, worker.spec.pool, &[]);
            proxy.settings.max_retries > 0 && others.is_some()
        };
        if Instant::now() >= deadline || (worker.engine.state().silent && has_substitute()) {
            return Err(Failure::TimedOut);
        }
    }
}

fn request(job: &Job, worker: &Worker, payload: &Payload, span: Option<&Span>) -> http::Request<Full<Bytes>> {
    let base = &worker.engine.base;
    let mut headers = job.request.headers.clone();
    let body = match payload {
        Payload::Original => job.body.clone(),
        Payload::Edited(body) | Payload::ForUs(body) => {
            headers.remove(header::CONTENT_LENGTH);
            body.clone()
        }
    };
    if matches!(payload, Payload::ForUs(_)) {
        headers.remove(header::ACCEPT_ENCODING);
    }
    headers.insert(header::HOST, base.authority.clone());
    headers.entry(REQUEST_ID).or_insert_with(|| job.upstream_id.clone());
    if let Some(authorization) = worker.authorization() {
        headers.insert(header::AUTHORIZATION, authorization.clone());
    }
    if let Some(rank) = worker.spec.address.rank {
        headers.insert(RANK, HeaderValue::from(rank));
    }
    span.inspect(|span| span.continue_in(&mut headers));
    let target = job.request.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let mut request = http::Request::new(Full::new(body));
    *request.uri_mut() = match base.prefix.as_str() {
        "" => target,
        prefix => format!("{prefix}{target}").parse().unwrap_or(target),
    };
    *request.method_mut() = job.method.clone();
    *request.headers_mut() = headers;
    request
}
