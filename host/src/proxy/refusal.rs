//! The answer to a request that has no worker's reply.

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header;
use pointsman_core::request::Request;
use pointsman_protocol::engines::aborts;

use crate::driver::unix_ms;
use crate::net::ApiError;
use crate::pipeline::Exchange;

pub const ABORTED: &str = "aborted";

pub fn respond(exchange: &mut Exchange, error: ApiError, request: Option<&Request>, path: &str) -> Response {
    exchange.refused(&error);
    if let Some(request) = request
        && let Some(body) = aborted(&error, request)
    {
        let kind = if request.prompt.streamed() { "text/event-stream" } else { "application/json" };
        return ([(header::CONTENT_TYPE, kind)], body).into_response();
    }
    error.at(path).into_response()
}

/// A trainer takes an abort for an ordinary result, so it gets the body that an engine would have sent.
pub fn aborted(error: &ApiError, request: &Request) -> Option<Bytes> {
    if error.code != ABORTED {
        return None;
    }
    let reply = aborts::reply(&request.prompt, &request.id, unix_ms() / 1000)?;
    let body = if request.prompt.streamed() { format!("data: {reply}\n\ndata: [DONE]\n\n") } else { reply.to_string() };
    Some(body.into())
}
