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
    wakeups: Arc<ConnectionWaker>,
    /// `wakeups` as a `Waker`, made once.
    waker: Waker,
}

/// hyper's two halves wake each other at every step. Here both are polled in one loop, so this keeps
/// those wake-ups from the scheduler, and passes on only the ones that come from the socket.
#[derive(Default)]
struct ConnectionWaker {
    state: AtomicU8,
    task: AtomicWaker,
}

const POLLING: u8 = 1;
const WOKEN: u8 = 2;

impl Wake for ConnectionWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.fetch_or(WOKEN, Ordering::AcqRel) & POLLING == 0 {
            self.task.wake();
        }
    }
}

impl Connection {
    pub async fn over(transport: Transport) -> hyper::Result<Box<Self>> {
        let mut http = http1::Builder::new();
        let (sender, driver) = http.max_buf_size(MAX_BUFFER_BYTES).handshake(TokioIo::new(transport)).await?;
        let wakeups = Arc::new(ConnectionWaker::default());
        let waker = wakeups.clone().into();
        Ok(Box::new(Self { sender, driver: Some(Box::pin(driver.with_upgrades())), wakeups, waker }))
    }

    /// Runs the connection until `wanted`, which waits on a reply or a piece of one, is ready.
    pub fn drive<T>(&mut self, cx: &Context<'_>, mut wanted: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        let mut inner = Context::from_waker(&self.waker);
        self.wakeups.task.register(cx.waker());
        // Bounded, so that a connection that is always ready still lets other tasks run.
        for _ in 0..8 {
            self.wakeups.state.store(POLLING, Ordering::Release);
            if self.driver.as_mut().is_some_and(|driver| driver.as_mut().poll(&mut inner).is_ready()) {
                // An error also reaches whoever waits for the reply.
                self.driver = None;
            }
            let result = wanted(&mut inner);
            if self.wakeups.state.swap(0, Ordering::AcqRel) & WOKEN == 0 || result.is_ready() {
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

struct Idle {
    since: Instant,
    connection: Box<Connection>,
}

pub struct Pool {
    /// By base URL, oldest first.
    idle: Mutex<HashMap<Box<str>, VecDeque<Idle>>>,
    idle_timeout: Duration,
}

impl Pool {
    pub fn new(idle_timeout: Duration) -> Self {
        Self { idle: Mutex::default(), idle_timeout }
    }

    pub fn take(&self, base: &str) -> Option<Box<Connection>> {
        loop {
            let Idle { since, mut connection } = self.idle.lock().get_mut(base)?.pop_back()?;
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
            Some(kept) => kept.push_back(Idle { since: Instant::now(), connection }),
            None => _ = idle.insert(base.into(), [Idle { since: Instant::now(), connection }].into()),
        }
    }

    /// Closes the connections that have been idle for `at_least`, or for the pool's own timeout.
    pub fn close_idle(&self, at_least: Option<Duration>) {
        let limit = at_least.unwrap_or(self.idle_timeout);
        // Dropping a connection closes it, which is left until the lock is free.
        let mut closing = Vec::new();
        self.idle.lock().retain(|_, kept| {
            closing.extend(kept.drain(..kept.partition_point(|idle| idle.since.elapsed() >= limit)));
            !kept.is_empty()
        });
    }
}
