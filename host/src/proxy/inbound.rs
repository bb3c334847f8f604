//! Takes in a request that is meant for an engine: checks it, admits it, reads it and finds its model.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, header};
use memchr::memmem;

use super::control::{PathKind, classify};
use super::dispatch::{self, Job};
use super::headers::{REQUEST_ID, RequestId, strip_hop_by_hop};
use super::relay::Exchange;
use super::{Proxy, body};
use crate::fleet::ModelError;
use crate::net::{ApiError, discard};
use crate::prompt::{Prompt, Route};
use crate::text::clip;

/// A larger body is scanned and hashed on a thread of its own. This size takes about a millisecond.
const MAX_INLINE_BYTES: usize = 4 << 20;

pub async fn handle(State(proxy): State<Arc<Proxy>>, request: Request) -> Response {
    let id = RequestId::of(request.headers(), &proxy.settings.request_id_headers);
    let route = if submits(request.method()) { Route::of(request.uri().path()) } else { Route::Other };
    let mut exchange = Exchange::begin(proxy.clone(), route, id.text.clone());
    let answer = async { dispatch::run(&proxy, &take_in(&proxy, &mut exchange, &id, route, request).await?).await };
    let mut response = match answer.await {
        Ok(reply) => reply.relay(exchange),
        Err(error) => {
            exchange.status = Some(error.status);
            error.into_response()
        }
    };
    response.headers_mut().insert(REQUEST_ID, id.value);
    response
}

/// SGLang takes its native routes by PUT too.
fn submits(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT)
}

pub fn wrong_method() -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this route does not take that method")
}

pub fn authenticate(proxy: &Proxy, headers: &HeaderMap) -> Result<(), ApiError> {
    let keys = &proxy.settings.client_keys;
    if keys.is_empty() || keys.admit(headers) {
        return Ok(());
    }
    let message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

fn permit(proxy: &Proxy, head: &Parts, route: Route) -> Result<PathKind, ApiError> {
    authenticate(proxy, &head.headers)?;
    // One would echo the workers' key, the other open a tunnel.
    if matches!(head.method, Method::TRACE | Method::CONNECT) {
        return Err(wrong_method());
    }
    let kind = if route == Route::Other { classify(head.uri.path(), !head.method.is_safe()) } else { PathKind::Use };
    match kind {
        PathKind::Ambiguous => {
            Err(ApiError::bad_request("invalid_path", "the path has dot segments or control characters"))
        }
        PathKind::Control if !proxy.settings.allow_engine_control => Err(ApiError::new(
            StatusCode::FORBIDDEN,
            "engine_control_refused",
            "this route controls an engine or the gateway. Use the admin port, or start the gateway with \
             --allow-engine-control",
        )),
        _ => Ok(kind),
    }
}

async fn take_in(
    proxy: &Arc<Proxy>,
    exchange: &mut Exchange,
    id: &RequestId,
    route: Route,
    request: Request<Body>,
) -> Result<Job, ApiError> {
    let (mut head, incoming) = request.into_parts();
    let tracer = proxy.settings.tracer.as_ref();
    exchange.span = tracer.map(|tracer| tracer.request(&head.method, route, &id.text, &mut head.headers));
    let admitted = async { Ok((permit(proxy, &head, route)?, proxy.admission.admit().await?)) };
    let kind = match admitted.await {
        Ok((kind, permit)) => {
            exchange.permit = Some(permit);
            kind
        }
        Err(refusal) => {
            discard(incoming);
            return Err(refusal);
        }
    };
    let (body, buffered) = body::read(proxy, incoming).await?;

    strip_hop_by_hop(&mut head.headers);
    if !proxy.settings.client_keys.is_empty() {
        // That key opens the gateway, and is no business of a worker's.
        head.headers.remove(header::AUTHORIZATION);
        head.headers.remove("x-api-key");
    }
    let is_large = body.len() > MAX_INLINE_BYTES;
    let scanned = body.clone();
    let mut prompt = match off_thread_if(is_large, move || Prompt::parse(route, scanned)).await? {
        Ok(prompt) => prompt,
        Err(_) if route == Route::Other || head.headers.contains_key(header::CONTENT_ENCODING) => Prompt::empty(),
        Err(cause) => return Err(ApiError::bad_request("invalid_json", cause)),
    };
    let named = prompt.model().map(Into::into).or_else(|| model_outside_json(&head, &body));
    let model = find_model(proxy, named.as_deref(), route).await?;
    if proxy.settings.tokenizers.is_on() {
        // Boxed, so that a request's future is no larger without a tokenizer.
        Box::pin(proxy.settings.tokenizers.apply(route, &model, &mut prompt)).await;
    }

    // Engines take this header as their own id, which must not repeat as a session's does.
    let upstream_id = if id.is_ours { id.value.clone() } else { RequestId::fresh().value };
    let (router, id, bytes) = (proxy.router.clone(), id.text.clone(), body.len());
    let (method, uri, headers) = (head.method, head.uri, head.headers);
    let request = off_thread_if(is_large, move || router.prepare(id, uri, headers, model, prompt, bytes)).await?;
    let recorder = proxy.settings.recorder.as_ref().filter(|_| route != Route::Other);
    exchange.recording = recorder.map(|recorder| recorder.begin(&request));
    let is_routed = route != Route::Other || (submits(&method) && kind == PathKind::Use);
    Ok(Job { request, method, route, body, upstream_id, is_routed, _buffered: buffered })
}

async fn off_thread_if<T: Send + 'static>(off: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    if !off {
        return Ok(work());
    }
    let lost = |cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause);
    tokio::task::spawn_blocking(work).await.map_err(lost)
}

