//! Sends a client's request to a worker, and hands back the reply as it arrives.
//!
//! This uses the hyper client that reqwest is built on. `docs/architecture.md` has the reason.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::Full;
use hyper::body::Incoming;
use pointsman_core::fleet::{BaseUrl, Engine};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_util::either::Either;

use super::failure::Failure;
use super::pool::{Connection, Pool};

#[derive(Clone)]
pub struct UpstreamSettings {
    pub tls: Arc<rustls::ClientConfig>,
    pub connect_timeout: Duration,
    /// Engines close an idle connection after 5 s, so ours should be shorter.
    pub idle_connection_timeout: Duration,
}

pub struct Upstream {
    settings: UpstreamSettings,
    pool: Arc<Pool>,
}

impl Upstream {
    pub fn new(settings: UpstreamSettings) -> Arc<Self> {
        Arc::new(Self { pool: Arc::new(Pool::new(settings.idle_connection_timeout)), settings })
    }

    /// Closes idle connections, for ever.
    pub async fn sweep(self: Arc<Self>) {
        loop {
            self.pool.close_idle(None);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// An engine may close a kept connection just as a request is written to it. That race is nobody's fault, so it is
    /// settled here, unseen by retry budgets and breakers: `request` is called again, for a fresh connection. The race
    /// looks the same as an engine that took the request and dropped it, so a request that has left is sent again only
    /// with `may_repeat`.
    pub async fn send(
        &self,
        engine: &Arc<Engine>,
        may_repeat: bool,
        mut request: impl FnMut() -> Request<Full<Bytes>>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let mut kept = self.pool.take(engine.base.as_str());
        let mut lost = None;
        loop {
            let reused = kept.is_some();
            let mut connection = match kept.take() {
                Some(connection) => connection,
                None => Box::pin(self.connect(&engine.base)).await.map_err(|failure| match failure {
                    // The engine may have died of this request, which must not go on to kill the whole fleet.
                    Failure::Refused => lost.take().unwrap_or(failure),
                    _ => failure,
                })?,
            };
            let mut reply = pin!(connection.sender.try_send_request(request()));
            let mut error = match poll_fn(|cx| connection.drive(cx, |cx| reply.as_mut().poll(cx))).await {
                Ok(reply) => {
                    let connection = Some(connection);
                    let pool = Some(self.pool.clone());
                    let engine = engine.clone();
                    return Ok(reply.map(|incoming| ReplyBody { incoming, connection, pool, engine }));
                }
                Err(error) => error,
            };
            let is_unsent = error.take_message().is_some();
            let error = error.into_error();
            if !reused || error.is_parse() || !(may_repeat || is_unsent) {
                return Err(Failure::broken(&error));
            }
            lost = Some(Failure::broken(&error));
        }
    }

    async fn connect(&self, base: &BaseUrl) -> Result<Box<Connection>, Failure> {
        match self.dial(base).await {
            Err(Failure::Local(_)) => {
                self.pool.close_idle(Some(Duration::ZERO));
                self.dial(base).await
            }
            other => other,
        }
    }

    async fn dial(&self, base: &BaseUrl) -> Result<Box<Connection>, Failure> {
        let dial = async {
            let socket = TcpStream::connect((base.host.as_str(), base.port)).await?;
            socket.set_nodelay(true)?;
            if !base.tls {
                return Ok(Either::Left(socket));
            }
            let name = ServerName::try_from(base.host.clone()).map_err(std::io::Error::other)?;
            let tls = tokio_rustls::TlsConnector::from(self.settings.tls.clone()).connect(name, socket).await?;
            std::io::Result::Ok(Either::Right(Box::new(tls.into())))
        };
        let transport = tokio::time::timeout(self.settings.connect_timeout, dial).await;
        let transport = transport.map_err(|_| Failure::Unreachable("connecting timed out".to_owned()))?;
        let connection = Connection::over(transport.map_err(|error| Failure::connecting(&base.host, &error))?).await;
        connection.map_err(|error| Failure::broken(&error))
    }
}

/// A body that is read to its end returns its connection to the pool. One that is dropped before that closes the
/// connection, which is how an engine learns that a request is cancelled.
pub struct ReplyBody {
    incoming: Incoming,
    connection: Option<Box<Connection>>,
    /// None if the connection is not to be used again.
    pool: Option<Arc<Pool>>,
    engine: Arc<Engine>,
}

impl ReplyBody {
    /// The next piece of the body. Trailers are dropped.
    pub fn poll_chunk(&mut self, cx: &Context<'_>) -> Poll<Option<Result<Bytes, Failure>>> {
        loop {
            let Some(connection) = &mut self.connection else { return Poll::Ready(None) };
            let frame = ready!(connection.drive(cx, |cx| Pin::new(&mut self.incoming).poll_frame(cx)));
            let ended = frame.is_none() || self.incoming.is_end_stream();
            if ended
                && let Some(connection) = self.connection.take()
                && let Some(pool) = &self.pool
            {
                pool.put(self.engine.base.as_str(), connection);
            }
            match frame {
                Some(Ok(frame)) => {
                    if let Ok(chunk) = frame.into_data() {
                        return Poll::Ready(Some(Ok(chunk)));
                    }
                }
                Some(Err(error)) => return Poll::Ready(Some(Err(Failure::broken(&error)))),
                None => {}
            }
        }
    }

    pub async fn chunk(&mut self) -> Option<Result<Bytes, Failure>> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    pub fn close_at_end(&mut self) {
        self.pool = None;
    }

    /// Whether the last chunk has been taken.
    pub fn is_finished(&self) -> bool {
        self.connection.is_none()
    }
}
