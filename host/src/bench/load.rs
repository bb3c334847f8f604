//! Prompts, and a client that sends them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use futures_util::future::try_join_all;
use serde_json::json;

use super::workers::{EVENT, MODEL, Stream};
use crate::net::tls;

const WORDS: [&str; 12] =
    ["a", "train", "waits", "at", "the", "signal", "until", "points", "are", "réglés", "\"clear\"", "ahead.\n"];
const COUNTER: &str = "############";

/// Chat bodies whose first half is one of 16 shared prompts, and whose second half is new each time.
pub struct Prompts {
    templates: Vec<(Vec<u8>, usize)>,
    sent: Cell<usize>,
}

impl Prompts {
    pub fn new(bytes: usize, stream: Option<Stream>) -> Self {
        let mut rng = fastrand::Rng::with_seed(bytes as u64);
        let mut half = || {
            let mut text = String::new();
            while text.len() < bytes / 2 {
                text.extend([WORDS[rng.usize(..WORDS.len())], " "]);
            }
            text
        };
        let template = |_| {
            let mut body = stream.map_or_else(|| json!({}), |stream| json!(stream));
            body["model"] = MODEL.into();
            body["messages"] = json!([{"role": "user", "content": half() + COUNTER + &half()}]);
            body["stream"] = stream.is_some().into();
            let body = body.to_string();
            let counter_at = body.find(COUNTER).unwrap_or_default();
            (body.into_bytes(), counter_at)
        };
        Self { templates: (0..16).map(template).collect(), sent: Cell::new(0) }
    }

    pub fn next(&self) -> Bytes {
        let number = self.sent.replace(self.sent.get() + 1);
        let (mut body, at) = self.templates[number % self.templates.len()].clone();
        body[at..at + COUNTER.len()].copy_from_slice(format!("{number:012}").as_bytes());
        body.into()
    }
}

pub struct Client {
    http: reqwest::Client,
    base: String,
    /// Sent with each chat.
    pub key: Option<&'static str>,
}

impl Client {
    pub fn new(address: &str) -> anyhow::Result<Self> {
        let http = tls::direct_client(tls::client(&[] as &[&str])?).timeout(Duration::from_secs(120)).build()?;
        Ok(Self { http, base: format!("http://{address}"), key: None })
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<String> {
        Ok(self.http.get(format!("{}{path}", self.base)).send().await?.error_for_status()?.text().await?)
    }

    pub async fn post(&self, path: &str, body: &serde_json::Value) -> anyhow::Result<Bytes> {
        Ok(self.http.post(format!("{}{path}", self.base)).json(body).send().await?.error_for_status()?.bytes().await?)
    }

    pub async fn open(&self, prompts: &Prompts) -> anyhow::Result<reqwest::Response> {
        self.send(prompts.next(), http::HeaderMap::new()).await
    }

    pub async fn send(&self, body: Bytes, headers: http::HeaderMap) -> anyhow::Result<reqwest::Response> {
        let mut request = self.http.post(format!("{}/v1/chat/completions", self.base)).headers(headers).body(body);
        if let Some(key) = self.key {
            request = request.bearer_auth(key);
        }
        Ok(request.header("content-type", "application/json").send().await?.error_for_status()?)
    }

    pub async fn chat(&self, prompts: &Prompts) -> anyhow::Result<Bytes> {
        Ok(self.open(prompts).await?.bytes().await?)
    }

    /// Keeps `connections` busy for a time, and returns how many requests were served.
    pub async fn saturate(&self, prompts: &Prompts, connections: usize, time: Duration) -> anyhow::Result<f64> {
        let began = Instant::now();
        let served = Cell::new(0.0);
        let connection = async |_| {
            while began.elapsed() < time {
                self.chat(prompts).await?;
                served.set(served.get() + 1.0);
            }
            anyhow::Ok(())
        };
        try_join_all((0..connections).map(connection)).await?;
        Ok(served.get())
    }
}

/// Reads a stream to its end, fails unless it is whole, and returns its longest pause in milliseconds.
pub async fn read_stream(mut response: reqwest::Response, stream: Stream) -> anyhow::Result<f64> {
    let mut bytes = 0;
    let mut last = Instant::now();
    let mut longest = Duration::ZERO;
    while let Some(chunk) = response.chunk().await? {
        bytes += chunk.len();
        longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
    }
    ensure!(bytes == stream.chunks * EVENT.len(), "a stream did not arrive whole");
    Ok(longest.as_secs_f64() * 1e3)
}
