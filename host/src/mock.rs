//! A simulated worker for the demo and for trying the gateway: an OpenAI-style server with a prefix
//! cache, which takes time to prefill what it has not seen and then streams a canned sentence.
//! It reports its load as vLLM does.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Method, StatusCode, Uri, header};
use lru::LruCache;
use parking_lot::Mutex;
use pointsman_protocol::prompt::{Prompt, Route};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use crate::net::ApiError;

const SENTENCE: &str = "This answer comes from a simulated worker, which says the same to every question.";
const BYTES_PER_TOKEN: usize = 4;
/// About a million tokens of text.
const CACHE_BLOCKS: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
const KV_TOKENS: f64 = 1e6;
const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_OUTPUT_TOKENS: usize = 65_536;

#[derive(Clone)]
pub struct MockSettings {
    pub model: String,
    pub prefill_per_token: Duration,
    pub decode_per_token: Duration,
}

struct Mock {
    settings: MockSettings,
    cache: Mutex<LruCache<u64, ()>>,
    /// The worker prefills one request at a time.
    prefill_free_at: Mutex<Instant>,
    /// The requests in progress, by the number of their arrival.
    active: Mutex<HashMap<u64, Prefill>>,
    arrivals: AtomicU64,
}

/// When a request's prompt is computed.
#[derive(Clone, Copy)]
struct Prefill {
    tokens: usize,
    cached: usize,
    starts_at: Instant,
    ends_at: Instant,
}

/// Counts a request as in progress until it is dropped.
struct Active {
    mock: Arc<Mock>,
    number: u64,
}

impl Active {
    fn new(mock: Arc<Mock>, prefill: Prefill) -> Self {
        let number = mock.arrivals.fetch_add(1, Ordering::Relaxed);
        mock.active.lock().insert(number, prefill);
        Self { mock, number }
    }

    fn model(&self) -> &str {
        &self.mock.settings.model
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        self.mock.active.lock().remove(&self.number);
    }
}

pub fn routes(settings: MockSettings) -> Router {
    let card = json!({"id": settings.model, "object": "model", "created": 0, "owned_by": "pointsman"});
    let info = Json(json!({"model_path": settings.model}));
    let mock = Mock {
        settings,
        cache: Mutex::new(LruCache::new(CACHE_BLOCKS)),
        prefill_free_at: Mutex::new(Instant::now()),
        active: Mutex::default(),
        arrivals: 0.into(),
    };
    Router::new()
        .route("/health", get(""))
        .route("/health_generate", get(""))
        .route("/v1/models", get(Json(json!({"object": "list", "data": [card]}))))
        .route("/get_model_info", get(info.clone()))
        .route("/get_server_info", get(info))
        .route("/metrics", get(metrics))
        .fallback(generate)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(mock))
}

impl Mock {
    /// Caches the prompt, and queues the part that was not cached.
    fn prefill(&self, prompt: &Prompt) -> Prefill {
        let blocks = prompt.blocks(&self.settings.model);
        let mut cache = self.cache.lock();
        let hits = blocks.hashes.iter().take_while(|hash| cache.contains(hash)).count();
        // Last to first, so that the end of a prompt is evicted before its start.
        for &hash in blocks.hashes.iter().rev() {
            cache.put(hash, ());
        }

        let tokens = prompt.total_tokens().max(prompt.text_bytes().div_ceil(BYTES_PER_TOKEN));
        let cached = tokens * hits / blocks.hashes.len().max(1);
        let mut free_at = self.prefill_free_at.lock();
        let starts_at = Instant::now().max(*free_at);
        *free_at = starts_at + self.settings.prefill_per_token * (tokens - cached) as u32;
        Prefill { tokens, cached, starts_at, ends_at: *free_at }
    }
}

async fn metrics(State(mock): State<Arc<Mock>>) -> String {
    let now = Instant::now();
    let active = mock.active.lock();
    let running = || active.values().filter(|prefill| prefill.starts_at <= now).map(|prefill| prefill.tokens as f64);
    let model = mock.settings.model.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let gauge = |(name, value)| {
        format!("# TYPE vllm:{name} gauge\nvllm:{name}{{engine=\"0\",model_name=\"{model}\"}} {value}\n")
    };
    let gauges = [
        ("num_requests_running", running().count() as f64),
        ("num_requests_waiting", (active.len() - running().count()) as f64),
        ("kv_cache_usage_perc", (running().fold(0.0, |sum, tokens| sum + tokens) / KV_TOKENS).min(1.0)),
    ];
    gauges.map(gauge).concat()
}

async fn generate(State(mock): State<Arc<Mock>>, method: Method, uri: Uri, body: Bytes) -> Result<Response, ApiError> {
    let route = Route::of(uri.path());
    if method != Method::POST || !matches!(route, Route::Chat | Route::Completions | Route::Generate) {
        let message = "a simulated worker serves only chat, completions and /generate";
        return Err(ApiError::new(StatusCode::NOT_FOUND, "not_found", message));
    }
    let prompt = Prompt::parse(route, body).map_err(|cause| ApiError::bad_request("invalid_json", cause))?;
    let prefill = mock.prefill(&prompt);
    let active = Active::new(mock.clone(), prefill);
    let Prefill { tokens, cached, ends_at: first_token_at, .. } = prefill;

    let limits = ["/max_completion_tokens", "/max_tokens", "/sampling_params/max_new_tokens"];
    let asked = limits.iter().find_map(|pointer| prompt.field(pointer)?.parse().ok());
    let output = asked.unwrap_or(SENTENCE.split(' ').count()).clamp(1, MAX_OUTPUT_TOKENS);
    let words = SENTENCE.split(' ').cycle().take(output).enumerate();
    let words = words.map(|(at, word)| (at, if at == 0 { word.to_owned() } else { format!(" {word}") }));
    let step = mock.settings.decode_per_token;
    let due = move |at: usize| sleep_until(first_token_at + step * at as u32);

    let usage = json!({"prompt_tokens": tokens, "completion_tokens": output, "total_tokens": tokens + output,
        "prompt_tokens_details": {"cached_tokens": cached}});
    let streamed = prompt.streamed();
    let reply = move |text: String, is_last: bool| {
        let finish_reason = is_last.then_some(if asked.is_some() { "length" } else { "stop" });
        let mut reply = shape(route, streamed, text, finish_reason);
        reply["model"] = active.model().into();
        reply["usage"] = if is_last { usage.clone() } else { Value::Null };
        reply
    };
    if !streamed {
        due(output - 1).await;
        return Ok(Json(reply(words.map(|(_, word)| word).collect(), true)).into_response());
    }
    let events = stream::iter(words).then(move |(at, word)| {
        let event = format!("data: {}\n\n", reply(word, at + 1 == output));
        async move {
            due(at).await;
            event
        }
    });
    let events = events.chain(stream::iter(["data: [DONE]\n\n".to_owned()])).map(std::io::Result::Ok);
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response())
}

fn shape(route: Route, streamed: bool, text: String, finish_reason: Option<&str>) -> Value {
    let message = |text| json!({"role": "assistant", "content": text});
    let (object, key, value) = match route {
        Route::Chat if streamed => ("chat.completion.chunk", "delta", message(text)),
        Route::Chat => ("chat.completion", "message", message(text)),
        Route::Completions => ("text_completion", "text", text.into()),
        _ => return json!({"text": text}),
    };
    let choice = json!({"index": 0, key: value, "finish_reason": finish_reason});
    json!({"id": "simulated", "object": object, "created": 0, "choices": [choice]})
}
