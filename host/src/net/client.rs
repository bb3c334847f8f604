//! The gateway's own calls to engines, such as probes and control requests. Answers are read whole.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode, header};
use reqwest::RequestBuilder;

use super::{Failure, UpstreamSettings, tls};
use crate::fleet::Worker;

/// Room for a model list with thousands of adapters.
const MAX_ANSWER_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct EngineClient {
    /// Keeps no connection: a probe should show that a new one can be made.
    fresh: reqwest::Client,
    /// Keeps one for each engine, for what is asked every second.
    lasting: reqwest::Client,
}

pub struct Answer {
    pub status: StatusCode,
    pub body: Vec<u8>,
}

impl EngineClient {
    pub fn new(settings: &UpstreamSettings) -> anyhow::Result<Self> {
        let keeping = |connections| {
            let builder = tls::direct_client((*settings.tls).clone()).connect_timeout(settings.connect_timeout);
            builder.pool_max_idle_per_host(connections).pool_idle_timeout(settings.idle_connection_timeout).build()
        };
        Ok(Self { fresh: keeping(0)?, lasting: keeping(1)? })
    }

    /// `target` is a path, with its query if any. A body is sent as JSON.
    pub async fn call(
        &self,
        worker: &Worker,
        method: Method,
        target: &str,
        body: Bytes,
        timeout: Duration,
    ) -> Result<Answer, Failure> {
        let mut request = self.fresh.request(method.clone(), format!("{}{target}", worker.engine.base));
        if method != Method::GET {
            request = request.header(header::CONTENT_TYPE, "application/json");
            request = request.header(header::CONTENT_LENGTH, body.len()).body(body);
        }
        Self::send(request, worker, timeout).await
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
        Self::send(client.get(format!("{}{target}", worker.engine.base)), worker, timeout).await
    }

    async fn send(mut request: RequestBuilder, worker: &Worker, timeout: Duration) -> Result<Answer, Failure> {
        if let Some(authorization) = worker.authorization() {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let mut response = request.timeout(timeout).send().await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if body.len() + chunk.len() > MAX_ANSWER_BYTES {
                return Err(Failure::Broken(format!("its answer is over {MAX_ANSWER_BYTES} bytes")));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Answer { status: response.status(), body })
    }
}
