//! Upkeep that costs no request: workers that die or are drained, upgrades, long waits, weight updates and WebSockets.

mod continuing;
mod draining;
mod real;
mod training;
mod upgrade;
mod waiting;
pub mod websockets;

use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};

use crate::support::{Gateway, Reply, Stub, chat};

const IN_TURN: [&str; 2] = ["--policy", "round_robin"];
const QUICK_PROBES: [&str; 4] = ["--health-check-interval-secs", "0.1", "--worker-startup-check-interval", "0.05"];

impl Gateway {
    async fn worker_at(&self, url: &str) -> Value {
        let workers = self.manage("GET /workers").await.json()["workers"].take();
        workers.as_array().unwrap().iter().find(|worker| worker["url"] == url).cloned().unwrap_or_default()
    }

    async fn patch(&self, stub: &Stub, fields: Value) -> Value {
        let reply = self.manage_with(&format!("PATCH /workers/127.0.0.1:{}", stub.port), fields).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        reply.json()
    }

    /// The positions of the stubs that serve a few requests.
    async fn in_use(&self, stubs: &[Stub]) -> Vec<usize> {
        let mut ports = Vec::new();
        for number in 0..2 * stubs.len() {
            ports.push(Reply::of(self.chat(&chat(&number.to_string()))).await.served_by());
        }
        (0..stubs.len()).filter(|at| ports.contains(&stubs[*at].port)).collect()
    }
}

/// A streamed reply, as far as it has been read.
struct Reading {
    response: Response,
    text: String,
}

impl Reading {
    async fn of(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 200);
        Self { response, text: String::new() }
    }

    async fn until(&mut self, words: &str, count: usize) -> &mut Self {
        while self.text.matches(words).count() < count {
            let chunk = self.response.chunk().await.unwrap().unwrap_or_else(|| panic!("no {words} in {}", self.text));
            self.text += str::from_utf8(&chunk).unwrap();
        }
        self
    }

    /// Says whether it ended as it should.
    async fn finish(&mut self) -> bool {
        loop {
            match self.response.chunk().await {
                Ok(Some(chunk)) => self.text += &String::from_utf8_lossy(&chunk),
                last => return last.is_ok(),
            }
        }
    }

    fn events(&self) -> Vec<Value> {
        self.text.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }

    fn output(&self) -> String {
        let pointers = ["/choices/0/delta/content", "/choices/0/text", "/content"];
        let text = |event: &Value| pointers.iter().find_map(|at| event.pointer(at)?.as_str().map(str::to_owned));
        self.events().iter().filter_map(text).collect()
    }
}

fn with(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

fn nothing() -> Value {
    json!({})
}
