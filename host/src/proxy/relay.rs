//! Passes a worker's reply to the client, chunk by chunk.
//!
//! The client's connection pulls each chunk, so a slow reader slows the worker and nothing piles up.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::response::Response;
use bytes::Bytes;
use http::{Version, header};
use http_body::{Body, Frame};
use pointsman_protocol::engines::LogprobMerge;
use tokio::time::{Instant, Sleep, sleep_until};

use super::headers::strip_hop_by_hop;
use super::leg::Reply;
use crate::net::{Failure, ReplyBody};
use crate::pipeline::{Exchange, Follower};

pub fn respond(reply: Reply, exchange: Exchange, idle_timeout: Duration) -> Response {
    let (is_stream, is_opaque) = (reply.is_event_stream(), reply.is_compressed());
    let Reply { mut head, first, body, target, first_byte_deadline, rewrite } = reply;
    let follower = Follower::new(exchange, target, head.status, &head.headers);
    let framed = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING].iter().any(|h| head.headers.contains_key(h));
    strip_hop_by_hop(&mut head.headers);
    if rewrite.is_some() || follower.edits_reply() {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    head.version = Version::HTTP_11;
    head.extensions.clear();
    let mut relay = Relay {
        first,
        body,
        follower,
        rewrite,
        needs_last_event: is_stream && !framed && !is_opaque,
        idle_timeout,
        deadline: first_byte_deadline,
        timer: None,
        failure: None,
    };
    if relay.first.is_none() && relay.body.is_finished() && !relay.needs_last_event {
        // An empty body is never polled.
        relay.follower.completed();
    }
    Response::from_parts(head, axum::body::Body::new(relay))
}

struct Relay {
    first: Option<Bytes>,
    body: ReplyBody,
    follower: Follower,
    rewrite: Option<Box<LogprobMerge>>,
    /// The stream ends when its connection closes, so only its last event tells that from a crash.
    needs_last_event: bool,
    idle_timeout: Duration,
    deadline: Instant,
    /// Set lazily and moved only when it fires, so that a chunk costs no timer operation.
    timer: Option<Pin<Box<Sleep>>>,
    failure: Option<Failure>,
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

    /// The error makes hyper drop the connection without a last chunk, so the reply cannot look whole.
    /// It is reported at the next poll, once what came before it has been flushed.
    fn fail<T>(&mut self, failure: Failure, cx: &Context<'_>) -> Poll<T> {
        self.follower.broke(&failure);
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
        while !self.follower.has_ended() {
            let chunk = match ready!(self.poll_chunk(cx)).transpose() {
                Ok(chunk) => chunk.unwrap_or_default(),
                Err(failure) => return self.fail(failure, cx),
            };
            let is_last = self.body.is_finished();
            let mut chunk = self.follower.pass(chunk, is_last);
            if is_last && self.needs_last_event && !self.follower.has_last_event() {
                return self.fail(Failure::Broken("the stream stopped before its last event".to_owned()), cx);
            }
            if let Some(rewrite) = &mut self.rewrite {
                chunk = rewrite.feed(&chunk, is_last);
            }
            match is_last {
                true => self.follower.completed(),
                false => self.deadline = Instant::now() + self.idle_timeout,
            }
            if !chunk.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
        }
        Poll::Ready(None)
    }
}
