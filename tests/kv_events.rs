//! The engines' KV cache events.

mod encodings;
mod matching;
mod publisher;
mod sequence;
mod sources;

use serde_json::{Value, json};

use crate::support::{Gateway, MODEL, SCRIPTED_PATH, Stub, eventually, with_ids};
use publisher::Publisher;

const BLOCK: usize = 16;

/// So many full blocks, and one token more. Prompts of one `kind` share their start.
fn prompt(kind: u32, blocks: usize) -> Vec<u32> {
    (0..=blocks * BLOCK).map(|at| kind * 1000 + at as u32).collect()
}

fn request(kind: u32, blocks: usize) -> Value {
    with_ids(&prompt(kind, blocks))
}

/// Those blocks of a prompt, in vLLM's newer encoding. A block's hash is its first token.
fn stored(kind: u32, blocks: std::ops::Range<usize>) -> Value {
    let tokens = prompt(kind, blocks.end);
    let hash = |block: usize| tokens[block * BLOCK];
    json!({
        "type": "BlockStored",
        "block_hashes": blocks.clone().map(hash).collect::<Vec<_>>(),
        "parent_block_hash": blocks.start.checked_sub(1).map(hash),
        "token_ids": tokens[blocks.start * BLOCK..blocks.end * BLOCK],
        "block_size": BLOCK,
    })
}

async fn over(stubs: &[Stub], flags: &[&str]) -> Gateway {
    Gateway::over(stubs, &[&["--policy", SCRIPTED_PATH], flags].concat()).await
}

/// One worker that tells where its publisher is, and a gateway that has subscribed.
async fn subscribed(publisher: &mut Publisher) -> (Gateway, Stub) {
    let stub = Stub::start(MODEL).await;
    stub.page("/kv_event_sources", 200, json!({"0": publisher.description()}));
    let gateway = over(std::slice::from_ref(&stub), &[]).await;
    publisher.reach(&gateway).await;
    (gateway, stub)
}

impl Gateway {
    async fn events_metric(&self, name: &str) -> f64 {
        self.metric(&format!("pointsman_kv_event_{name}")).await
    }

    async fn cache_source_becomes(&self, source: &str) {
        let listed = async || self.manage("GET /workers").await.json()["workers"][0]["cache"]["source"] == source;
        eventually(&format!("the cache is known from {source}"), listed).await;
    }
}
