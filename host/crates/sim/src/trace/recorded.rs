//! What the gateway writes. Every line is a whole request with its own version, so files can be joined and cut anywhere.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Lines without a version are the first format: Mooncake's fields, `session_id` and `estimated`.
pub const VERSION: u32 = 2;
/// Ends a line whose writing was cut short, so that what is appended after it can still be read.
pub const TORN_MARK: &str = " #torn";
/// The ids of the longest prompt take about half of this.
pub const MAX_LINE_BYTES: usize = 32 << 20;

#[derive(Default, Serialize)]
pub struct Line {
    pub timestamp: u64,
    pub version: u32,
    pub input_length: u32,
    pub output_length: u32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub estimated: bool,
    /// If so, `output_length` is what had been delivered when the client left.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub client_left: bool,
    pub request_id: Option<Arc<str>>,
    pub model: Option<Arc<str>>,
    /// The entry of `[[models]]` by which the request came to `model`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<Arc<str>>,
    pub stream: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Arc<str>>,
    pub priority: i8,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    pub worker: Option<Arc<str>>,
    pub held_ms: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttft_ms: Option<f32>,
    pub total_ms: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached_tokens: Option<u32>,
    pub block_tokens: f32,
    /// For a prompt that was hashed as text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_bytes: Option<u32>,
    pub hash_ids: Vec<u64>,
    /// A snapshot of the fleet, which only some lines have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet: Option<Fleet>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Fleet {
    /// The default policy's name.
    pub policy: String,
    pub workers: Vec<Worker>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Worker {
    pub url: String,
    pub pool: pointsman_core::fleet::Pool,
    pub weight: f64,
    pub labels: BTreeMap<String, String>,
    pub models: Vec<String>,
    /// Tokens a second. This and the next are there once the gateway has learned them.
    pub prefill_rate: Option<f64>,
    pub cache_tokens: Option<u64>,
    /// The KV capacity that the engine reports.
    pub kv_capacity: Option<u64>,
    /// The worker is down, or kept from new requests.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub out_of_service: bool,
}
