//! Takes a request that is meant for an engine from either front door, and answers it or says where it is to go.

use std::pin::pin;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use http::request::Parts;
use http::{Method, StatusCode};
use hyper::upgrade::OnUpgrade;
use pointsman_core::fleet::Subset;
use pointsman_protocol::paths::PathKind;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::stored::STREAM_LOOKUP_ROUTE;
use pointsman_protocol::{engines, paths};

use super::delegated::{self, Delegated};
use super::headers::{REQUEST_ID, RequestId, strip_hop_by_hop};
use super::leg::Reply;
use super::state::Proxy;
use super::{body, commands, dispatch, redaction, refusal, relay, stream, stream_lookup, websocket};
use crate::net::{ApiError, discard, remove_offered_keys};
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
    /// Set if the proxy in front is to send the request on. That proxy then adds the response's headers to the worker's reply.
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
    /// A response that the gateway has made, as from the answers of several engines.
    Own(Response),
    Stream(Box<Job>),
    Placed(Box<Job>, Target),
}

pub async fn handle(proxy: Arc<Proxy>, route: Route, request: Request, sender: Sender) -> Response<Outcome> {
    let (mut head, incoming) = request.into_parts();
    let id = RequestId::of(&head.headers, &proxy.settings.request_id_headers);
    let mut exchange = Exchange::begin(proxy.pipeline.clone(), &head.method, route, id.text.clone(), &mut head.headers);
    let uri = head.uri.clone();
    let upgrade = head.extensions.remove::<OnUpgrade>();

    let answer = async {
        let mut job = take_in(&proxy, &mut exchange, &id, route, &mut head, incoming, &sender).await?;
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
        let reply = match sender {
            Sender::Gateway if route.generates() && job.request.prompt.streamed() => {
                return Ok(Answer::Stream(Box::new(job)));
            }
            Sender::Gateway => dispatch::run(&proxy, &mut exchange, &mut job).await,
            Sender::ProxyInFront { .. } => match Box::pin(delegated::choose(&proxy, &mut exchange, &mut job)).await {
                Ok(target) => return Ok(Answer::Placed(Box::new(job), target)),
                Err(failure) => dispatch::answer(*failure),
            },
        };
        match reply {
            Ok(reply) if job.is_websocket && websocket::is_declined(reply.head.status) => Err(websocket::not_taken()),
            Ok(reply) => Ok(Answer::Reply(reply)),
            Err(error) => Ok(Answer::Own(refusal::respond(&mut exchange, error, Some(&job.request), uri.path()))),
        }
    };
    let answer = proxy.pipeline.unless_aborted(pin!(answer)).await;

    let mut response = match (answer, upgrade) {
        (Ok(Answer::Reply(reply)), Some(client)) if reply.head.status == StatusCode::SWITCHING_PROTOCOLS => {
            websocket::join(client, reply, exchange).map(Outcome::answered)
        }
        (Ok(Answer::Reply(reply)), _) => {
            relay::respond(reply, exchange, proxy.settings.idle_timeout).map(Outcome::answered)
        }
        (Ok(Answer::Stream(job)), _) => Box::pin(stream::serve(proxy, exchange, job)).await.map(Outcome::answered),
        (Ok(Answer::Own(response)), _) => {
            if !exchange.is_answered() {
                exchange.answered(response.status());
            }
            response.map(Outcome::answered)
        }
        (Ok(Answer::Placed(job, target)), _) => {
            let mut response = Response::new(Outcome::default());
            exchange.add_reply_headers(response.headers_mut());
            response.body_mut().delegated = Some(Delegated::new(proxy, *job, exchange, target));
            response
        }
        (Err(error), _) => refusal::respond(&mut exchange, error, None, uri.path()).map(Outcome::answered),
    };
    response.headers_mut().insert(REQUEST_ID, id.value);
    response
}

async fn take_in(
    proxy: &Proxy,
    exchange: &mut Exchange,
    id: &RequestId,
    route: Route,
    head: &mut Parts,
    incoming: Body,
    sender: &Sender,
) -> Result<Job, ApiError> {
    let access = &proxy.settings.access;
    let has_connection = matches!(sender, Sender::Gateway);
    let is_websocket = head.method == Method::GET && websocket::is_asked_for(&head.headers);
    let mut admit = || {
        access.authenticate(&head.headers)?;
        exchange.identify(&mut head.headers);
        let kind = match is_websocket {
            true if paths::canonical(head.uri.path()) == paths::REALTIME => PathKind::WebSocket,
            true => return Err(websocket::not_taken()),
            false => access.permit(head, route)?,
        };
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
        remove_offered_keys(&mut head.headers);
    }
    // Engines take this header as their own id, which must not repeat as a session's does.
    let upstream_id = if id.is_ours { id.value.clone() } else { RequestId::fresh().value };
    exchange.prepare(head, body, kind, upstream_id).await
}

/// For a request that no one engine can answer.
async fn ask_several(proxy: &Proxy, job: &Job) -> Result<Answer, ApiError> {
    if !job.is_command {
        return Ok(Answer::Own(stream_lookup::look_up(proxy, job).await?));
    }
    Ok(match engines::control(job.request.uri.path()).aborts {
        Some(abort) => Answer::Reply(dispatch::abort(proxy, job, abort).await?),
        None => Answer::Own(commands::run(proxy, job).await?),
    })
}
