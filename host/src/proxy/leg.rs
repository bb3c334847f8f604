//! One exchange with one worker, up to the point where its reply is ours to relay or to retry.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Uri, header};
use http_body_util::Full;
use pointsman_core::attempts::{AttemptFailure, Delivery};
use pointsman_core::fleet::Worker;
use pointsman_core::policy::End;
use pointsman_core::reservation::Reservation;
use pointsman_protocol::engines::LogprobMerge;
use pointsman_protocol::reply::Usage;
use tokio::time::{Instant, sleep_until, timeout};

use super::aborts::Ownership;
use super::headers::{RANK, REQUEST_ID};
use super::job::{Job, Payload};
use super::state::Proxy;
use crate::net::{Failure, ReplyBody};
use crate::pipeline::Span;

/// Headers wait this long for the first chunk. They then leave in one packet, and a worker that dies
/// between the two can still be replaced.
const FIRST_CHUNK_PATIENCE: Duration = Duration::from_millis(100);
/// How often a waiting request checks whether its worker has gone silent.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// A worker to send to. A request that no policy places has no reservation.
pub struct Target {
    pub worker: Arc<Worker>,
    pub reservation: Option<Reservation>,
    pub ownership: Option<Box<Ownership>>,
}

impl Target {
    pub fn reserved(reservation: Reservation) -> Self {
        Self { worker: reservation.worker.clone(), reservation: Some(reservation), ownership: None }
    }

    pub fn unreserved(worker: Arc<Worker>) -> Self {
        Self { worker, reservation: None, ownership: None }
    }

    pub fn finish(&mut self, end: End, usage: Usage) {
        self.ownership = None;
        if let Some(reservation) = self.reservation.take() {
            reservation.finish(end, usage);
        }
    }
}

/// A worker's reply, of which the client has seen nothing yet.
pub struct Reply {
    pub head: Parts,
    /// The first chunk, if it came close behind the headers.
    pub first: Option<Bytes>,
    pub body: ReplyBody,
    pub target: Target,
    pub first_byte_deadline: Instant,
    pub rewrite: Option<Box<LogprobMerge>>,
    pub span: Option<Box<Span>>,
}

impl Reply {
    pub fn is_event_stream(&self) -> bool {
        is_event_stream(&self.head.headers)
    }
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..17));
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"text/event-stream"))
}

/// A try that another worker might do better.
pub struct LegError {
    pub worker: Arc<Worker>,
    pub cause: Cause,
}

pub enum Cause {
    Failure(Failure),
    /// The client gets this reply if no other worker does better.
    Status(Box<Reply>),
}

impl LegError {
    pub fn failure(mut target: Target, failure: Failure) -> Self {
        target.finish(End::Failed, Usage::default());
        Self { worker: target.worker, cause: Cause::Failure(failure) }
    }
}

/// Notes that the request is about to leave, and opens its span.
pub fn begin(proxy: &Proxy, job: &Job, target: &mut Target) -> Option<Box<Span>> {
    if let Some(reservation) = &mut target.reservation {
        reservation.sending();
        target.ownership = proxy.owners.as_ref().and_then(|owners| owners.note(&job.request().prompt, &target.worker));
    }
    let decision = || target.reservation.as_ref()?.decision.upgrade();
    proxy.pipeline.tracer().map(|it| it.leg(&job.request().headers, &target.worker, decision().as_deref()))
}

pub async fn send(proxy: &Proxy, job: &Job, mut target: Target, payload: Payload) -> Result<Reply, LegError> {
    let (mut span, worker) = (begin(proxy, job, &mut target), &target.worker);
    let deadline = Instant::now() + proxy.settings.first_byte_timeout;
    let open = async {
        let (head, mut body) = proxy
            .upstream
            .send(&worker.engine, || request(proxy, job, worker, &payload, span.as_deref()))
            .await?
            .into_parts();
        let first = timeout(FIRST_CHUNK_PATIENCE, body.chunk()).await.ok().flatten().transpose()?;
        Ok((head, body, first))
    };
    let opened = watched(proxy, job, worker, deadline, pin!(open)).await;
    let (head, body, first) = match opened {
        Ok(opened) => opened,
        Err(failure) => {
            span.iter_mut().for_each(|span| span.failed(failure.name()));
            return Err(LegError::failure(target, failure));
        }
    };
    span.iter_mut().for_each(|span| span.answered(head.status.as_u16()));
    if let Some(reservation) = &mut target.reservation {
        reservation.answered(head.status.as_u16());
    }
    let mut reply = Reply { head, first, body, target, first_byte_deadline: deadline, rewrite: None, span };
    if job.delivery == Delivery::Routed && AttemptFailure::of_status(reply.head.status.as_u16()).is_some() {
        reply.target.finish(End::Failed, Usage::default());
        reply.span = None;
        return Err(LegError { worker: reply.target.worker.clone(), cause: Cause::Status(Box::new(reply)) });
    }
    Ok(reply)
}

/// Waits for `work` until the deadline. It gives up sooner on a worker that has stopped answering its
/// probes, but only when another could take over: it may just be very busy.
pub async fn watched<T>(
    proxy: &Proxy,
    job: &Job,
    worker: &Worker,
    deadline: Instant,
    mut work: Pin<&mut impl Future<Output = Result<T, Failure>>>,
) -> Result<T, Failure> {
    loop {
        tokio::select! {
            biased;
            result = &mut work => return result,
            () = sleep_until(deadline.min(Instant::now() + WATCH_INTERVAL)) => {}
        }
        let has_substitute = || {
            let others =
                proxy.pipeline.cluster().fleet().snapshot().candidates(&job.request().model, worker.spec.pool, &[]);
            proxy.settings.may_retry && job.needs.is_none() && others.is_some()
        };
        if Instant::now() >= deadline || (worker.engine.state().is_silent && has_substitute()) {
            return Err(Failure::TimedOut);
        }
    }
}

pub fn request(
    proxy: &Proxy,
    job: &Job,
    worker: &Worker,
    payload: &Payload,
    span: Option<&Span>,
) -> http::Request<Full<Bytes>> {
    let base = &worker.engine.base;
    let mut headers = job.request().headers.clone();
    if payload.edited.is_some() {
        headers.remove(header::CONTENT_LENGTH);
    }
    if payload.is_read_here {
        headers.remove(header::ACCEPT_ENCODING);
        headers.remove(header::RANGE);
    }
    headers.insert(header::HOST, base.authority.clone());
    headers.entry(REQUEST_ID).or_insert_with(|| job.upstream_id.clone());
    if let Some(authorization) = proxy.settings.worker_keys.for_inference(worker) {
        headers.insert(header::AUTHORIZATION, authorization);
    }
    if let Some(rank) = worker.rank() {
        headers.insert(RANK, HeaderValue::from(rank));
    }
    span.inspect(|span| span.continue_in(&mut headers));
    let target = job.request().uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let mut request = http::Request::new(Full::new(payload.edited.as_ref().unwrap_or(&job.body).clone()));
    *request.uri_mut() = match base.prefix.as_str() {
        "" => target,
        prefix => format!("{prefix}{target}").parse().unwrap_or(target),
    };
    *request.method_mut() = job.method.clone();
    *request.headers_mut() = headers;
    request
}
