//! A connection, plain or TLS, that gives up on a peer that stops reading.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};
use tokio_rustls::TlsStream;
use tokio_util::either::Either;

use super::activity::Activity;

pub type Transport = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Without this, a client that never reads would keep its worker's request open for ever.
pub struct WriteTimeout {
    inner: Transport,
    limit: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
    /// Is told when bytes arrive.
    activity: Option<Activity>,
}

impl WriteTimeout {
    pub fn new(inner: Transport, limit: Duration, activity: Option<Activity>) -> Self {
        Self { inner, limit, stalled: None, activity }
    }

    /// Closes with a reset, which the peer reads as an error.
    pub fn reset(self) {
        let socket = match &self.inner {
            Either::Left(socket) => socket,
            Either::Right(tls) => tls.get_ref().0,
        };
        _ = socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO));
    }

    fn timed<T>(&mut self, cx: &mut Context<'_>, write: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if write.is_ready() {
            self.stalled = None;
            return write;
        }
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.inner).poll_read(cx, buf));
        if let Some(activity) = &self.activity {
            activity.bytes_arrived();
        }
        Poll::Ready(read)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.inner).poll_write(cx, buf);
        self.timed(cx, write)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let write = Pin::new(&mut self.inner).poll_write_vectored(cx, bufs);
        self.timed(cx, write)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.inner).poll_flush(cx) {
            Poll::Pending => self.timed(cx, Poll::Pending),
            done => done,
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shutdown = Pin::new(&mut self.inner).poll_shutdown(cx);
        self.timed(cx, shutdown)
    }
}
