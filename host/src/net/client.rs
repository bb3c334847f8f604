//! The gateway's own calls to engines, such as probes and control requests. Answers are read whole.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use pointsman_core::fleet::Worker;
use reqwest::RequestBuilder;

use super::body::{ReadError, read_answer};
use super::failure::Failure;
use super::keys::WorkerKeys;
use super::tls;
use super::upstream::UpstreamSettings;

/// Room for a model list with thousands of adapters.
const MAX_ANSWER_BYTES: usize = 16 << 20;
const PREFLIGHT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct EngineClient {
    /// Keeps no connection: a probe should show that a new one can be made.
    fresh: reqwest::Client,
    /// Keeps one for each engine, for what is asked every second.
    lasting: reqwest::Client,
    keys: Arc<WorkerKeys>,
}

pub struct Answer {
    pub status: StatusCode,
    pub content_type: Option<HeaderValue>,
    pub body: Vec<u8>,
}

/// A request that controls an engine.
pub struct Command {
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub timeout: Duration,
    /// The command came with the gateway's admin key, and so may use the engine's.
    pub is_operators: bool,
}

impl Command {
    pub fn from_operator(json: Bytes, timeout: Duration) -> Self {
        let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))]);
        Self { method: Method::POST, headers, body: json, timeout, is_operators: true }
    }
}

impl EngineClient {
    pub fn new(settings: &UpstreamSettings, keys: Arc<WorkerKeys>) -> anyhow::Result<Self> {
        let keeping = |connections| {
            let builder = tls::direct_client((*settings.tls).clone()).connect_timeout(settings.connect_timeout);
            builder.pool_max_idle_per_host(connections).pool_idle_timeout(settings.idle_connection_timeout).build()
        };
        Ok(Self { fresh: keeping(0)?, lasting: keeping(1)?, keys })
    }

    /// `target` is a path with its query if any. This alone uses the engine's admin key. No connection is kept, so
    /// none can turn out to be closed, and the command never needs to be sent twice.
    pub async fn control(&self, worker: &Worker, target: &str, command: &Command) -> Result<Answer, Failure> {
        let post = |key: Option<HeaderValue>| {
            let mut headers = command.headers.clone();
            headers.remove(header::HOST);
            headers.remove(header::ACCEPT_ENCODING);
            headers.insert(header::CONTENT_LENGTH, command.body.len().into());
            if let Some(key) = key {
                headers.insert(header::AUTHORIZATION, key);
            }
            let request = self.fresh.request(command.method.clone(), format!("{}{target}", worker.engine.base));
            Self::send(request.headers(headers).body(command.body.clone()), None, command.timeout)
        };
        if command.is_operators
            && let Some(admin_key) = self.keys.for_control(worker)
        {
            let answer = post(Some(admin_key)).await?;
            // An engine's admin key opens only its admin routes.
            if answer.status != StatusCode::UNAUTHORIZED {
                return Ok(answer);
            }
        }
        post(self.keys.for_inference(worker)).await
    }

    /// Asks as a browser does before a call from another origin, and so with no key.
    pub async fn preflight(
        &self,
        worker: &Worker,
        path: &str,
        headers: HeaderMap,
    ) -> Result<(StatusCode, HeaderMap), Failure> {
        let request = self.fresh.request(Method::OPTIONS, format!("{}{path}", worker.engine.base));
        let answer = request.headers(headers).timeout(PREFLIGHT_TIMEOUT).send().await?;
        Ok((answer.status(), answer.headers().clone()))
    }

    /// With `keep_alive`, the connection is left open for the next such call.
    pub async fn get(
        &self,
        worker: &Worker,
        target: &str,
        timeout: Duration,
        keep_alive: bool,
    ) -> Result<Answer, Failure> {
        let client = if keep_alive { &self.lasting } else { &self.fresh };
        Self::send(client.get(format!("{}{target}", worker.engine.base)), self.keys.for_inference(worker), timeout)
            .await
    }

    async fn send(mut request: RequestBuilder, key: Option<HeaderValue>, timeout: Duration) -> Result<Answer, Failure> {
        if let Some(key) = key {
            request = request.header(header::AUTHORIZATION, key);
        }
        let response = request.timeout(timeout).send().await?;
        let status = response.status();
        let content_type = response.headers().get(header::CONTENT_TYPE).cloned();
        match read_answer(response, MAX_ANSWER_BYTES).await {
            Ok(body) => Ok(Answer { status, content_type, body }),
            Err(ReadError::TooLarge) => Err(Failure::Broken(format!("its answer is over {MAX_ANSWER_BYTES} bytes"))),
            Err(ReadError::Broken(cause)) => Err(cause.into()),
        }
    }
}
