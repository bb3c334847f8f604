//! Takes in a request that is meant for an engine: checks it, admits it and reads it.

use std::pin::pin;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::{Method, header};
use pointsman_core::attempts::Delivery;
use pointsman_protocol::paths::{self, PathKind};
use pointsman_protocol::prompt::Route;

use super::headers::{REQUEST_ID, RequestId, strip_hop_by_hop};
use super::job::Job;
use super::state::Proxy;
use super::{body, dispatch, redaction, relay};
use crate::net::{ApiError, discard};
use crate::pipeline::Exchange;

pub async fn handle(proxy: Arc<Proxy>, route: Route, request: Request) -> Response {
    let (mut head, incoming) = request.into_parts();
    let id = RequestId::of(&head.headers, &proxy.settings.request_id_headers);
    let mut exchange = Exchange::begin(proxy.pipeline.clone(), &head.method, route, id.text.clone(), &mut head.headers);
    let answer = async {
        let job = take_in(&proxy, &mut exchange, &id, route, head, incoming).await?;
        let reply = dispatch::run(&proxy, &mut exchange, &job).await?;
        if job.inspects_reply { Box::pin(redaction::apply(&proxy, reply)).await } else { Ok(reply) }
    };
    let answer = proxy.pipeline.unless_aborted(pin!(answer)).await;
    let mut response = match answer {
        Ok(reply) => relay::respond(reply, exchange, proxy.settings.idle_timeout),
        Err(error) => {
            exchange.status = Some(error.status);
            error.into_response()
        }
    };
    response.headers_mut().insert(REQUEST_ID, id.value);
    response
}

/// SGLang takes its native routes by PUT too.
pub fn submits(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT)
}

async fn take_in(
    proxy: &Proxy,
    exchange: &mut Exchange,
    id: &RequestId,
    route: Route,
    mut head: Parts,
    incoming: Body,
) -> Result<Job, ApiError> {
    let access = &proxy.settings.access;
    let kind = match access.permit(&head, route).and_then(|kind| exchange.enter(&head.headers).map(|()| kind)) {
        Ok(kind) => kind,
        Err(refusal) => {
            discard(incoming);
            return Err(refusal);
        }
    };
    let body = match exchange.is_queued() {
        false => body::read(proxy, incoming).await?,
        // Only a connection that is being read shows that its client has left.
        true => Box::pin(async { tokio::try_join!(body::read(proxy, incoming), exchange.leave_queue()) }).await?.0,
    };

    strip_hop_by_hop(&mut head.headers);
    if access.needs_key() {
        // That key opens the gateway, and is no business of a worker's.
        head.headers.remove(header::AUTHORIZATION);
        head.headers.remove("x-api-key");
    }
    let delivery = match route {
        Route::Other if head.method.is_safe() => Delivery::Read,
        Route::Other if !submits(&head.method) || kind == PathKind::Control => Delivery::Control,
        _ => Delivery::Routed,
    };
    let inspects_reply = route == Route::Other && paths::describes_engine(head.uri.path(), !head.method.is_safe());
    // Engines take this header as their own id, which must not repeat as a session's does.
    let upstream_id = if id.is_ours { id.value.clone() } else { RequestId::fresh().value };
    let prepared = exchange.prepare(head.uri, head.headers, &body).await?;
    Ok(Job { prepared, method: head.method, route, body, upstream_id, delivery, inspects_reply })
}
