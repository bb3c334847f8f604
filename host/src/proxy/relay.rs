//! Passes a worker's reply to the client, chunk by chunk, and closes the books at its last byte.
//!
//! The client's connection pulls each chunk, so a slow reader slows the worker and nothing piles up.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::response::Response;
use bytes::Bytes;
use http::response::Parts;
use http::{StatusCode, Version, header};
use http_body::{Body, Frame};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Sleep, sleep_until};

use super::Proxy;
use super::headers::strip_hop_by_hop;
use super::leg::Target;
use super::logprobs::LogprobMerge;
use super::spans::Span;
use crate::net::{Failure, ReplyBody};
use crate::policy::End;
use crate::prompt::Route;
use crate::reply::Meter;
use crate::trace::Recording;

/// nginx's code for a client that left.
const CLIENT_LEFT: u16 = 499;

/// A request from its arrival to its last byte. Dropping it counts it and frees its place.
pub struct Exchange {
    proxy: Arc<Proxy>,
    route: Route,
    id: Arc<str>,
    arrived: Instant,
    pub permit: Option<OwnedSemaphorePermit>,
    /// Set once the client has its whole answer.
    pub status: Option<StatusCode>,
    pub recording: Option<Box<Recording>>,
    pub span: Option<Box<Span>>,
}

impl Exchange {
    pub fn begin(proxy: Arc<Proxy>, route: Route, id: Arc<str>) -> Self {
        Self { proxy, route, id, arrived: Instant::now(), permit: None, status: None, recording: None, span: None }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let status = self.status.map_or(CLIENT_LEFT, |status| status.as_u16());
        let seconds = self.arrived.elapsed().as_secs_f64();
        self.proxy.router.metrics.request_finished(self.route, status, seconds);
        self.span.iter_mut().for_each(|span| span.answered(status));
        tracing::debug!(request_id = &*self.id, route = self.route.name(), status, seconds, "finished");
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
        let kind = self.head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..17));
        kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"text/event-stream"))
    }

    pub fn relay(self, exchange: Exchange) -> Response {
        let is_stream = self.is_event_stream();
        let Self { mut head, first, body, target, first_byte_deadline, rewrite, span } = self;
        let framed = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING].iter().any(|h| head.headers.contains_key(h));
        let is_opaque = head.headers.contains_key(header::CONTENT_ENCODING);
        strip_hop_by_hop(&mut head.headers);
        if rewrite.is_some() {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        head.version = Version::HTTP_11;
        head.extensions.clear();
        let mut relay = Relay {
            first,
            body,
            target,
            rewrite,
            span,
            status: head.status,
            meter: Meter::new(is_stream),
            awaits_opaque_token: is_stream && is_opaque,
            needs_last_event: is_stream && !framed && !is_opaque,
            deadline: first_byte_deadline,
            timer: None,
            failure: None,
            exchange: Some(exchange),
        };
        if relay.first.is_none() && relay.body.is_finished() && !relay.needs_last_event {
            // An empty body is never polled.
            relay.close(true);
        }
        Response::from_parts(head, axum::body::Body::new(relay))
    }
}

struct Relay {
    first: Option<Bytes>,
    body: ReplyBody,
    target: Target,
    rewrite: Option<Box<LogprobMerge>>,
    span: Option<Box<Span>>,
    status: StatusCode,
    meter: Meter,
    /// A compressed stream cannot be read, so its first chunk stands for its first token.
    awaits_opaque_token: bool,
    /// The stream ends when its connection closes, so only its last event tells that from a crash.
    needs_last_event: bool,
    deadline: Instant,
    /// Set lazily and moved only when it fires, so that a chunk costs no timer operation.
    timer: Option<Pin<Box<Sleep>>>,
    failure: Option<Failure>,
    /// None once the reply has ended.
    exchange: Option<Exchange>,
}

impl Relay {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Failure>>> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(Some(Ok(first)));
        }
        if let Poll::Ready(next) = self.body.poll_chunk(cx) {
            return Poll::Ready(next);
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(self.deadline)));
        if timer.deadline() > self.deadline {
            timer.as_mut().reset(self.deadline);
        }
        loop {
            ready!(timer.as_mut().poll(cx));
            if timer.deadline() >= self.deadline {
                return Poll::Ready(Some(Err(Failure::TimedOut)));
            }
            timer.as_mut().reset(self.deadline);
        }
    }

    fn observe(&mut self, chunk: &Bytes) {
        let Some(exchange) = &self.exchange else { return };
        let now = Instant::now();
        let is_first_token = self.meter.feed(chunk) | std::mem::take(&mut self.awaits_opaque_token);
        if let Some(charge) = self.target.charge.as_mut().filter(|_| is_first_token) {
            charge.first_token();
            self.span.iter_mut().for_each(|span| span.first_token());
            exchange.proxy.router.metrics.first_token(exchange.route, (now - exchange.arrived).as_secs_f64());
        }
        self.deadline = now + exchange.proxy.settings.idle_timeout;
    }

    /// Ends the books before the client sees the end, so that its next request finds the load gone.
    fn close(&mut self, whole: bool) {
        let Some(mut exchange) = self.exchange.take() else { return };
        exchange.status = Some(if whole { self.status } else { StatusCode::BAD_GATEWAY });
        let served = whole && self.status.is_success();
        if self.target.charge.is_some() && (served || !whole) {
            exchange.proxy.router.judge(&self.target.worker, served);
        }
        if let Some(recording) = exchange.recording.take().filter(|_| served) {
            recording.served(self.meter.usage());
        }
        self.target.finish(if served { End::Completed } else { End::Failed }, self.meter.usage());
        self.span = None;
    }

    /// The error makes hyper drop the connection without a last chunk, so the reply cannot look whole.
    /// It is reported at the next poll, once what came before it has been flushed.
    fn fail<T>(&mut self, failure: Failure, cx: &Context<'_>) -> Poll<T> {
        if let Some(Exchange { proxy, id, .. }) = &self.exchange {
            proxy.router.metrics.worker_failures.with_label_values(&["cut_short"]).inc();
            proxy.log_failure(id, &self.target.worker, &failure);
        }
        self.span.iter_mut().for_each(|span| span.failed("cut_short"));
        self.close(false);
        self.failure = Some(failure);
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        if let Some(failure) = self.failure.clone() {
            return Poll::Ready(Some(Err(failure)));
        }
        while self.exchange.is_some() {
            let mut chunk = match ready!(self.poll_chunk(cx)).transpose() {
                Ok(chunk) => chunk.inspect(|chunk| self.observe(chunk)).unwrap_or_default(),
                Err(failure) => return self.fail(failure, cx),
            };
            let is_last = self.body.is_finished();
            if is_last && self.needs_last_event && !self.meter.done() {
                return self.fail(Failure::Broken("the stream stopped before its last event".to_owned()), cx);
            }
            if let Some(rewrite) = &mut self.rewrite {
                chunk = rewrite.feed(&chunk, is_last);
            }
            if is_last {
                self.close(true);
            }
            if !chunk.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
        }
        Poll::Ready(None)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // Clients hang up as soon as they have read the last event.
        if self.meter.done() {
            self.close(true);
        }
    }
}
