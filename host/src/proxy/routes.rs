//! The routes of the public port. Those that the gateway does not answer itself go to `inbound`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode, header};
use pointsman_protocol::prompt::Route;
use serde_json::{Value, json};
use tower::ServiceExt;

use super::access::wrong_method;
use super::cors::Cors;
use super::headers::{REQUEST_ID, RequestId};
use super::inbound::{self, Outcome, Sender};
use super::models;
use super::state::Proxy;
use crate::net::ApiError;
use crate::pipeline::submits;

/// `management` has the routes that change the fleet, already guarded by the admin key.
pub fn service(proxy: Arc<Proxy>, cors: Cors, management: Router) -> Service {
    let own = routes(proxy.clone(), management);
    let own_paths = own.clone().route_layer(from_fn(async |_: Request, _: Next| StatusCode::OK));
    Service { proxy, own, own_paths, cors: Arc::new(cors) }
}

#[derive(Clone)]
pub struct Service {
    proxy: Arc<Proxy>,
    own: Router,
    /// Answers 200 for a path of `own`, and runs no handler. axum has no other way to be asked for its paths.
    own_paths: Router,
    cors: Arc<Cors>,
}

impl Service {
    /// For the public port.
    pub fn call(&self, request: Request) -> impl Future<Output = Response> + Send + use<> {
        self.serve(request, Sender::Gateway).map(|response| response.map(|outcome| outcome.body))
    }

    /// The future has several kilobytes. Boxed, it is not copied from layer to layer, and an idle connection has none.
    pub fn serve(&self, request: Request, sender: Sender) -> BoxFuture<'static, Response<Outcome>> {
        if !request.headers().contains_key(header::ORIGIN) {
            return self.route(request, sender);
        }
        let service = self.clone();
        Box::pin(async move {
            let route = |request| service.route(request, sender.clone());
            service.cors.serve(service.proxy.pipeline.cluster(), request, route).await
        })
    }

    /// Inference goes past axum's router, whose layers would cost a short request several microseconds.
    fn route(&self, request: Request, sender: Sender) -> BoxFuture<'static, Response<Outcome>> {
        match Route::of(request.uri().path()) {
            route if route != Route::Other && submits(request.method()) => {
                Box::pin(inbound::handle(self.proxy.clone(), route, request, sender))
            }
            _ => Box::pin(self.clone().route_other(request, sender)),
        }
    }

    async fn route_other(self, request: Request, sender: Sender) -> Response<Outcome> {
        let mut question = Request::new(Body::empty());
        *question.uri_mut() = request.uri().clone();
        let is_own = self.own_paths.oneshot(question).await.is_ok_and(|answer| answer.status().is_success());
        if is_own {
            self.own.oneshot(request).await.into_response().map(Outcome::answered)
        } else {
            inbound::handle(self.proxy, Route::Other, request, sender).await
        }
    }
}

fn routes(proxy: Arc<Proxy>, management: Router) -> Router {
    Router::new()
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::one))
        .route("/finish_session", post(finish_session))
        .route_layer(from_fn_with_state(proxy.clone(), require_client_key))
        .route("/health", get("OK"))
        .route("/liveness", get("OK"))
        .route("/readiness", get(readiness))
        .method_not_allowed_fallback(async || wrong_method())
        .merge(management.with_state(()))
        .layer(from_fn_with_state(proxy.clone(), name_reply))
        .with_state(proxy)
}

async fn require_client_key(
    State(proxy): State<Arc<Proxy>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    proxy.settings.access.authenticate(request.headers())?;
    Ok(next.run(request).await)
}

async fn name_reply(State(proxy): State<Arc<Proxy>>, request: Request, next: Next) -> Response {
    let id = RequestId::of(request.headers(), &proxy.settings.request_id_headers);
    let mut response = next.run(request).await;
    response.headers_mut().insert(REQUEST_ID, id.value);
    response
}

async fn readiness(State(proxy): State<Arc<Proxy>>) -> Response {
    if let Some(reason) = proxy.pipeline.unreadiness() {
        return (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "not ready", "reason": reason})))
            .into_response();
    }
    let workers = &proxy.pipeline.cluster().fleet().snapshot().workers;
    let healthy = workers.iter().filter(|worker| worker.is_healthy()).count();
    Json(json!({"status": "ready", "healthy_workers": healthy, "total_workers": workers.len()})).into_response()
}

#[derive(serde::Deserialize)]
struct Session {
    session_id: String,
}

async fn finish_session(
    State(proxy): State<Arc<Proxy>>,
    query: Result<Query<Session>, QueryRejection>,
    mut headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let Query(Session { session_id }) =
        query.map_err(|_| ApiError::bad_request("missing_session_id", "name the session with ?session_id="))?;
    let caller = proxy.settings.access.tenants.identify(&mut headers).caller;
    proxy.pipeline.cluster().finish_session(&caller, &session_id);
    Ok(Json(json!({"status": "ok", "session_id": session_id})))
}
