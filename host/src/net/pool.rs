//! Connections to workers, and the idle ones kept for the next request.
//!
//! A connection has no task of its own. Whoever uses it drives it, so a chunk goes from the worker's
//! socket to the client's in one wake-up, and dropping a request closes its connection at once.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::task::AtomicWaker;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::stream::Transport;

const MAX_IDLE_PER_ENGINE: usize = 1024;
/// The limit on a reply's headers too.
const MAX_BUFFER_BYTES: usize = 64 << 10;

pub struct Connection {
    pub sender: http1::SendRequest<Full<Bytes>>,
    /// None once it has closed.
    driver: Option<Pin<Box<dyn Future<Output = hyper::Result<()>> + Send + Sync>>>,
    bell: Arc<Bell>,
    waker: Waker,
}

/// hyper's two halves wake each other at every step. Here both are polled in one loop, so this keeps
/// those wake-ups from the scheduler, and passes on only the ones that come from the socket.
#[derive(Default)]
struct Bell {
    state: AtomicU8,
    task: AtomicWaker,
}

const POLLING: u8 = 1;
const RUNG: u8 = 2;

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.fetch_or(RUNG, Ordering::AcqRel) & POLLING == 0 {
            self.task.wake();
        }
    }
}

impl Connection {
    pub async fn over(transport: Transport) -> hyper::Result<Box<Self>> {
        let mut http = http1::Builder::new();
        let (sender, driver) = http.max_buf_size(MAX_BUFFER_BYTES).handshake(TokioIo::new(transport)).await?;
        let bell = Arc::new(Bell::default());
        Ok(Box::new(Self { sender, driver: Some(Box::pin(driver.with_upgrades())), waker: bell.clone().into(), bell }))
    }

    /// Runs the connection until `wanted`, which waits on a reply or a piece of one, is ready.
    pub fn drive<T>(&mut self, cx: &Context<'_>, mut wanted: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        let mut inner = Context::from_waker(&self.waker);
        self.bell.task.register(cx.waker());
        // Bounded, so that a connection that is always ready still lets other tasks run.
        for _ in 0..8 {
            self.bell.state.store(POLLING, Ordering::Release);
            if self.driver.as_mut().is_some_and(|driver| driver.as_mut().poll(&mut inner).is_ready()) {
                // An error also reaches whoever waits for the reply.
                self.driver = None;
            }
            let result = wanted(&mut inner);
            if self.bell.state.swap(0, Ordering::AcqRel) & RUNG == 0 || result.is_ready() {
                return result;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Lets hyper finish the last exchange or notice a close, and says whether it can take another.
    fn is_reusable(&mut self) -> bool {
        _ = self.drive(&Context::from_waker(Waker::noop()), |_| Poll::<()>::Pending);
        self.driver.is_some() && self.sender.is_ready()
    }
}

/// Each with the time when it was last used, oldest first.
type Idle = VecDeque<(Instant, Box<Connection>)>;

pub struct Pool {
    /// By base URL.
    idle: Mutex<HashMap<Box<str>, Idle>>,
    idle_timeout: Duration,
}

impl Pool {
    pub fn new(idle_timeout: Duration) -> Self {
        Self { idle: Mutex::default(), idle_timeout }
    }

    pub fn take(&self, base: &str) -> Option<Box<Connection>> {
        loop {
            let (since, mut connection) = self.idle.lock().get_mut(base)?.pop_back()?;
            if since.elapsed() < self.idle_timeout && connection.is_reusable() {
                return Some(connection);
            }
        }
    }

    pub fn put(&self, base: &str, mut connection: Box<Connection>) {
        if !connection.is_reusable() {
            return;
        }
        let mut idle = self.idle.lock();
        match idle.get_mut(base) {
            Some(kept) if kept.len() >= MAX_IDLE_PER_ENGINE => {}
            Some(kept) => kept.push_back((Instant::now(), connection)),
            None => _ = idle.insert(base.into(), [(Instant::now(), connection)].into()),
        }
    }

    /// Closes the connections that have been idle for `at_least`, or for the pool's own timeout.
    pub fn close_idle(&self, at_least: Option<Duration>) {
        let limit = at_least.unwrap_or(self.idle_timeout);
        let mut closing = Vec::new();
        self.idle.lock().retain(|_, kept| {
            closing.extend(kept.drain(..kept.partition_point(|(since, _)| since.elapsed() >= limit)));
            !kept.is_empty()
        });
    }
}
