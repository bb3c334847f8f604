//! A streamed reply, which may outlast its wait for a worker and then that worker too.
//!
//! The client has one response. Behind it, the request is being placed or its worker's reply is being relayed, and
//! after a break it is placed again: as it was if the client has no token yet, and otherwise for the rest.

mod events;
mod mending;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::response::Response;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderName, HeaderValue, header};
use http_body::{Body, Frame};
use pointsman_core::request::Request;
use pointsman_core::types::Share;
use pointsman_protocol::continuation::{Halt, Splicer};
use tokio::time::{Instant, timeout_at};

use self::events::KeepAlive;
use super::leg::{self, Reply};
use super::opening::MAX_GATHERED_BYTES;
use super::relay::{self, Relay, Step};
use super::state::Proxy;
use super::{dispatch, refusal};
use crate::net::{ApiError, Failure};
use crate::pipeline::{Exchange, Job};

/// Without it, nginx keeps a stream's bytes until it has a buffer full.
const ACCEL_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
/// What is kept of a stream is taken from the budget in steps of this.
const BUDGET_STEP_BYTES: usize = 4096;

/// A request that has no worker's reply.
struct Unplaced {
    exchange: Exchange,
    job: Box<Job>,
    /// Set once the client has part of the output.
    splicer: Option<Box<Splicer>>,
}

type Placing = BoxFuture<'static, (Unplaced, Result<Reply, ApiError>)>;

enum Phase {
    Placing(Placing),
    Relaying(Box<Relay>),
    /// The engine has aborted the request. The future tells whether that engine is exiting.
    CheckingExit(Box<Relay>, BoxFuture<'static, bool>),
    /// The connection is to be dropped without a last chunk, so that the reply cannot look whole.
    Cut {
        failure: Failure,
        is_flushed: bool,
    },
    Ended,
}

/// What it takes to send the request again.
struct Spare {
    job: Box<Job>,
    /// The transcript's share of the memory budget.
    share: Share,
    paid_bytes: usize,
}

struct Stream {
    proxy: Arc<Proxy>,
    phase: Phase,
    keepalive: KeepAlive,
    /// None while the request is being placed, and once it cannot be sent again.
    spare: Option<Spare>,
    /// The client's own request, once it has been continued.
    asked: Option<Arc<Request>>,
    /// The events before the first token. They wait for it, so that another worker can still take the request.
    preamble: Option<Vec<u8>>,
    breaks: usize,
}

pub async fn serve(proxy: Arc<Proxy>, exchange: Exchange, mut job: Box<Job>) -> Response {
    let settings = &proxy.settings;
    let has_room = !proxy.pipeline.buffered.is_half_full();
    job.may_be_continued = settings.continues_streams && job.needs.is_empty() && has_room;
    job.reads_reply |= settings.keepalive.is_some();
    let keepalive = KeepAlive::new(job.route, settings.keepalive, exchange.arrived());

    let mut placing = place(proxy.clone(), Unplaced { exchange, job, splicer: None });
    let placed = match keepalive.due() {
        Some(due) => timeout_at(due, &mut placing).await.ok(),
        None => Some((&mut placing).await),
    };
    let mut stream = Stream {
        proxy,
        phase: Phase::Placing(placing),
        keepalive,
        spare: None,
        asked: None,
        preamble: None,
        breaks: 0,
    };

    let mut response = match placed {
        // A keep-alive is due, so the response must begin without a worker's head.
        None => {
            let mut response = Response::new(());
            response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
            response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
            response
        }
        Some((Unplaced { mut exchange, job, .. }, Err(error))) => {
            return refusal::respond(&mut exchange, error, Some(&job.request), job.request.uri.path());
        }
        Some((Unplaced { exchange, .. }, Ok(reply))) if !is_readable_stream(&reply) => {
            return relay::respond(reply, exchange, stream.proxy.settings.idle_timeout);
        }
        Some((unplaced, Ok(reply))) => Response::from_parts(stream.relay(unplaced, reply), ()),
    };
    response.headers_mut().remove(header::CONTENT_LENGTH);
    response.headers_mut().entry(ACCEL_BUFFERING).or_insert(HeaderValue::from_static("no"));
    response.map(|()| axum::body::Body::new(stream))
}

fn is_readable_stream(reply: &Reply) -> bool {
    reply.head.status.is_success() && reply.is_event_stream() && !reply.is_compressed()
}

fn place(proxy: Arc<Proxy>, mut unplaced: Unplaced) -> Placing {
    Box::pin(async move {
        let Unplaced { exchange, job, .. } = &mut unplaced;
        let reply = proxy.pipeline.unless_aborted(pin!(dispatch::run(&proxy, exchange, job))).await;
        (unplaced, reply)
    })
}

impl Stream {
    /// Returns the reply's head.
    fn relay(&mut self, Unplaced { exchange, job, splicer }: Unplaced, mut reply: Reply) -> http::response::Parts {
        let pipeline = &self.proxy.pipeline;
        let target = &reply.target;
        let has_output = splicer.is_some();
        // A reply that has failed already is the last that there was to try for.
        let may_retry = target.reservation.is_some()
            && self.proxy.settings.may_retry
            && job.needs.is_empty()
            && !job.request.prompt.runs_in_background()
            && !pipeline.buffered.is_half_full()
            && pipeline.cluster().fleet().snapshot().has_several(&job.request.model, target.worker.spec.pool);
        let splicer = splicer.or_else(|| Some(Splicer::new(target.plan?, job.route)));
        if has_output {
            reply.rewrite = None;
        }

        let share = pipeline.buffered.empty_share(job.request.caller.account());
        let (head, mut relay) = Relay::new(reply, exchange, self.proxy.settings.idle_timeout);
        relay.follower.splicer = splicer;
        self.preamble = (may_retry && !has_output).then(Vec::new);
        self.spare = may_retry.then_some(Spare { job, share, paid_bytes: 0 });
        if !may_retry {
            relay.follower.give_up_continuing();
        }
        self.phase = Phase::Relaying(Box::new(relay));
        head
    }

