//! Watches a reply go by, and tells the core, the metrics and the traces what it shows.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};
use pointsman_core::fleet::{Mishap, Worker};
use pointsman_core::policy::{Effects, End};
use pointsman_core::router::attempts::AttemptFailure;
use pointsman_core::routing::trial::Fate;
use pointsman_core::types::{Millis, Share};
use pointsman_protocol::continuation::{Halt, Splicer};
use pointsman_protocol::prompt::Route;
use pointsman_protocol::reply::{Meter, Usage, UsageRemover, UsageRequest};

use super::exchange::Exchange;
use super::job::Target;
use crate::net::Failure;
use crate::recording::Fault;

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.as_bytes().get(..17));
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case(b"text/event-stream"))
}

fn ends_with_done(route: Route) -> bool {
    matches!(route, Route::Chat | Route::Completions)
}

enum Gap {
    Short,
    /// A long gap, which counts among the worker's stalled streams while the share is held.
    Stall {
        _share: Share,
    },
}

/// A follower that is dropped before the reply has ended counts the request as cancelled.
pub struct Follower {
    target: Target,
    status: StatusCode,
    meter: Meter,
    /// For a stream that can be continued, or has been.
    pub splicer: Option<Box<Splicer>>,
    /// Takes out of a stream the counts that only the gateway has asked for.
    remover: Option<Box<UsageRemover>>,
    /// A compressed stream cannot be read, so its first chunk stands for its first token.
    awaits_opaque_token: bool,
    has_first_token: bool,
    /// Set while a stream that has begun waits a second or more for its next chunk.
    gap: Option<Gap>,
    /// None once the reply has ended.
    exchange: Option<Exchange>,
}

impl Follower {
    pub fn new(mut exchange: Exchange, mut target: Target, status: StatusCode, headers: &HeaderMap) -> Self {
        let is_stream = is_event_stream(headers);
        let awaits_opaque_token = is_stream && headers.contains_key(header::CONTENT_ENCODING);
        if !status.is_success() {
            exchange.stored_changes = None;
        }
        if let Some(changes) = &exchange.stored_changes {
            changes.accepted(exchange.pipeline.cluster(), &target.worker);
        }
        let meter = Meter::new(is_stream).reading_every_event(target.usage.is_some());
        let is_readable_stream = is_stream && !awaits_opaque_token;
        let remover = if is_readable_stream { target.usage.and_then(UsageRequest::remover) } else { None };
        if status == StatusCode::SWITCHING_PROTOCOLS
            && let Some(reservation) = &mut target.reservation
        {
            reservation.prefilled();
        }
        let exchange = Some(exchange);
        Self {
            target,
            status,
            meter,
            splicer: None,
            remover,
            awaits_opaque_token,
            has_first_token: false,
            gap: None,
            exchange,
        }
    }

    pub fn worker(&self) -> &Arc<Worker> {
        &self.target.worker
    }

    pub fn effects(&self) -> Option<&Effects> {
        self.target.effects()
    }

    pub fn has_first_token(&self) -> bool {
        self.has_first_token
    }

    pub fn is_websocket(&self) -> bool {
        self.status == StatusCode::SWITCHING_PROTOCOLS
    }

    /// Whether the reply has an error that another worker might not give.
    pub fn has_failure_for_another_worker(&self) -> bool {
        !self.has_ended() && self.meter.error().and_then(AttemptFailure::of_status).is_some()
    }

    pub fn halt(&self) -> Option<Halt> {
        self.splicer.as_ref()?.halt()
    }

    /// Returns what has been held back from the client.
    pub fn give_up_continuing(&mut self) -> Bytes {
        let held = self.splicer.as_mut().map(|splicer| splicer.give_up()).unwrap_or_default();
        self.remove_usage(held, false)
    }

    pub fn has_ended(&self) -> bool {
        self.exchange.is_none()
    }

    /// Whether a stream's last event has gone by. An error is one.
    pub fn has_last_event(&self) -> bool {
        self.meter.done() || self.meter.error().is_some()
    }

