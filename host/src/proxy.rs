//! The public port: takes a client's request, has it placed, sends it on and relays the reply.
//!
//! `inbound` admits and reads a request. `dispatch` tries workers until one answers, each try being a
//! `leg`, or two in `disaggregated` serving. From its first byte on, the reply belongs to `relay`.

mod admission;
mod body;
mod control;
mod disaggregated;
mod dispatch;
mod headers;
mod inbound;
mod leg;
mod logprobs;
mod relay;
mod retries;
mod routes;
mod spans;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::HeaderName;
use parking_lot::Mutex;

use admission::Admission;
pub use admission::AdmissionSettings;
pub use control::empties_cache;
pub use disaggregated::Handoff;
use retries::RetryBudget;
pub use routes::routes;
pub use spans::Tracer;

use crate::budget::Budget;
use crate::feeds::Probes;
use crate::net::{Keys, Upstream};
use crate::routing::Router;
use crate::throttle::Throttle;
use crate::tokenize::Tokenizers;
use crate::trace::Recorder;

pub struct Settings {
    /// Set when prefill and decode run on different workers.
    pub handoff: Option<Handoff>,
    pub admission: AdmissionSettings,
    pub max_payload_bytes: usize,
    pub max_buffered_bytes: usize,
    /// The longest pause in a request's body.
    pub client_timeout: Duration,
    pub first_byte_timeout: Duration,
    pub idle_timeout: Duration,
    pub max_retries: usize,
    pub request_id_headers: Vec<HeaderName>,
    pub client_keys: Keys,
    pub allow_engine_control: bool,
    pub recorder: Option<Recorder>,
    pub tracer: Option<Tracer>,
    pub tokenizers: Tokenizers,
}

pub struct Proxy {
    router: Arc<Router>,
    probes: Arc<Probes>,
    upstream: Upstream,
    admission: Admission,
    buffered: Arc<Budget>,
    retry_budget: RetryBudget,
    failure_log: Mutex<Throttle>,
    draining: AtomicBool,
    settings: Settings,
}

impl Proxy {
    pub fn new(router: Arc<Router>, probes: Arc<Probes>, upstream: Upstream, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            router,
            probes,
            upstream,
            admission: Admission::new(settings.admission),
            buffered: Budget::new(settings.max_buffered_bytes.max(settings.max_payload_bytes)),
            retry_budget: RetryBudget::default(),
            failure_log: Mutex::new(Throttle::new(5.0, 50.0)),
            draining: AtomicBool::new(false),
            settings,
        })
    }

    /// Withdraws readiness. Requests are still served, since a balancer takes a while to notice.
    pub fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }

    pub fn refuse_new_requests(&self) {
        self.admission.close();
    }

    /// Writes out what is left of the recorded trace and of the spans.
    pub fn flush_traces(&self) {
        self.settings.recorder.iter().for_each(Recorder::flush);
        self.settings.tracer.iter().for_each(Tracer::flush);
    }

    /// Requests admitted whose last byte has not been sent.
    pub fn active_requests(&self) -> usize {
        self.admission.active()
    }

    pub fn queued_requests(&self) -> usize {
        self.admission.queued()
    }

    /// Bytes of request bodies in memory.
    pub fn buffered_bytes(&self) -> usize {
        self.buffered.used()
    }
}
