//! The gateway's own calls to engines, such as probes and control requests. Answers are read whole.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode, header};

use super::{Failure, UpstreamSettings, tls};
use crate::fleet::Worker;

/// Room for a model list with thousands of adapters.
const MAX_ANSWER_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct EngineClient(reqwest::Client);

pub struct Answer {
    pub status: StatusCode,
    pub body: Vec<u8>,
}

impl EngineClient {
    pub fn new(settings: &UpstreamSettings) -> anyhow::Result<Self> {
        // No connection is kept: a probe should show that a new one can be made.
        let builder = tls::direct_client((*settings.tls).clone()).pool_max_idle_per_host(0);
        Ok(Self(builder.connect_timeout(settings.connect_timeout).build()?))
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
        let mut request = self.0.request(method.clone(), format!("{}{target}", worker.engine.base)).timeout(timeout);
        if let Some(authorization) = worker.authorization() {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if method != Method::GET {
            request = request.header(header::CONTENT_TYPE, "application/json");
            request = request.header(header::CONTENT_LENGTH, body.len()).body(body);
        }
        let mut response = request.send().await?;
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
