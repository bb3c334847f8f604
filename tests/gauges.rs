//! The engines' own reports of load, ranks and adapters.

mod polling;
mod ranks;
mod routing;

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::{Call, Gateway, MODEL, Stub, eventually};

const QUICK: [&str; 2] = ["--load-monitor-interval", "0.02"];

/// A stub whose pages are any text.
struct Engine {
    stub: Stub,
    pages: Arc<Mutex<HashMap<String, (u16, String)>>>,
}

impl Deref for Engine {
    type Target = Stub;

    fn deref(&self) -> &Stub {
        &self.stub
    }
}

impl Engine {
    async fn start(owner: &str, pages: &[(&str, &str)]) -> Self {
        let engine = Self { stub: Stub::start(MODEL).await, pages: Arc::default() };
        engine.serve("/health", 200, "");
        engine.serve("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": owner}]}));
        pages.iter().for_each(|(path, text)| engine.serve(path, 200, text));
        let pages = engine.pages.clone();
        engine.on_get(move |mut call: Call| {
            let (status, text) = pages.lock().unwrap().get(&call.seen.target).cloned().unwrap_or((404, String::new()));
            async move {
                call.write(format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{text}", text.len())).await;
                call
            }
        });
        engine
    }

    async fn vllm(ranks: &[(u32, u32, f64)]) -> Self {
        Self::start("vllm", &[("/metrics", &vllm_page(ranks))]).await
    }

    fn serve(&self, path: &str, status: u16, text: impl ToString) {
        self.pages.lock().unwrap().insert(path.to_owned(), (status, text.to_string()));
    }

    fn asked(&self, path: &str) -> usize {
        self.seen().iter().filter(|seen| seen.target == path).count()
    }

    /// Returns once a poll that began after this call has been recorded.
    async fn polled(&self, path: &str) {
        let before = self.asked(path);
        eventually("polls", async || self.asked(path) >= before + 3).await;
    }
}

/// Running, waiting and KV usage for each rank.
fn vllm_page(ranks: &[(u32, u32, f64)]) -> String {
    let of = |(rank, (running, waiting, usage)): (usize, &(u32, u32, f64))| {
        let labels = format!("{{engine=\"{rank}\",model_name=\"{MODEL}\"}}");
        format!(
            "vllm:num_requests_running{labels} {running}\nvllm:num_requests_waiting{labels} {waiting}\n\
             vllm:kv_cache_usage_perc{labels} {usage}\n"
        )
    };
    ranks.iter().enumerate().map(of).collect()
}

async fn over(engines: &[&Engine], flags: &[&str]) -> Gateway {
    let urls = engines.iter().map(|engine| engine.url()).collect::<Vec<_>>().join(",");
    let gateway = Gateway::start(&[&["--worker-urls", &urls], &QUICK[..], flags].concat()).await;
    gateway.all_healthy().await;
    gateway
}

/// The value at `pointer` in each worker's description.
async fn listed(gateway: &Gateway, pointer: &str) -> Value {
    let list = gateway.manage("GET /workers").await.json();
    list["workers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|worker| worker.pointer(pointer).cloned().unwrap_or_default())
        .collect()
}

async fn becomes(gateway: &Gateway, pointer: &str, expected: Value) {
    eventually(&format!("{pointer} is {expected}"), async || listed(gateway, pointer).await == expected).await;
}
