//! Lets web pages call the gateway: by the operator's list of origins, or else by the engines' own rules.

use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::extract::Request;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, Response, StatusCode};
use lru::LruCache;
use parking_lot::Mutex;
use pointsman_core::cluster::Cluster;
use tokio::time::Instant;
use tower::{Layer, ServiceExt};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::headers::REQUEST_ID;
use crate::net::EngineClient;

/// What an engine allows is remembered for this long, for so many origins.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const MAX_ORIGINS: NonZeroUsize = NonZeroUsize::new(256).expect("it is above zero");
const MAX_ORIGIN_BYTES: usize = 512;
/// An engine's rules are the same on all its routes, and every engine has this one.
const ASKED_ROUTE: &str = "/v1/models";

pub enum Cors {
    Listed(Box<CorsLayer>),
    AsEngines { client: EngineClient, by_origin: Mutex<LruCache<HeaderValue, Allowance>> },
}

/// The headers with which an engine has answered one origin's preflight.
#[derive(Clone)]
pub struct Allowance {
    asked: Instant,
    headers: HeaderMap,
}

fn is_cors(name: &HeaderName) -> bool {
    name.as_str().starts_with("access-control-")
}

fn only(headers: &HeaderMap, is_wanted: impl Fn(&HeaderName) -> bool) -> HeaderMap {
    headers.iter().filter(|(name, _)| is_wanted(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
}

impl Cors {
    pub fn new(origins: &[String], client: EngineClient) -> anyhow::Result<Self> {
        let allowed = match origins {
            [] => return Ok(Self::AsEngines { client, by_origin: Mutex::new(LruCache::sparse(MAX_ORIGINS)) }),
            [any] if any == "*" => AllowOrigin::any(),
            origins => {
                AllowOrigin::list(origins.iter().map(|typed| origin(typed)).collect::<anyhow::Result<Vec<_>>>()?)
            }
        };
        let layer = CorsLayer::new()
            .allow_origin(allowed)
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers([REQUEST_ID, header::RETRY_AFTER])
            .max_age(Duration::from_secs(600));
        Ok(Self::Listed(Box::new(layer)))
    }

    /// For a request that has an `Origin`.
    pub(super) async fn serve<F, B: Default>(
        &self,
        cluster: &Cluster,
        request: Request,
        inner: impl Fn(Request) -> F,
    ) -> Response<B>
    where
        F: Future<Output = Response<B>>,
    {
        let (client, by_origin) = match self {
            Self::AsEngines { client, by_origin } => (client, by_origin),
            Self::Listed(layer) => {
                let without_the_engines = tower::service_fn(|request| async {
                    let mut response = inner(request).await;
                    *response.headers_mut() = only(response.headers(), |name| !is_cors(name));
                    Ok::<_, Infallible>(response)
                });
                let Ok(response) = layer.layer(without_the_engines).oneshot(request).await;
                return response;
            }
        };

        let mut question = only(request.headers(), |name| is_cors(name) || name == header::ORIGIN);
        if request.method() == Method::OPTIONS && question.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD) {
            // A browser sends no key with a preflight, so it cannot be served as other requests are.
            let (status, headers) =
                ask(client, cluster, question).await.unwrap_or((StatusCode::SERVICE_UNAVAILABLE, HeaderMap::new()));
            let mut response = Response::default();
            *response.status_mut() = status;
            *response.headers_mut() = headers;
            return response;
        }

        let mut response = inner(request).await;
        let origin = question.get(header::ORIGIN).filter(|origin| origin.len() <= MAX_ORIGIN_BYTES);
        // A copy, since a header's bytes would keep the connection's whole buffer alive.
        let origin = origin.and_then(|origin| HeaderValue::from_bytes(origin.as_bytes()).ok());
        let Some(origin) = origin else { return response };
        if response.headers().keys().any(is_cors) {
            return response;
        }

        // The gateway may have made this answer itself, so it adds what an engine would have.
        let known = by_origin.lock().get(&origin).cloned();
        let allowance = match known {
            Some(Allowance { asked, headers }) if asked.elapsed() < REMEMBERED_FOR => headers,
            stale => {
                question.insert(header::ACCESS_CONTROL_REQUEST_METHOD, HeaderValue::from_static("GET"));
                let Some((_, answer)) = ask(client, cluster, question).await else {
                    response.headers_mut().extend(stale.map(|stale| stale.headers).unwrap_or_default());
                    return response;
                };
                let kept =
                    [header::ACCESS_CONTROL_ALLOW_ORIGIN, header::ACCESS_CONTROL_ALLOW_CREDENTIALS, header::VARY];
                let allowance = only(&answer, |name| kept.contains(name));
                by_origin.lock().put(origin, Allowance { asked: Instant::now(), headers: allowance.clone() });
                allowance
            }
        };
        response.headers_mut().extend(allowance);
        response
    }
}

/// An engine's answer to a preflight, without its body.
async fn ask(client: &EngineClient, cluster: &Cluster, question: HeaderMap) -> Option<(StatusCode, HeaderMap)> {
    let worker = cluster.fleet().snapshot().workers.iter().find(|worker| worker.is_healthy())?.clone();
    let (status, headers) = client.preflight(&worker, ASKED_ROUTE, question).await.ok()?;
    Some((status, only(&headers, |name| is_cors(name) || name == header::VARY)))
}

/// An origin as a browser writes it, however it was typed.
fn origin(typed: &str) -> anyhow::Result<HeaderValue> {
    let expected = "expected origins such as https://chat.example, or `*` alone";
    let url = url::Url::parse(typed.trim()).context(expected)?;
    ensure!(url.has_host() && matches!(url.path(), "" | "/") && !typed.contains('*'), expected);
    Ok(url[..url::Position::AfterPort].parse()?)
}
