//! Takes a request that is meant for an engine from either front door, and answers it or says where it is to go.

use std::pin::pin;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::header;
use http::request::Parts;
use pointsman_core::fleet::Subset;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::stored::STREAM_LOOKUP_ROUTE;
use pointsman_protocol::{engines, paths};

use super::delegated::{self, Delegated};
use super::headers::{REQUEST_ID, RequestId, strip_hop_by_hop};
use super::leg::Reply;
use super::state::Proxy;
use super::{body, commands, dispatch, redaction, relay, streams};
use crate::net::{ApiError, discard};
use crate::pipeline::{Exchange, Job, Target};

/// Who sends a request to its worker.
#[derive(Clone)]
pub enum Sender {
    Gateway,
    ProxyInFront { subset: Option<Arc<Subset>>, shows_reply: bool },
}

/// What goes with a response's status and headers.
#[derive(Default)]
pub struct Outcome {
    pub body: Body,
    /// Set if the proxy in front is to send the request on. It then adds those headers to the worker's reply.
    pub delegated: Option<Box<Delegated>>,
}

impl Outcome {
    pub(super) fn answered(body: Body) -> Self {
        Self { body, delegated: None }
    }
}

#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Answer {
    Reply(Reply),
    /// The gateway has made it from the answers of several engines.
    Own(Response),
    Placed(Box<Job>, Target),
}

pub async fn handle(proxy: Arc<Proxy>, route: Route, request: Request, sender: Sender) -> Response<Outcome> {
    let (mut head, incoming) = request.into_parts();
    let id = RequestId::of(&head.headers, &proxy.settings.request_id_headers);
    let mut exchange = Exchange::begin(proxy.pipeline.clone(), &head.method, route, id.text.clone(), &mut head.headers);
    let uri = head.uri.clone();
    let answer = async {
        let mut job = take_in(&proxy, &mut exchange, &id, route, head, incoming, &sender).await?;
        if let Sender::ProxyInFront { subset, shows_reply } = &sender {
            job.subset.clone_from(subset);
            job.sees_reply = *shows_reply;
        }
        if job.is_command || (route == Route::Other && paths::canonical(uri.path()) == STREAM_LOOKUP_ROUTE) {
            return Box::pin(ask_several(&proxy, &job)).await;
        }
        // The gateway must see such a reply whole, so it sends the request itself even behind a proxy.
        if job.inspects_reply {
            let reply = dispatch::run(&proxy, &mut exchange, &mut job).await?;
            return Box::pin(redaction::apply(&proxy, &job, reply)).await.map(Answer::Reply);
        }
        match sender {
            Sender::Gateway => dispatch::run(&proxy, &mut exchange, &mut job).await.map(Answer::Reply),
            Sender::ProxyInFront { .. } => match Box::pin(delegated::choose(&proxy, &mut exchange, &mut job)).await {
                Ok(target) => Ok(Answer::Placed(Box::new(job), target)),
                Err(setback) => dispatch::answer(*setback).map(Answer::Reply),
            },
        }
    };
    let answer = proxy.pipeline.unless_aborted(pin!(answer)).await;
    let mut by_rules = exchange.take_reply_headers();
    let mut response = match answer {
        Ok(Answer::Reply(reply)) => relay::respond(reply, exchange, proxy.settings.idle_timeout).map(Outcome::answered),
        Ok(Answer::Own(response)) => {
            exchange.answered(response.status(), None);
            response.map(Outcome::answered)
        }
        Ok(Answer::Placed(job, target)) => {
            let delegated = Some(Delegated::new(proxy, *job, exchange, target));
            Response::new(Outcome { body: Body::empty(), delegated })
        }
        Err(error) => {
            by_rules.clear();
            exchange.answered(error.status, Some(error.code));
            error.at(uri.path()).into_response().map(Outcome::answered)
        }
    };
    for (name, value) in by_rules {
        response.headers_mut().insert(name, value);
    }
    response.headers_mut().insert(REQUEST_ID, id.value);
    response
}

async fn take_in(
    proxy: &Proxy,
    exchange: &mut Exchange,
    id: &RequestId,
    route: Route,
    mut head: Parts,
    incoming: Body,
    sender: &Sender,
) -> Result<Job, ApiError> {
    let access = &proxy.settings.access;
    let has_connection = matches!(sender, Sender::Gateway);
    let mut admit = || {
        access.authenticate(&head.headers)?;
        exchange.identify(&mut head.headers);
        let kind = access.permit(&head, route)?;
        exchange.enter(has_connection).map(|()| kind)
    };
    let kind = match admit() {
        Ok(kind) => kind,
        Err(refusal) => {
            discard(incoming);
            return Err(refusal);
        }
    };
    let account = exchange.account();
    let body = match exchange.is_queued() {
        false => body::read(proxy, account, incoming).await?,
        // Only a connection that is being read shows that its client has left.
        true => {
            Box::pin(async { tokio::try_join!(body::read(proxy, account, incoming), exchange.leave_queue()) }).await?.0
        }
    };

    strip_hop_by_hop(&mut head.headers);
    if access.tenants.needs_key() {
        // That key opens the gateway, and is no business of a worker's.
        head.headers.remove(header::AUTHORIZATION);
        head.headers.remove("x-api-key");
    }
    // Engines take this header as their own id, which must not repeat as a session's does.
    let upstream_id = if id.is_ours { id.value.clone() } else { RequestId::fresh().value };
    exchange.prepare(&mut head, body, kind, upstream_id).await
}

/// For a request that no one engine can answer.
async fn ask_several(proxy: &Proxy, job: &Job) -> Result<Answer, ApiError> {
    Ok(match engines::control(job.request.uri.path()).aborts {
        _ if !job.is_command => Answer::Own(streams::look_up(proxy, job).await?),
        Some(key) => Answer::Reply(dispatch::abort(proxy, job, key).await?),
        None => Answer::Own(commands::run(proxy, job).await?),
    })
}