    /// Whether its worker has ended earlier streams of this kind with `[DONE]`.
    pub fn expects_last_event(&self) -> bool {
        let is_openai_stream = self.exchange.as_ref().is_some_and(|exchange| ends_with_done(exchange.route));
        is_openai_stream && self.status.is_success() && self.target.worker.sends_last_events()
    }

    /// How long the worker has sent nothing of this reply.
    pub fn note_silence(&mut self, silence: Millis) {
        self.gap = match self.gap.take() {
            _ if !self.has_first_token || silence == Millis::ZERO => None,
            _ if silence < Worker::STALL => Some(Gap::Short),
            Some(stall @ Gap::Stall { .. }) => Some(stall),
            _ => Some(Gap::Stall { _share: self.target.worker.count_stalled_stream() }),
        };
    }

    /// Whether the client gets other bytes than the worker sends.
    pub fn edits_reply(&self) -> bool {
        self.remover.is_some()
    }

    /// Returns what the client is to get of the chunk.
    pub fn pass(&mut self, mut chunk: Bytes, is_last: bool) -> Bytes {
        self.gap = None;
        if self.has_first_token
            && let Some(splicer) = &mut self.splicer
            && let Some(event) = splicer.take_routine(&chunk)
        {
            self.meter.take_routine(&event);
            self.observe(&chunk, false);
            let without_usage = self.remover.as_mut().and_then(|remover| remover.take_routine(&event));
            return without_usage.unwrap_or_else(|| self.remove_usage(chunk, is_last));
        }
        if !chunk.is_empty() && !self.is_websocket() {
            let is_first_token = self.meter.feed(&chunk) | std::mem::take(&mut self.awaits_opaque_token);
            self.observe(&chunk, is_first_token);
        }
        if let Some(splicer) = &mut self.splicer {
            chunk = splicer.feed(chunk, is_last);
        }
        self.remove_usage(chunk, is_last)
    }

    fn remove_usage(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        match &mut self.remover {
            Some(remover) => remover.feed(chunk, is_last),
            None => chunk,
        }
    }

    fn observe(&mut self, chunk: &Bytes, is_first_token: bool) {
        let Some(exchange) = &mut self.exchange else { return };
        if let Some(changes) = &mut exchange.stored_changes {
            changes.observe(exchange.pipeline.cluster(), &self.target.worker, chunk);
        }
        let Some(reservation) = &mut self.target.reservation else { return };
        if !is_first_token {
            if self.has_first_token {
                self.target.worker.note_progress();
            }
            return;
        }

        self.has_first_token = true;
        reservation.first_token();
        if let Some(span) = &mut self.target.span {
            span.first_token();
        }
        // The client of a continued stream has had its first token from an earlier worker.
        if exchange.summary.first_token.is_some() {
            return;
        }

        if let Some(observation) = &mut exchange.observation {
            observation.first_token();
        }
        let seconds = exchange.summary.first_token.insert(exchange.arrived.elapsed()).as_secs_f64();
        exchange.pipeline.metrics.first_token(exchange.route, seconds);
        if let Some(tenant) = &exchange.tenant_metrics {
            tenant.first_token.observe(seconds);
        }
    }

    /// Call it before the client sees the end, so that its next request finds the load gone.
    pub fn completed(&mut self) {
        self.close(true);
    }

    /// Returns the exchange, as [`Self::broke`] and [`Self::leave`] do, for a request that goes on elsewhere.
    pub fn completed_with_error(&mut self) -> Option<Exchange> {
        self.close(self.meter.error().is_some())
    }

    pub fn broke(&mut self, failure: &Failure) -> Option<Exchange> {
        if let Some(Exchange { pipeline, id, .. }) = &self.exchange {
            pipeline.metrics.worker_failures.with_label_values(&["cut_short"]).inc();
            pipeline.log_failure(id, &self.target.worker, failure);
        }
        self.target.worker.note_failure(Mishap::CutShort);
        if let Some(span) = &mut self.target.span {
            span.failed("cut_short");
        }
        self.close(false)
    }

