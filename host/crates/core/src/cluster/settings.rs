//! The limits and choices that routing runs with.

use http::HeaderName;
use pointsman_protocol::gauges::Selector;

use crate::fleet::{BreakerSettings, Pool, Thresholds};
use crate::types::{Millis, Tokens};

/// What becomes of a request for which the policy gives no decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFault {
    /// Send it to the worker with the fewest requests in flight.
    Fallback,
    /// Answer 503, for a policy that is a gate.
    Reject,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub health: Thresholds,
    pub breaker: Option<BreakerSettings>,
    pub on_fault: OnFault,
    /// Whether prefill and decode run on different workers.
    pub is_disaggregated: bool,
    pub max_held_requests: usize,
    pub max_held_bytes: usize,
    /// How many held requests may wait for a cache. They must leave others room in every limit that they share.
    pub max_cache_waiters: usize,
    pub max_cache_waiter_bytes: usize,
    pub max_hold: Millis,
    /// How long a request waits for its model to have a worker.
    pub worker_wait: Millis,
    pub index_bytes: usize,
    /// What a worker is taken to cache until its replies show otherwise.
    pub worker_cache_tokens: Tokens,
    pub max_sessions: usize,
    pub session_idle: Millis,
    /// Headers that name a session, besides the known clients'.
    pub session_headers: Vec<HeaderName>,
    /// Headers that the gateway takes out of requests before any rule sees them.
    pub removed_headers: Vec<HeaderName>,
    /// Other workers that one request may try.
    pub max_retries: usize,
    pub keeps_client_values: bool,
    /// The engines' metrics that rules can read as gauges, by these names.
    pub engine_metrics: Vec<(String, Selector)>,
}

impl Settings {
    /// The pools that requests are placed in.
    pub fn pools(&self) -> &'static [Pool] {
        if self.is_disaggregated { &[Pool::Prefill, Pool::Decode] } else { &[Pool::Regular] }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            health: Thresholds { failures: 3, successes: 2 },
            breaker: Some(BreakerSettings::default()),
            on_fault: OnFault::Fallback,
            is_disaggregated: false,
            max_held_requests: 4096,
            max_held_bytes: 512 << 20,
            max_cache_waiters: 3072,
            max_cache_waiter_bytes: 384 << 20,
            max_hold: Millis(240_000.0),
            worker_wait: Millis(25_000.0),
            index_bytes: 128 << 20,
            // On the high side: a reported miss corrects it at once, while a hit on something that
            // we have given up on comes only by chance.
            worker_cache_tokens: Tokens(2_000_000),
            max_sessions: 500_000,
            session_idle: Millis(7_200_000.0),
            session_headers: Vec::new(),
            removed_headers: Vec::new(),
            max_retries: 5,
            keeps_client_values: false,
            engine_metrics: Vec::new(),
        }
    }
}
