//! Asks what the gateway knows of a prompt, without sending it to a worker.

use std::sync::atomic::{AtomicU64, Ordering};

use http::Method;
use serde_json::{Value, json};

use super::{Gateway, MODEL, Reply, eventually};

pub const SCRIPTED_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guests/scripted.wasm");
pub const COMPLETIONS: &str = "/v1/completions";

pub fn with_ids(tokens: &[u32]) -> Value {
    json!({"model": MODEL, "prompt": tokens})
}

/// These need the policy at [`SCRIPTED_PATH`].
impl Gateway {
    /// The decision that refused the request.
    pub async fn probe(&self, path: &str, body: &Value) -> Value {
        static PROBES: AtomicU64 = AtomicU64::new(0);
        let id = format!("probe-{}", PROBES.fetch_add(1, Ordering::Relaxed));
        let request = self.request(Method::POST, path).header("x-request-id", &id).header("x-script", "reject 418");
        assert_eq!(Reply::of(request.json(body)).await.status, 418);
        self.decisions(&id).await.remove(0)
    }

    /// On each candidate, for a completions request.
    pub async fn cached(&self, body: &Value) -> Vec<u64> {
        let decision = self.probe(COMPLETIONS, body).await;
        decision["candidates"]
            .as_array()
            .unwrap()
            .iter()
            .map(|candidate| candidate["cached_tokens"].as_u64().unwrap())
            .collect()
    }

    pub async fn cached_becomes(&self, body: &Value, expected: &[u64]) {
        eventually(&format!("{expected:?} tokens are cached"), async || self.cached(body).await == expected).await;
    }
}
