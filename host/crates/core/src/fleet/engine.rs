//! One server. Each of its data-parallel ranks is a worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use pointsman_protocol::engines::{self, Condition, Conditions, Conversion, Description, Dialect, Features};

use super::address::BaseUrl;
use super::health::Health;
use super::model::Model;
use crate::types::Time;

#[derive(Clone, Debug)]
pub struct EngineState {
    pub health: Health,
    /// Down, and timing out rather than refusing: requests already sent will get no answer either.
    pub is_silent: bool,
    /// What its probes show, and what it reports of itself.
    pub conditions: Conditions,
    /// It has accepted a pause that came through this gateway, and nothing has shown that it has gone on.
    pub was_told_to_pause: bool,
    /// Control requests that it is working on, which may keep it from answering anything else.
    pub control_calls: u32,
    /// Kept while the engine is down, so that its models stay known.
    pub models: Arc<[Model]>,
    /// It may have restarted since it listed them, and so have lost the names that it had before.
    pub may_have_restarted: bool,
    pub dialect: &'static Dialect,
    pub description: Option<Arc<Description>>,
    /// Which engine it is, by the format of its gauges.
    pub gauge_format: Option<&'static str>,
    pub gauge_route: Option<&'static str>,
    /// How many ranks it has said it has.
    pub ranks: Option<u32>,
    /// When it was last asked that, unless the asking failed.
    pub ranks_asked: Option<Time>,
}

impl EngineState {
    pub fn condition(&self, rank: Option<u32>) -> Condition {
        let of = |rank| self.conditions.get(&rank).copied().unwrap_or_default();
        of(None).max(of(rank))
    }

    /// Whether the operator has stopped it, so that making no tokens is no fault of its own.
    pub fn is_excused(&self) -> bool {
        self.was_told_to_pause || self.control_calls > 0
    }

    /// Its dialect, or behind a proxy that hides that, the one that its gauges have.
    pub fn likely_dialect(&self) -> &'static Dialect {
        match self.gauge_format {
            Some(format) if self.dialect.name == engines::UNKNOWN.name => engines::owned_by(format),
            _ => self.dialect,
        }
    }

    pub fn features(&self) -> Features {
        self.description.as_ref().map_or(self.likely_dialect().features, |description| description.features)
    }

    /// See [`Engine::context`].
    pub(super) fn context(&self) -> u64 {
        let listed = self.models.iter().find_map(|model| model.card["max_model_len"].as_u64());
        let described = || self.description.as_ref()?.context;
        listed.or_else(described).filter(|&tokens| tokens > 0).unwrap_or(u64::MAX)
    }

    pub fn conversion(&self) -> Conversion {
        self.description.as_ref().map_or(self.dialect.conversion, |description| description.conversion)
    }
}

#[derive(Debug)]
pub struct Engine {
    pub base: BaseUrl,
    pub(super) state: Mutex<EngineState>,
    /// Follows the state, so that a decision can read it with no lock.
    pub(super) context: AtomicU64,
}

impl Engine {
    pub(super) fn new(base: BaseUrl) -> Self {
        let state = EngineState {
            health: Health::Starting,
            is_silent: false,
            conditions: Conditions::new(),
            was_told_to_pause: false,
            control_calls: 0,
            models: Arc::default(),
            may_have_restarted: false,
            dialect: &engines::UNKNOWN,
            description: None,
            gauge_format: None,
            gauge_route: None,
            ranks: None,
            ranks_asked: None,
        };
        Self { base, context: state.context().into(), state: Mutex::new(state) }
    }

    pub fn state(&self) -> EngineState {
        self.state.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.state.lock().health.is_up()
    }

    pub fn dialect(&self) -> &'static Dialect {
        self.state.lock().dialect
    }

    /// What it is believed to be, and to do with a request's fields.
    pub fn behaviour(&self) -> (&'static Dialect, Features) {
        let state = self.state.lock();
        (state.likely_dialect(), state.features())
    }

    /// The most tokens that one request can have, with its output. An engine that does not tell is taken to hold any.
    pub fn context(&self) -> u64 {
        self.context.load(Ordering::Relaxed)
    }

    pub fn known_context(&self) -> Option<u64> {
        Some(self.context()).filter(|tokens| *tokens != u64::MAX)
    }
}