    /// The next bytes for the client, which may be none. None at the end.
    fn poll_bytes(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Failure>>> {
        let bytes = match &mut self.phase {
            Phase::Relaying(relay) => {
                let proxy = &self.proxy;
                let spare = &self.spare;
                let has_substitute =
                    |worker: &_| spare.as_ref().is_some_and(|spare| leg::has_substitute(proxy, &spare.job, worker));
                match ready!(relay.poll_step(cx, has_substitute)) {
                    Step::Chunk(chunk) => self.pass(chunk),
                    Step::End => {
                        self.phase = Phase::Ended;
                        self.preamble.take().unwrap_or_default().into()
                    }
                    Step::Broke(failure) => self.mend(Some(failure)),
                    Step::Halted(halt) => self.halted(halt),
                }
            }
            Phase::Placing(placing) => {
                let (unplaced, reply) = ready!(placing.poll_unpin(cx));
                self.placed(unplaced, reply)
            }
            Phase::CheckingExit(_, is_exiting) => match ready!(is_exiting.poll_unpin(cx)) {
                true => self.mend(Some(Failure::exiting())),
                false => self.give_up(None),
            },
            // hyper must flush what came before the error.
            Phase::Cut { is_flushed: is_flushed @ false, .. } => {
                *is_flushed = true;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Phase::Cut { failure, .. } => return Poll::Ready(Some(Err(failure.clone()))),
            Phase::Ended => return Poll::Ready(None),
        };
        Poll::Ready(Some(Ok(bytes)))
    }

    /// Whether the relay's timer fires before a keep-alive is due. If so, a chunk need not pay for a second timer.
    fn wakes_before_keepalive(&self) -> bool {
        matches!(&self.phase, Phase::Relaying(relay) if Some(relay.next_wake()) < self.keepalive.due())
    }

    /// Holds the chunk back if it comes before the first token, and lets go of what is no longer of use.
    fn pass(&mut self, mut chunk: Bytes) -> Bytes {
        let (Phase::Relaying(relay), Some(spare)) = (&mut self.phase, &mut self.spare) else { return chunk };
        let follower = &mut relay.follower;
        if let Some(preamble) = &mut self.preamble {
            if !follower.has_first_token() && preamble.len() < MAX_GATHERED_BYTES {
                preamble.extend_from_slice(&chunk);
                return if follower.has_failure_for_another_worker() { self.mend(None) } else { Bytes::new() };
            }
            if !preamble.is_empty() {
                preamble.extend_from_slice(&chunk);
                chunk = std::mem::take(preamble).into();
            }
            self.preamble = None;
        }

        let kept_bytes = follower.splicer.as_ref().filter(|splicer| splicer.is_useful()).map(|splicer| splicer.bytes());
        let is_kept = kept_bytes.is_some_and(|bytes| spare.pay_for(bytes, &self.proxy));
        // A halt is dealt with next.
        if !is_kept && follower.halt().is_none() {
            follower.give_up_continuing();
            self.spare = None;
            self.asked = None;
        }
        chunk
    }

    fn halted(&mut self, halt: Halt) -> Bytes {
        let Phase::Relaying(mut relay) = std::mem::replace(&mut self.phase, Phase::Ended) else { return Bytes::new() };
        match halt {
            Halt::Ended => relay.follower.completed(),
            Halt::Mismatch => {
                let cause = "the worker that was to continue this stream has started on something else";
                return self.fail(relay.follower.leave(), ApiError::bad_gateway("worker_failed", cause), true);
            }
            Halt::Aborted => {
                let is_exiting = self.proxy.pipeline.is_exiting(relay.follower.worker().clone());
                self.phase = Phase::CheckingExit(relay, Box::pin(is_exiting));
            }
            Halt::Failed | Halt::Recounted => {
                self.phase = Phase::Relaying(relay);
                return self.mend(None);
            }
        }
        Bytes::new()
    }

    /// Takes the result of a placement that has ended after the response began.
    fn placed(&mut self, mut unplaced: Unplaced, reply: Result<Reply, ApiError>) -> Bytes {
        let error = match reply {
            Ok(reply) if is_readable_stream(&reply) => {
                let fits = |splicer: &mut Box<Splicer>| reply.target.plan.is_some_and(|plan| splicer.follow(plan));
                if unplaced.splicer.as_mut().is_none_or(fits) {
                    self.relay(unplaced, reply);
                    return Bytes::new();
                }
                ApiError::bad_gateway("worker_failed", "no other worker streams in the same way")
            }
            Ok(reply) => events::error_of(reply),
            Err(error) => error,
        };
        let has_output = unplaced.splicer.is_some();
        if !has_output && let Some(event) = refusal::aborted(&error, &unplaced.job.request) {
            unplaced.exchange.refused(&error);
            self.phase = Phase::Ended;
            return event;
        }
        self.fail(Some(unplaced.exchange), error, has_output)
    }

    fn fail(&mut self, exchange: Option<Exchange>, error: ApiError, has_output: bool) -> Bytes {
        if let Some(mut exchange) = exchange {
            exchange.refused(&error);
        }
        self.phase = match has_output {
            true => Phase::Cut { failure: Failure::Broken(error.code.to_owned()), is_flushed: false },
            false => Phase::Ended,
        };
        self.keepalive.error_event(error)
    }
}

impl Spare {
    /// Says whether the budget has room for that much.
    fn pay_for(&mut self, bytes: usize, proxy: &Proxy) -> bool {
        if bytes <= self.paid_bytes {
            return true;
        }
        let more = (bytes - self.paid_bytes).next_multiple_of(BUDGET_STEP_BYTES);
        self.paid_bytes += more;
        !proxy.pipeline.buffered.is_half_full() && self.share.grow(more)
    }
}

impl Body for Stream {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let bytes = loop {
            match self.poll_bytes(cx) {
                Poll::Ready(Some(Ok(bytes))) if bytes.is_empty() => {}
                Poll::Ready(Some(Ok(bytes))) => break bytes,
                Poll::Ready(Some(Err(failure))) => return Poll::Ready(Some(Err(failure))),
                Poll::Ready(None) => return Poll::Ready(None),
                Poll::Pending if self.wakes_before_keepalive() => return Poll::Pending,
                Poll::Pending => break ready!(self.keepalive.poll_due(cx)),
            }
        };
        self.keepalive.sent(&bytes, Instant::now());
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}
