//! Relays a WebSocket's bytes both ways. It is placed as any request is, and counts as one until either side closes.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use http::{HeaderMap, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use pointsman_core::fleet::{Pulse, Worker};
use tokio::io::AsyncWriteExt;

use super::leg::Reply;
use crate::net::ApiError;
use crate::pipeline::{Exchange, Follower};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After one side has closed, the time for the other's last frames.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn is_asked_for(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Codex goes over to HTTP at once on this status, and after any other tries five more times.
pub fn not_taken() -> ApiError {
    ApiError::new(StatusCode::UPGRADE_REQUIRED, "websocket_not_supported", "no engine takes a WebSocket here; use HTTP")
}

/// Whether an engine's answer to a handshake means that it has no WebSocket at that route. uvicorn's is 403.
pub fn is_declined(status: StatusCode) -> bool {
    status.is_success() || matches!(status.as_u16(), 400 | 403..=405 | 501)
}

/// For a worker that has switched protocols.
pub fn join(client: OnUpgrade, mut reply: Reply, mut exchange: Exchange) -> Response {
    exchange.add_reply_headers(&mut reply.head.headers);
    let engine = reply.head.extensions.remove::<OnUpgrade>();
    let mut follower = Follower::new(exchange, reply.target, reply.head.status, &reply.head.headers);
    tokio::spawn(async move {
        // The connection is handed over only while it is driven.
        reply.body.chunk().await;
        if let Some(engine) = engine {
            let worker = follower.worker().clone();
            tokio::select! {
                _ = copy(client, engine) => {}
                () = lost(worker) => {}
            }
        }
        follower.completed();
    });
    Response::from_parts(reply.head, Body::empty())
}

async fn copy(client: OnUpgrade, engine: OnUpgrade) -> hyper::Result<()> {
    let (client, engine) = tokio::try_join!(client, engine)?;
    let (from_client, to_client) = tokio::io::split(TokioIo::new(client));
    let (from_engine, to_engine) = tokio::io::split(TokioIo::new(engine));
    let one_way = async |mut from, mut to| {
        _ = tokio::io::copy(&mut from, &mut to).await;
        _ = AsyncWriteExt::shutdown(&mut to).await;
    };
    let up = pin!(one_way(from_client, to_engine));
    let down = pin!(one_way(from_engine, to_client));
    let ((), other) = futures_util::future::select(up, down).await.factor_first();
    _ = tokio::time::timeout(CLOSE_TIMEOUT, other).await;
    Ok(())
}

/// A worker whose machine is gone closes no connection.
async fn lost(worker: Arc<Worker>) {
    while worker.engine.pulse() != Pulse::Silent {
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}
