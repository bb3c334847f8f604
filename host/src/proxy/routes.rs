//! The routes of the public port. Those that the gateway does not answer itself go to `inbound`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde_json::{Value, json};

use super::headers::{REQUEST_ID, RequestId};
use super::{Proxy, inbound};
use crate::fleet::{ModelError, Pool};
use crate::net::ApiError;

/// `management` has the routes that change the fleet, already guarded by the admin key.
pub fn routes(proxy: Arc<Proxy>, management: Router) -> Router {
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        .route("/finish_session", post(finish_session))
        .route_layer(from_fn_with_state(proxy.clone(), require_client_key))
        .route("/health", get("OK"))
        .route("/liveness", get("OK"))
        .route("/readiness", get(readiness))
        .method_not_allowed_fallback(async || inbound::wrong_method())
        .merge(management.with_state(()))
        .layer(from_fn_with_state(proxy.clone(), name_reply))
        .fallback(inbound::handle)
        .with_state(proxy)
}

async fn require_client_key(
    State(proxy): State<Arc<Proxy>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    inbound::authenticate(&proxy, request.headers())?;
    Ok(next.run(request).await)
}

async fn name_reply(State(proxy): State<Arc<Proxy>>, request: Request, next: Next) -> Response {
    let id = RequestId::of(request.headers(), &proxy.settings.request_id_headers);
    let mut response = next.run(request).await;
    response.headers_mut().insert(REQUEST_ID, id.value);
    response
}

async fn readiness(State(proxy): State<Arc<Proxy>>) -> Response {
    let roster = proxy.router.fleet.roster();
    let pools: &[Pool] =
        if proxy.settings.handoff.is_some() { &[Pool::Prefill, Pool::Decode] } else { &[Pool::Regular] };
    let reason = if proxy.draining.load(Ordering::Relaxed) {
        "the gateway is shutting down".to_owned()
    } else if let Some(pool) = pools.iter().find(|&&pool| !roster.serves(pool)) {
        format!("no {} worker is healthy and has said what it serves", pool.name())
    } else if proxy.router.gate_is_closed() {
        "the policy keeps faulting, and requests are refused without it".to_owned()
    } else {
        let healthy = roster.workers.iter().filter(|worker| worker.is_healthy()).count();
        return Json(json!({"status": "ready", "healthy_workers": healthy, "total_workers": roster.workers.len()}))
            .into_response();
    };
    (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "not ready", "reason": reason}))).into_response()
}

/// Each model once, as the first engine that serves it describes it.
fn cards(proxy: &Proxy) -> Vec<Value> {
    let mut seen = HashSet::new();
    let mut cards = Vec::new();
    for worker in &proxy.router.fleet.roster().workers {
        cards.extend(worker.models().iter().filter(|model| seen.insert(model.id.clone())).map(|m| m.card.clone()));
    }
    cards
}

async fn models(State(proxy): State<Arc<Proxy>>) -> Json<Value> {
    Json(json!({"object": "list", "data": cards(&proxy)}))
}

async fn model(
    State(proxy): State<Arc<Proxy>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|cause| ApiError::bad_request("invalid_path", cause))?;
    let card = cards(&proxy).into_iter().find(|card| card["id"] == *id);
    card.map(Json).ok_or_else(|| inbound::model_error(&ModelError::Unknown, Some(&id)))
}

#[derive(serde::Deserialize)]
struct Session {
    session_id: String,
}

async fn finish_session(
    State(proxy): State<Arc<Proxy>>,
    query: Result<Query<Session>, QueryRejection>,
) -> Result<Json<Value>, ApiError> {
    let Query(Session { session_id }) =
        query.map_err(|_| ApiError::bad_request("missing_session_id", "name the session with ?session_id="))?;
    proxy.router.finish_session(&session_id);
    Ok(Json(json!({"status": "ok", "session_id": session_id})))
}
