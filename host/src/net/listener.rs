//! Accepts connections and serves HTTP on them, within limits, until told to stop.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use http::{HeaderValue, StatusCode, Version, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::activity::{Activity, Overdue};
use super::connection_limit::ConnectionLimit;
use super::error::ApiError;
use super::handshake::Handshakes;
use super::http2::{self, Peer};
use super::stream::{Transport, WriteTimeout};

/// The limit on a request's headers too. After a long prompt, a connection keeps twice this while its reply streams.
const MAX_BUFFER_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 1024;
/// The most open files that the gateway counts on, even where there is no limit.
const MAX_OPEN_FILES: u64 = 1 << 20;
/// At shutdown, a connection that has just been made has this long to send its request.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ListenSettings {
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// For the TLS handshake, and for a request's headers.
    pub read_timeout: Duration,
    pub write_timeout: Duration,
    /// At this limit idle connections are closed. If none is idle, new ones wait in the kernel's backlog.
    pub max_connections: usize,
    /// For gRPC. Such a port speaks nothing else.
    pub is_http2: bool,
    /// Cancelled when another process has the port too. This one then accepts no more, and closes each connection when
    /// its client is least likely to be sending.
    pub retire: CancellationToken,
}

impl Default for ListenSettings {
    fn default() -> Self {
        Self {
            tls: None,
            read_timeout: Duration::from_secs(60),
            write_timeout: Duration::from_secs(300),
            max_connections: 4096,
            is_http2: false,
            retire: CancellationToken::new(),
        }
    }
}

pub struct Listener {
    pub(super) socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    pub async fn serve_routes(self, routes: axum::Router, settings: ListenSettings, stop: CancellationToken) {
        // Builds each handler's service now, which axum otherwise does at every request.
        let routes = routes.with_state(());
        self.serve(move |request| routes.clone().oneshot(request).map(IntoResponse::into_response), settings, stop)
            .await;
    }

    /// Once `stop` is cancelled, or it is retired, it accepts no more, and returns when the replies in progress have ended.
    pub async fn serve<F>(
        self,
        handler: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
        settings: ListenSettings,
        stop: CancellationToken,
    ) where
        F: Future<Output = Response> + Send + 'static,
    {
        let port = Arc::new(Port {
            connections: ConnectionLimit::new(settings.max_connections, settings.retire.clone()),
            handshakes: settings.tls.clone().map(|tls| Handshakes::new(tls, settings.read_timeout)),
            settings,
        });
        let start = |(socket, client), place| {
            let serve = connection(socket, client, handler.clone(), port.clone(), stop.child_token());
            tokio::spawn(async move {
                serve.await;
                drop(place);
            });
        };

        let accept = async {
            loop {
                let place = port.connections.reserve().await;
                match self.socket.accept().await {
                    Ok(accepted) => start(accepted, place),
                    Err(cause) if cause.kind() == std::io::ErrorKind::ConnectionAborted => {}
                    Err(cause) => {
                        tracing::warn!(%cause, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(250)).await;
                    }
                }
            }
        };
        stop.run_until_cancelled(port.settings.retire.run_until_cancelled(accept)).await;

        // The kernel has accepted the connections in the backlog already, and closing the port would reset them.
        let answer_backlog = async {
            while !port.settings.retire.is_cancelled() {
                let place = port.connections.reserve().await;
                let Some(Ok(accepted)) = tokio::task::unconstrained(self.socket.accept()).now_or_never() else { break };
                start(accepted, place);
            }
        };
        _ = timeout(FIRST_REQUEST_TIMEOUT, answer_backlog).await;
        drop(self.socket);
        port.connections.emptied().await;
    }
}

/// What the connections of one port share.
struct Port {
    settings: ListenSettings,
    connections: ConnectionLimit,
    /// None without TLS.
    handshakes: Option<Handshakes>,
}

