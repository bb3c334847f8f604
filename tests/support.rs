//! What the tests share: the gateway as a process, stub workers, and waiting for things to happen.

mod certificates;
mod config;
mod gateway;
mod probe;
mod server;
mod stub;

use std::time::Duration;

use serde_json::{Value, json};

pub use certificates::{Issued, issue};
pub use config::{Config, RELOADED};
pub use gateway::{Gateway, Reply, client, command};
pub use probe::{COMPLETIONS, SCRIPTED_PATH, with_ids};
pub use server::{Server, free_port, setting};
pub use stub::{Call, Stub};

pub const MODEL: &str = "stub-model";
pub const CHAT: &str = "/v1/chat/completions";

/// What the gateway asks an engine by itself.
pub const OWN_CALLS: [&str; 12] = [
    "/health",
    "/version",
    "/v1/models",
    "/is_sleeping",
    "/is_paused",
    "/weight_info",
    "/v1/fault_tolerance/status",
    "/metrics",
    "/prometheus/metrics",
    "/v1/loads",
    "/get_load",
    "/kv_event_sources",
];

/// Only a failing test waits this long. It is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn chat(text: &str) -> Value {
    json!({"model": MODEL, "messages": [{"role": "user", "content": text}]})
}

pub fn streamed_chat(text: &str) -> Value {
    json!({"model": MODEL, "stream": true, "messages": [{"role": "user", "content": text}]})
}

/// The lines of a file in `fixtures/`.
pub fn json_lines(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("{}/../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The whole lines of a file that the gateway writes, once there are that many.
pub async fn written_lines(path: impl AsRef<std::path::Path>, count: usize) -> Vec<Value> {
    let read = || std::fs::read_to_string(&path).unwrap_or_default();
    eventually(&format!("{count} lines are written"), async || read().matches('\n').count() >= count).await;
    read().lines().take(count).map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns once `check` holds, and fails the test if it never does.
pub async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !check().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(tokio::time::timeout(PATIENCE, poll).await.is_ok(), "never happened: {what}");
}

/// `count` stubs, and a gateway that has found them all healthy.
pub async fn fleet(count: usize, flags: &[&str]) -> (Gateway, Vec<Stub>) {
    let mut stubs = Vec::new();
    for _ in 0..count {
        stubs.push(Stub::start(MODEL).await);
    }
    (Gateway::over(&stubs, flags).await, stubs)
}
