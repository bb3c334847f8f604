//! What the public port's requests share.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use tokio::sync::Semaphore;

use super::access::Access;
use crate::config::plan::Handoff;
use crate::control::broadcast::Broadcaster;
use crate::net::{Upstream, WorkerKeys};
use crate::pipeline::{Owners, Pipeline};

/// The limit on questions to engines holds over all requests, since any client can name a response that does not exist.
pub const CONCURRENT_QUESTIONS: usize = 64;

/// Commands need a limit of their own, since a command goes on when its client leaves.
pub const CONCURRENT_COMMANDS: usize = 64;

pub struct Settings {
    /// Set when prefill and decode run on different workers.
    pub handoff: Option<Handoff>,
    pub max_payload_bytes: usize,
    /// The longest pause in a request's body.
    pub client_timeout: Duration,
    pub first_byte_timeout: Duration,
    pub idle_timeout: Duration,
    /// The longest silence in a stream.
    pub keepalive: Option<Duration>,
    pub may_retry: bool,
    pub continues_streams: bool,
    pub request_id_headers: Vec<HeaderName>,
    pub access: Access,
    pub worker_keys: Arc<WorkerKeys>,
}

pub struct Proxy {
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) upstream: Arc<Upstream>,
    /// Kept only if clients may abort requests.
    pub(super) owners: Option<Arc<Owners>>,
    /// Limits the questions to engines about what they have stored.
    pub(super) questions: Semaphore,
    pub(super) broadcaster: Arc<Broadcaster>,
    pub(super) commands: Arc<Semaphore>,
    pub(super) settings: Settings,
}

impl Proxy {
    pub fn new(
        pipeline: Arc<Pipeline>,
        upstream: Arc<Upstream>,
        broadcaster: Arc<Broadcaster>,
        settings: Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            pipeline,
            upstream,
            owners: settings.access.allows_some_control().then(Arc::default),
            questions: Semaphore::new(CONCURRENT_QUESTIONS),
            broadcaster,
            commands: Arc::new(Semaphore::new(CONCURRENT_COMMANDS)),
            settings,
        })
    }
}
