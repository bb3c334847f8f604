//! Stub workers that cost as little as they can. A stream is as long as its `max_tokens` says.

use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::DefaultBodyLimit;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::net::{ListenSettings, Sockets};

pub const MODEL: &str = "bench";
pub const EVENT: &str = concat!(
    r#"data: {"id":"c","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":" a"},"finish_reason":null}]}"#,
    "\n\n"
);
pub const COMPLETION: &str = r#"{"id":"c","object":"chat.completion","created":0,"model":"bench","choices":[{"index":0,"message":{"role":"assistant","content":"ok"},"finish_reason":"stop"}]}"#;

/// Sent in fields that every router passes on, and that leave the stream one that can be continued.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Stream {
    #[serde(rename = "max_tokens")]
    pub chunks: usize,
    #[serde(rename = "top_k")]
    pub gap_ms: u64,
}

pub struct Workers {
    pub addresses: Vec<SocketAddr>,
}

impl Workers {
    pub async fn start(count: usize) -> anyhow::Result<Self> {
        Self::with(count, || Router::new().route("/v1/chat/completions", post(answer))).await
    }

    /// Each also has the routes that `own` makes for it.
    pub async fn with(count: usize, own: impl Fn() -> Router) -> anyhow::Result<Self> {
        let card = json!({"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL});
        let routes = Router::new()
            .route("/health", get(""))
            .route("/version", get(Json(json!({"version": "0.11.0"}))))
            .route("/v1/models", get(Json(json!({"object": "list", "data": [card]}))));
        let mut addresses = Vec::new();
        for _ in 0..count {
            let listener = Sockets::default().listen("127.0.0.1", 0).await?;
            addresses.push(listener.address);
            let settings = ListenSettings { max_connections: 65_536, ..ListenSettings::default() };
            tokio::spawn(listener.serve_routes(
                routes.clone().merge(own()).layer(DefaultBodyLimit::disable()),
                settings,
                CancellationToken::new(),
            ));
        }
        Ok(Self { addresses })
    }
}

/// As vLLM writes an event when it is asked for continuous counts.
fn with_usage(output: usize) -> Bytes {
    let usage = json!({"prompt_tokens": 16, "total_tokens": 16 + output, "completion_tokens": output});
    format!("{},\"usage\":{usage}}}\n\n", EVENT.trim_end().strip_suffix('}').unwrap_or_default()).into()
}

async fn answer(body: Bytes) -> Response {
    let is_stream = memchr::memmem::rfind(&body, b"\"stream\":true").is_some();
    let Some(Ok(Stream { chunks, gap_ms })) = is_stream.then(|| serde_json::from_slice(&body)) else {
        return ([(CONTENT_TYPE, "application/json")], COMPLETION).into_response();
    };
    let counts_each = memchr::memmem::rfind(&body, b"\"continuous_usage_stats\":true").is_some();
    let events = stream::iter(0..chunks).then(move |at| async move {
        tokio::time::sleep(Duration::from_millis(if at == 0 { 0 } else { gap_ms })).await;
        std::io::Result::Ok(if counts_each { with_usage(at + 1) } else { EVENT.into() })
    });
    ([(CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response()
}
