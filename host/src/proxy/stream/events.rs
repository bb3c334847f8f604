//! The events that the gateway itself puts in a stream: keep-alives, and errors that come too late for a status.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::reply::says_too_long;
use pointsman_protocol::text::clip;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::net::ApiError;
use crate::proxy::lazy_timer::LazyTimer;
use crate::proxy::leg::Reply;

const MAX_MESSAGE_BYTES: usize = 4096;

/// Knows what the client was last sent, and when.
pub struct KeepAlive {
    route: Route,
    interval: Option<Duration>,
    last_sent: Instant,
    /// The line ends that the client's last event lacks. Nothing may be put in the middle of an event.
    missing_line_ends: usize,
    timer: LazyTimer,
}

impl KeepAlive {
    pub fn new(route: Route, interval: Option<Duration>, arrived: Instant) -> Self {
        Self { route, interval, last_sent: arrived, missing_line_ends: 0, timer: LazyTimer::default() }
    }

    pub fn due(&self) -> Option<Instant> {
        if self.missing_line_ends > 0 {
            return None;
        }
        Some(self.last_sent + self.interval?)
    }

    pub fn sent(&mut self, bytes: &[u8], now: Instant) {
        self.last_sent = now;
        let ends = bytes.iter().rev().take_while(|byte| matches!(byte, b'\r' | b'\n'));
        let before = if ends.clone().count() == bytes.len() { self.missing_line_ends } else { 2 };
        self.missing_line_ends = before.saturating_sub(ends.filter(|byte| **byte == b'\n').count());
    }

    pub fn poll_due(&mut self, cx: &mut Context<'_>) -> Poll<Bytes> {
        let Some(due) = self.due() else { return Poll::Pending };
        ready!(self.timer.poll_until(due, cx));
        Poll::Ready(Bytes::from_static(match self.route {
            Route::Messages => b"event: ping\ndata: {\"type\": \"ping\"}\n\n",
            // Clients of SGLang's own API take every line that is not blank for data.
            Route::Generate => b"\n",
            _ => b": ping\n\n",
        }))
    }

    /// What the client's last event lacks.
    pub fn end_of_event(&self) -> Bytes {
        Bytes::from_static(&b"\n\n"[..self.missing_line_ends])
    }

    /// In the form at which the API's own clients raise an error.
    pub fn error_event(&self, error: ApiError) -> Bytes {
        let mut body = error.at(self.route.path()).body();
        let event = match self.route {
            Route::Messages => format!("event: error\ndata: {body}\n\n"),
            // OpenAI's SDKs look at `error`, and Codex at the response.
            Route::Responses => {
                let error = json!({"code": body["error"]["code"], "message": body["error"]["message"]});
                body["type"] = "response.failed".into();
                body["sequence_number"] = 0.into();
                body["response"] =
                    json!({"id": "", "object": "response", "status": "failed", "error": error, "output": []});
                format!("event: response.failed\ndata: {body}\n\n")
            }
            _ => format!("data: {body}\n\ndata: [DONE]\n\n"),
        };
        [self.end_of_event(), event.into()].concat().into()
    }
}

/// For a worker's reply that cannot go into a stream.
pub fn error_of(reply: Reply) -> ApiError {
    let status = reply.head.status;
    let start = reply.first.unwrap_or_default();
    if status.is_success() {
        return ApiError::bad_gateway("worker_failed", "the worker has not answered with a plain stream");
    }
    let body: Value = serde_json::from_slice(&start).unwrap_or_default();
    let mut words = [&body["error"]["message"], &body["message"], &body["error"], &body["detail"]].into_iter();
    let message = words.find_map(Value::as_str).map(|message| clip(message, MAX_MESSAGE_BYTES).to_owned());
    let code = if says_too_long(&start) { "context_length_exceeded" } else { "worker_error" };
    ApiError::new(status, code, message.unwrap_or_else(|| format!("the worker answered {status}"))).private()
}
