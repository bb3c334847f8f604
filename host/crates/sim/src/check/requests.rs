//! The made-up requests of a check. They go through the gateway's own parser.

use std::collections::HashMap;
use std::sync::Arc;

use http::{HeaderMap, Uri};
use serde_json::{Value, json};

use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::ServedModel;
use pointsman_core::request::tenants::{Caller, Tenant};
use pointsman_core::request::{Request, RequestParts};
use pointsman_protocol::prompt::{Prompt, Route};

pub const MODEL: &str = "check-model";
const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
/// A long context, as the largest models take.
const HUGE_TOKENS: usize = 1 << 20;

pub struct Kind {
    /// Completes "it faulted on ...".
    pub name: &'static str,
    path: &'static str,
    headers: &'static [&'static str],
    /// The body for a number that makes the prompt differ from others.
    body: fn(u32) -> Value,
}

fn chat(content: impl Into<Value>) -> Value {
    json!({"model": MODEL, "stream": true, "messages": [{"role": "user", "content": content.into()}]})
}

fn question(number: u32) -> String {
    format!("Question {number}. {}", "Where does this line lead? ".repeat(1 + number as usize % 40))
}

fn token_ids(number: u32, count: usize) -> Value {
    json!({"model": MODEL, "prompt": (number..).take(count).map(|id| id % 150_000).collect::<Vec<_>>()})
}

pub const KINDS: &[Kind] = &[
    Kind { name: "a chat with no session or user", path: CHAT, headers: &[], body: |n| chat(question(n)) },
    Kind { name: "a chat in a session", path: CHAT, headers: &["x-session-id"], body: |n| chat(question(n)) },
    Kind {
        name: "a completion with a tenant, a user and metadata",
        path: COMPLETIONS,
        headers: &["x-tenant-id", "x-user-id"],
        body: |n| json!({"model": MODEL, "prompt": question(n), "user": "ann", "metadata": {"priority": n % 3}}),
    },
    Kind { name: "a prompt of tokens only", path: COMPLETIONS, headers: &[], body: |n| token_ids(n, 300) },
    Kind {
        name: "multi-byte text",
        path: CHAT,
        headers: &[],
        body: |n| chat(format!("{n}{}", "é転轍手🚂\0مرحبا".repeat(1 + n as usize % 120))),
    },
    Kind {
        name: "a batch of embeddings",
        path: "/v1/embeddings",
        headers: &[],
        body: |n| json!({"model": MODEL, "input": [question(n), "b"]}),
    },
    Kind { name: "a request with no prompt and no key", path: "/generate", headers: &[], body: |_| json!({}) },
    Kind {
        name: "an image with no text",
        path: CHAT,
        headers: &[],
        body: |_| chat(json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])),
    },
    Kind { name: "a prompt of 4 MiB", path: CHAT, headers: &[], body: |_| chat("rail".repeat(HUGE_TOKENS)) },
    Kind { name: "a prompt of a million tokens", path: COMPLETIONS, headers: &[], body: |n| token_ids(n, HUGE_TOKENS) },
];

/// The kinds with prompts that differ, so that a policy that hashes them can spread them.
pub const EVERYDAY_KINDS: &[Kind] = KINDS.split_at(6).0;
/// These kinds are made once, since making one takes longer than most policies take for a whole fleet.
const HUGE_KINDS: &[Kind] = KINDS.split_at(8).1;

pub struct Requests {
    headers: HeaderMap,
    /// The requests of the huge kinds, by the kind's name.
    huge: HashMap<&'static str, Arc<Request>>,
}

impl Requests {
    pub fn new(headers: HeaderMap) -> Self {
        Self { headers, huge: HashMap::new() }
    }

    pub fn make(&mut self, cluster: &Cluster, kind: &Kind, number: usize) -> anyhow::Result<Arc<Request>> {
        if let Some(known) = self.huge.get(kind.name) {
            return Ok(known.clone());
        }
        let request = Arc::new(cluster.prepare(kind.request(number as u32, &self.headers)?));
        if HUGE_KINDS.iter().any(|huge| huge.name == kind.name) {
            self.huge.insert(kind.name, request.clone());
        }
        Ok(request)
    }
}

impl Kind {
    fn request(&self, number: u32, given: &HeaderMap) -> anyhow::Result<RequestParts> {
        let mut headers = given.clone();
        for &name in self.headers {
            // Keys come back for a while and then give way to new ones, as they do in service.
            headers.entry(name).or_insert(format!("key-{}-{}", number / 1000, number % 23).parse()?);
        }
        let body = (self.body)(number).to_string();
        let body_bytes = body.len();
        let prompt = Prompt::parse(Route::of(self.path), body.into())?;
        let tenant = headers.get("x-tenant-id").and_then(|name| name.to_str().ok());
        Ok(RequestParts {
            caller: Caller::new(tenant.map(|name| Tenant::new(name, 1.0, None)), 0),
            id: format!("check-{number}").into(),
            uri: Uri::from_static(self.path),
            headers,
            model: ServedModel::plain(MODEL),
            prompt,
            body_bytes,
        })
    }
}