/// The `model` of a query, or of a form such as an audio upload.
fn model_outside_json<'a>(head: &'a Parts, body: &'a Bytes) -> Option<std::borrow::Cow<'a, str>> {
    let in_form = || {
        head.headers.get(header::CONTENT_TYPE).filter(|kind| kind.as_bytes().starts_with(b"multipart/form-data"))?;
        let field = &body[memmem::find(body, b"; name=\"model\"")?..];
        let value = &field[memmem::find(field, b"\r\n\r\n")? + 4..];
        std::str::from_utf8(&value[..memmem::find(value, b"\r\n")?]).ok().map(Into::into)
    };
    let mut query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    query.find(|(name, _)| name == "model").map(|(_, model)| model).or_else(in_form)
}

async fn find_model(proxy: &Proxy, named: Option<&str>, route: Route) -> Result<Arc<str>, ApiError> {
    let look = || proxy.router.fleet.roster().model(named);
    let found = match look() {
        Err(ModelError::Unknown) => {
            Box::pin(proxy.probes.refresh_models()).await;
            look()
        }
        // A route such as /version has no place for a model, and any engine can answer it.
        Err(ModelError::Ambiguous) if route == Route::Other => {
            let roster = proxy.router.fleet.roster();
            let mut healthy = roster.workers.iter().filter(|worker| worker.is_healthy());
            healthy.find_map(|worker| worker.base_model()).ok_or(ModelError::NoneKnown)
        }
        other => other,
    };
    found.map_err(|error| model_error(&error, named))
}

pub fn model_error(error: &ModelError, named: Option<&str>) -> ApiError {
    match error {
        ModelError::NoneKnown => ApiError::unavailable("no_healthy_worker", "no worker is ready"),
        ModelError::Unknown => {
            let name = clip(named.unwrap_or_default(), 200);
            let message = format!("no worker serves the model {name:?}; GET /v1/models lists those that are served");
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
        }
        ModelError::Ambiguous => {
            ApiError::bad_request("model_required", "the fleet serves several models; name one in the `model` field")
        }
    }
}
