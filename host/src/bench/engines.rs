//! The simulator's engines behind HTTP, in real time that runs faster than life.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;
use pointsman_protocol::prompt::top_level_field;
use pointsman_sim::engine::{Engine, EngineModel, Event};
use pointsman_sim::trace::Row;
use serde_json::json;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};

use super::workers::{COMPLETION, EVENT, MODEL};

const VOCABULARY: u64 = 100_000;

#[derive(Clone, Copy)]
pub struct FastClock {
    pub origin: Instant,
    pub speed: f64,
}

impl FastClock {
    pub fn now_ms(self) -> f64 {
        self.origin.elapsed().as_secs_f64() * 1e3 * self.speed
    }

    /// With no time, a distant one.
    pub fn instant(self, ms: Option<f64>) -> Instant {
        self.origin + Duration::from_secs_f64(ms.unwrap_or(1e12) / 1e3 / self.speed)
    }
}

struct Served {
    engine: Engine<'static>,
    /// By row.
    replies: HashMap<usize, Reply>,
}

struct Reply {
    events: mpsc::UnboundedSender<String>,
    cached_tokens: u32,
}

struct Shared {
    served: Mutex<Served>,
    rows: &'static [Row],
    model: EngineModel,
    clock: FastClock,
    wake: Notify,
}

/// One engine's routes. It knows a request's row by its `seed`.
pub fn routes(model: EngineModel, rows: &'static [Row], clock: FastClock) -> Router {
    let served = Mutex::new(Served { engine: Engine::new(model, rows), replies: HashMap::new() });
    let shared = Arc::new(Shared { served, rows, model, clock, wake: Notify::new() });
    let driven = shared.clone();
    tokio::spawn(async move {
        loop {
            let due = driven.catch_up(&mut driven.served.lock(), clock.now_ms());
            _ = timeout_at(clock.instant(due), driven.wake.notified()).await;
        }
    });
    Router::new()
        .route("/metrics", get(gauges))
        .route("/v1/chat/completions", post(answer))
        .route("/v1/chat/completions/render", post(render))
        .with_state(shared)
}

impl Shared {
    fn row_of(&self, body: Bytes) -> Option<usize> {
        top_level_field(body, "seed").and_then(|seed| seed.parse().ok()).filter(|row| *row < self.rows.len())
    }

    /// Returns when the engine is next due.
    fn catch_up(&self, Served { engine, replies }: &mut Served, now_ms: f64) -> Option<f64> {
        while let Some(due_ms) = engine.due_ms().filter(|due_ms| *due_ms <= now_ms) {
            for event in engine.advance(due_ms) {
                match event {
                    Event::FirstToken { request, cached_tokens } => {
                        let Some(reply) = replies.get_mut(&request) else { continue };
                        reply.cached_tokens = cached_tokens;
                        _ = reply.events.send(EVENT.to_owned());
                    }
                    Event::Finished { request } => {
                        let Some(Reply { events, cached_tokens }) = replies.remove(&request) else { continue };
                        let row = &self.rows[request];
                        let usage = json!({
                            "prompt_tokens": row.input_tokens,
                            "completion_tokens": row.output_tokens,
                            "total_tokens": row.input_tokens + row.output_tokens,
                            "prompt_tokens_details": {"cached_tokens": cached_tokens},
                        });
                        _ = events
                            .send(format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [], "usage": usage})));
                    }
                }
            }
        }
        engine.due_ms()
    }
}

async fn answer(State(shared): State<Arc<Shared>>, body: Bytes) -> Response {
    let Some(row) = shared.row_of(body) else {
        return ([(CONTENT_TYPE, "application/json")], COMPLETION).into_response();
    };
    let served = &mut *shared.served.lock();
    let now_ms = shared.clock.now_ms();
    let (reply, mut events) = mpsc::unbounded_channel();
    shared.catch_up(served, now_ms);
    served.replies.insert(row, Reply { events: reply, cached_tokens: 0 });
    served.engine.accept(row, now_ms);
    shared.wake.notify_one();
    let events = stream::poll_fn(move |cx| events.poll_recv(cx).map(|event| event.map(std::io::Result::Ok)));
    ([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response()
}

/// vllm-router's `cache_aware` takes a prompt's tokens from here, and without them it ignores the caches.
async fn render(State(shared): State<Arc<Shared>>, body: Bytes) -> Response {
    let Some(row) = shared.row_of(body).map(|row| &shared.rows[row]) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    let mut ids = String::new();
    let mut left = row.input_tokens as usize;
    for block in &row.blocks {
        let count = left.min(row.block.tokens.ceil() as usize);
        ids += &format!("{},", block % VOCABULARY).repeat(count);
        left -= count;
    }
    ([(CONTENT_TYPE, "application/json")], format!(r#"{{"token_ids":[{}]}}"#, ids.trim_end_matches(',')))
        .into_response()
}

/// Under vLLM's names.
async fn gauges(State(shared): State<Arc<Shared>>) -> String {
    let engine = &shared.served.lock().engine;
    let (running, waiting) = engine.requests();
    let usage = engine.kv_usage();
    let blocks = shared.model.cache_tokens / 16;
    let labels = format!(r#"engine="0",model_name="{MODEL}""#);
    format!(
        "vllm:num_requests_running{{{labels}}} {running}\nvllm:num_requests_waiting{{{labels}}} {waiting}\n\
         vllm:kv_cache_usage_perc{{{labels}}} {usage}\n\
         vllm:cache_config_info{{block_size=\"16\",engine=\"0\",num_gpu_blocks=\"{blocks}\"}} 1\n"
    )
}
