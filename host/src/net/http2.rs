//! Serves one HTTP/2 connection, on which a proxy in front has many requests at once.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use futures_util::FutureExt;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};

/// The gateway's own limits on requests come first. As many may be reset at once, when their clients leave together.
const MAX_STREAMS: u32 = 65_536;
/// The connection's window is far larger, so that a few slow streams do not stall the others.
const STREAM_WINDOW_BYTES: u32 = 1 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

/// The other end of a connection. Every request has it among its extensions.
#[derive(Clone, Copy)]
pub struct Peer {
    pub address: SocketAddr,
    /// Whether it has shown a client certificate, which the handshake has then verified.
    pub has_certificate: bool,
}

/// A peer that has been silent for `ping_interval` is pinged, and dropped after as long again.
pub async fn serve<F: Future<Output = Response> + Send + 'static>(
    transport: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    handler: impl Fn(Request) -> F,
    ping_interval: Duration,
    leave: impl Future<Output = ()>,
) -> Option<()> {
    let service = service_fn(move |mut request: http::Request<_>| {
        request.extensions_mut().insert(peer);
        handler(request.map(Body::new)).map(Ok::<_, Infallible>)
    });
    let mut http = Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new())
        .keep_alive_interval(ping_interval)
        .keep_alive_timeout(ping_interval)
        .auto_date_header(false);
    http.max_concurrent_streams(MAX_STREAMS).max_pending_accept_reset_streams(MAX_STREAMS as usize);
    http.initial_stream_window_size(STREAM_WINDOW_BYTES).initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    let mut serving = pin!(http.serve_connection(TokioIo::new(transport), service));
    tokio::select! {
        served = serving.as_mut() => return served.ok(),
        () = leave => {}
    }
    serving.as_mut().graceful_shutdown();
    serving.await.ok()
}
