//! Passes a worker's reply to the client, chunk by chunk.
//!
//! The client's connection pulls each chunk, so a slow reader slows the worker and nothing piles up.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::response::Response;
use bytes::Bytes;
use http::response::Parts;
use http::{Version, header};
use http_body::{Body, Frame};
use pointsman_core::fleet::Worker;
use pointsman_protocol::continuation::Halt;
use pointsman_protocol::engines::LogprobMerge;
use tokio::time::Instant;

use super::headers::strip_hop_by_hop;
use super::lazy_timer::LazyTimer;
use super::leg::Reply;
use super::watchdog::Watchdog;
use crate::net::{Failure, ReplyBody};
use crate::pipeline::{Exchange, Follower};

/// For a reply that no other worker could take over.
pub fn respond(reply: Reply, exchange: Exchange, idle_timeout: Duration) -> Response {
    let (head, mut relay) = Relay::new(reply, exchange, idle_timeout);
    if relay.first.is_none() && relay.body.is_finished() && !relay.needs_last_event {
        // An empty body is never polled.
        relay.follower.completed();
    }
    Response::from_parts(head, axum::body::Body::new(Plain { relay, failure: None }))
}

pub enum Step {
    Chunk(Bytes),
    End,
    /// The reply has broken off. The caller must tell the follower.
    Broke(Failure),
    Halted(Halt),
}

pub struct Relay {
    pub follower: Follower,
    first: Option<Bytes>,
    body: ReplyBody,
    rewrite: Option<Box<LogprobMerge>>,
    /// Whether the stream is broken unless it has a last event. That holds if it ends when its connection closes,
    /// which a crash does too, or if its worker is known to send a last event.
    needs_last_event: bool,
    idle_timeout: Duration,
    watchdog: Watchdog,
    timer: LazyTimer,
}

impl Relay {
    /// Also returns the head that the client is to get.
    pub fn new(reply: Reply, mut exchange: Exchange, idle_timeout: Duration) -> (Parts, Self) {
        let is_stream = reply.is_event_stream();
        let is_opaque = reply.is_compressed();
        let Reply { mut head, first, body, target, watchdog, rewrite } = reply;
        let has_length = head.headers.contains_key(header::CONTENT_LENGTH);
        let is_chunked = head.headers.contains_key(header::TRANSFER_ENCODING);
        strip_hop_by_hop(&mut head.headers);
        exchange.add_reply_headers(&mut head.headers);
        let follower = Follower::new(exchange, target, head.status, &head.headers);
        if rewrite.is_some() || follower.edits_reply() {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        head.version = Version::HTTP_11;
        head.extensions.clear();
        let needs_last_event = is_stream && !is_opaque && !has_length && (!is_chunked || follower.expects_last_event());
        (
            head,
            Self {
                follower,
                first,
                body,
                rewrite,
                needs_last_event,
                idle_timeout,
                watchdog,
                timer: LazyTimer::default(),
            },
        )
    }

    /// The latest time at which a relay that waits for a chunk wakes its task.
    pub fn next_wake(&self) -> Instant {
        self.watchdog.next_check()
    }

    fn poll_chunk(
        &mut self,
        cx: &mut Context<'_>,
        has_substitute: impl Fn(&Worker) -> bool,
    ) -> Poll<Result<Bytes, Failure>> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(Ok(first));
        }
        if let Poll::Ready(next) = self.body.poll_chunk(cx) {
            return Poll::Ready(next.unwrap_or_else(|| Ok(Bytes::new())));
        }
        loop {
            ready!(self.timer.poll_until(self.watchdog.next_check(), cx));
            let worker = self.follower.worker();
            self.watchdog.check(worker, || has_substitute(worker))?;
            self.follower.note_silence(self.watchdog.silence().into());
        }
    }

    pub fn poll_step(&mut self, cx: &mut Context<'_>, has_substitute: impl Fn(&Worker) -> bool) -> Poll<Step> {
        while !self.follower.has_ended() {
            if let Some(halt) = self.follower.halt() {
                return Poll::Ready(Step::Halted(halt));
            }
            let chunk = match ready!(self.poll_chunk(cx, &has_substitute)) {
                Ok(chunk) => chunk,
                Err(failure) => return Poll::Ready(Step::Broke(failure)),
            };
            // Whether such a stream is whole shows only once its last chunk has been read.
            let is_last = self.body.is_finished() && (!self.needs_last_event || chunk.is_empty());
            if is_last && self.needs_last_event && !self.follower.has_last_event() {
                return Poll::Ready(Step::Broke(Failure::Broken(
                    "the stream stopped before its last event".to_owned(),
                )));
            }

            let mut chunk = self.follower.pass(chunk, is_last);
            if let Some(rewrite) = &mut self.rewrite {
                chunk = rewrite.feed(&chunk, is_last);
            }
            if is_last && self.follower.halt().is_none() {
                self.follower.completed();
            } else {
                self.watchdog = Watchdog::for_next_chunk(self.idle_timeout);
            }
            if !chunk.is_empty() {
                return Poll::Ready(Step::Chunk(chunk));
            }
        }
        Poll::Ready(Step::End)
    }
}

struct Plain {
    relay: Relay,
    failure: Option<Failure>,
}

impl Body for Plain {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        if let Some(failure) = self.failure.clone() {
            return Poll::Ready(Some(Err(failure)));
        }
        match ready!(self.relay.poll_step(cx, |_| false)) {
            Step::Chunk(chunk) => Poll::Ready(Some(Ok(Frame::data(chunk)))),
            Step::End | Step::Halted(_) => Poll::Ready(None),
            // The error makes hyper drop the connection without a last chunk, so the reply cannot look whole.
            // It is reported at the next poll, once what came before it has been flushed.
            Step::Broke(failure) => {
                self.relay.follower.broke(&failure);
                self.failure = Some(failure);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }
}