/// After the handshake, a connection's errors are its client's to see, so they are not reported.
async fn connection<F: Future<Output = Response> + Send + 'static>(
    socket: TcpStream,
    client: SocketAddr,
    handler: impl Fn(Request) -> F,
    port: Arc<Port>,
    stop: CancellationToken,
) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let transport = match &port.handshakes {
        None => Either::Left(socket),
        Some(handshakes) => Either::Right(Box::pin(handshakes.accept(socket, client)).await?),
    };
    if !port.settings.is_http2 {
        return serve_http1(transport, handler, &port, stop).await;
    }
    let has_certificate = matches!(&transport, Either::Right(tls) if tls.get_ref().1.peer_certificates().is_some());
    let peer = Peer { address: client, has_certificate };
    let stream = WriteTimeout::new(transport, port.settings.write_timeout, None);
    let leave = async { _ = stop.run_until_cancelled(port.settings.retire.cancelled()).await };
    Box::pin(http2::serve(stream, peer, handler, port.settings.read_timeout, leave)).await
}

async fn serve_http1<F: Future<Output = Response> + Send + 'static>(
    transport: Transport,
    handler: impl Fn(Request) -> F,
    Port { settings, connections, .. }: &Port,
    stop: CancellationToken,
) -> Option<()> {
    let activity = Activity::start();
    let lacks_chunks = AtomicBool::new(false);
    let has_request = AtomicBool::new(false);
    let service = service_fn(|request: http::Request<_>| {
        activity.request_arrived();
        has_request.store(true, Ordering::Relaxed);
        lacks_chunks.store(request.version() == Version::HTTP_10, Ordering::Relaxed);
        let answer = match has_oversized_head(&request) {
            false => handler(request.map(Body::new)).left_future(),
            true => {
                let message = format!("the request's headers are over the limit of {MAX_BUFFER_BYTES} bytes");
                let error = ApiError::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "headers_too_large", message);
                std::future::ready(error.into_response()).right_future()
            }
        };
        answer.map(|mut response| {
            if connections.wants_places() && response.status() != StatusCode::SWITCHING_PROTOCOLS {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        })
    });

    let mut http = http1::Builder::new();
    // The timeout only makes hyper call the timer. The limits are those of `Activity::overdue`.
    http.timer(activity.clone())
        .header_read_timeout(settings.read_timeout)
        .max_buf_size(MAX_BUFFER_BYTES)
        .max_headers(MAX_HEADERS);
    // A token's chunk is small, and costs less to copy than to send as three pieces.
    http.writev(false);
    let stream = WriteTimeout::new(transport, settings.write_timeout, Some(activity.clone()));
    let mut serving = http.serve_connection(TokioIo::new(stream), service).with_upgrades();

    // None if the connection is to be shut down.
    let mut served = tokio::select! {
        biased;
        served = &mut serving => Some(served),
        () = stop.cancelled() => None,
        overdue = activity.overdue(settings.read_timeout, connections) => match overdue {
            Overdue::Headers => return None,
            Overdue::Idle => None,
        },
    };
    if served.is_none() && !has_request.load(Ordering::Relaxed) {
        served = timeout(FIRST_REQUEST_TIMEOUT, &mut serving).await.ok();
    }
    let served = match served {
        Some(served) => served,
        None => {
            std::pin::Pin::new(&mut serving).graceful_shutdown();
            (&mut serving).await
        }
    };
    // To an HTTP/1.0 client an orderly close says that the reply is whole.
    if served.as_ref().is_err_and(hyper::Error::is_user) && lacks_chunks.load(Ordering::Relaxed) {
        serving.into_parts()?.io.into_inner().reset();
    }
    served.ok()
}

/// hyper's own check depends on how the bytes arrive.
fn has_oversized_head<B>(request: &http::Request<B>) -> bool {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let fields = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len());
    target + fields.sum::<usize>() > MAX_BUFFER_BYTES
}

/// Raises the soft limit on open files as far as it may go, and returns it.
pub fn raise_open_file_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS refuses more than 10,240 where the hard limit is infinite.
    for wanted in [maximum.unwrap_or(MAX_OPEN_FILES), 10_240] {
        if Some(wanted) > current && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok() {
            return wanted.min(MAX_OPEN_FILES) as usize;
        }
    }
    current.unwrap_or(MAX_OPEN_FILES).min(MAX_OPEN_FILES) as usize
}