    fn close(&mut self, is_whole: bool) -> Option<Exchange> {
        let mut exchange = self.exchange.take()?;
        if self.meter.done() && ends_with_done(exchange.route) {
            self.target.worker.note_last_event();
        }

        let error = if is_whole { self.error_inside(exchange.route) } else { None };
        let status = if is_whole { error.unwrap_or(self.status) } else { StatusCode::BAD_GATEWAY };
        exchange.answered(status);
        let mishap =
            if is_whole { error.map(|error| Mishap::ErrorEvent(error.as_u16())) } else { Some(Mishap::CutShort) };
        exchange.summary.fault = mishap.map(|mishap| Box::new(Fault::Worker(mishap)));

        let usage = self.target.worker.engine.features().cache_report.interpret(exchange.route, self.meter.usage());
        let served = status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS;
        let (usage, output) = self.target.expected.complete(usage, &self.meter);
        if served {
            exchange.observed(Fate::Served, usage);
        }
        if let Some(mut reservation) = self.target.reservation.take() {
            if served {
                exchange.pipeline.router().witnesses.served(exchange.kind);
            }
            if let Some(error) = error {
                reservation.answered(error.as_u16());
                self.count_error(&exchange, error);
            } else if served || !is_whole {
                exchange.pipeline.cluster().record_result(&self.target.worker, served);
            }
            reservation.engine_timed_prefill(self.meter.prefill_ms().map(Millis));
            reservation.delivered(if served { output } else { self.meter.token_events() });
            exchange.summary.spent = reservation.finish(if served { End::Completed } else { End::Failed }, usage);
        }
        self.target.span = None;
        Some(exchange)
    }

    /// The reply is given up before its end, through no fault of the worker's. The client owes what it has been sent.
    pub fn leave(&mut self) -> Option<Exchange> {
        let mut exchange = self.exchange.take()?;
        let Some(mut reservation) = self.target.reservation.take() else { return Some(exchange) };
        let so_far = self.meter.usage();
        let usage = self.target.worker.engine.features().cache_report.interpret(exchange.route, so_far);
        let (usage, output) = self.target.expected.complete(usage, &self.meter);
        reservation.delivered(output);
        // A figure that is missing so far may only have been due at the end.
        exchange.summary.spent =
            reservation.finish(End::Cancelled, Usage { cached: so_far.cached.and(usage.cached), ..usage });
        Some(exchange)
    }

    /// An engine that has already sent status 200 fails a request with an event. On other routes, an error in a reply
    /// is only what the client asked about, such as a stored response that once failed.
    fn error_inside(&self, route: Route) -> Option<StatusCode> {
        let error = self.meter.error()?;
        if !self.status.is_success() || route == Route::Other {
            return None;
        }
        StatusCode::from_u16(error).ok()
    }

    fn count_error(&mut self, exchange: &Exchange, error: StatusCode) {
        if let Some(span) = &mut self.target.span {
            span.failed("error_event");
        }
        let is_busy = AttemptFailure::of_status(error.as_u16()).is_some_and(AttemptFailure::is_backpressure);
        if !is_busy && error.is_client_error() {
            return;
        }
        self.target.worker.note_failure(Mishap::ErrorEvent(error.as_u16()));
        exchange.pipeline.metrics.worker_failures.with_label_values(&["error_event"]).inc();
        // llama.cpp, for one, also fails a stream when it cannot parse what a client's settings have made it say.
        let may_be_broken = error.is_server_error() && (self.has_first_token || !is_busy);
        if may_be_broken && exchange.pipeline.router().witnesses.blames(exchange.kind, &self.target.worker) {
            exchange.pipeline.cluster().record_result(&self.target.worker, false);
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        // Clients hang up as soon as they have read the last event, or an error.
        if self.has_last_event() || self.is_websocket() {
            self.close(true);
        } else if let Some(mut exchange) = self.leave()
            && self.gap.is_some()
        {
            exchange.summary.fault = Some(Box::new(Fault::Worker(Mishap::Stalled)));
        }
    }
}
