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
use pointsman_protocol::stored::Stored;

use super::delegated::{self, Delegated, Delegation};
use super::headers::{REQUEST_ID, RequestId, strip_hop_by_hop};
use super::job::Job;
use super::leg::{Reply, Target};
use super::state::Proxy;
use super::{body, dispatch, redaction, relay};
use crate::net::{ApiError, discard};
use crate::pipeline::Exchange;

#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Answer {
    Reply(Reply),
    Delegated(Box<(Job, Target)>),
}

pub async fn handle(proxy: Arc<Proxy>, route: Route, request: Request) -> Response {
    let (mut head, incoming) = request.into_parts();
    let id = RequestId::of(&head.headers, &proxy.settings.request_id_headers);
    let mut exchange = Exchange::begin(proxy.pipeline.clone(), &head.method, route, id.text.clone(), &mut head.headers);
    let delegation = head.extensions.remove::<Arc<Delegation>>();
    let answer = async {
        let mut job = take_in(&proxy, &mut exchange, &id, route, head, incoming).await?;
        if let Some(delegation) = &delegation {
            job.subset.clone_from(&delegation.subset);
            // The gateway itself must see what an engine says of itself, and what it has been told to do.
            if !job.inspects_reply && (job.delivery != Delivery::Control || job.needs.is_some()) {
                let target = Box::pin(delegated::choose(&proxy, &mut exchange, &job)).await?;
                return Ok(Answer::Delegated(Box::new((job, target))));
            }
        }
        let reply = dispatch::run(&proxy, &mut exchange, &job).await?;
        Ok(Answer::Reply(if job.inspects_reply { Box::pin(redaction::apply(&proxy, reply)).await? } else { reply }))
    };
    let answer = proxy.pipeline.unless_aborted(pin!(answer)).await;
    let mut response = match answer {
        Ok(Answer::Reply(reply)) => relay::respond(reply, exchange, proxy.settings.idle_timeout),
        Ok(Answer::Delegated(chosen)) => {
            let delegated = Delegated::new(proxy.clone(), chosen.0, exchange, chosen.1);
            delegation.inspect(|delegation| *delegation.result.lock() = Some(delegated));
            Response::default()
        }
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
    let needs = Stored::needed_by(route, prepared.request.uri.path(), &prepared.request.prompt).map(Box::new);
    // Cancelling or closing something is no work for a policy to place.
    let acts_on_stored = route == Route::Other && needs.is_some() && delivery == Delivery::Routed;
    let delivery = if acts_on_stored { Delivery::Control } else { delivery };
    Ok(Job { prepared, method: head.method, route, body, upstream_id, delivery, needs, inspects_reply, subset: None })
}
