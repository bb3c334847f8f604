//! One server. Each of its data-parallel ranks is a worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use pointsman_protocol::engines::{self, Condition, Conditions, Conversion, Description, Dialect, Features};

use super::address::BaseUrl;
use super::health::Health;
use super::marks::{Confirmation, MarkId, Pause, WeightMark};
use super::model::Model;
use crate::types::Time;

#[derive(Clone, Debug)]
pub struct EngineState {
    pub health: Health,
    /// Why the last probe failed. Kept until the engine is up again.
    pub probe_failure: Option<Arc<str>>,
    /// Down, and timing out rather than refusing: requests already sent will get no answer either.
    pub is_silent: bool,
    /// What the probes show, and what the engine reports of itself.
    pub conditions: Conditions,
    pub pause: Option<Pause>,
    pub update: Option<WeightMark>,
    /// A pause whose mark no longer applies, because the engine has resumed.
    pub ended_pause: Option<MarkId>,
    /// A weight update whose mark no longer applies, because the engine has restarted.
    pub lost_update: Option<MarkId>,
    pub reported_version: Option<Arc<str>>,
    /// The engine lacks the weights that its model should have.
    pub is_stale: bool,
    /// Control requests in flight, which may keep the engine from answering anything else.
    pub control_calls: u32,
    /// When this gateway last sent the engine an abort.
    pub aborted_at: Option<Time>,
    /// Kept while the engine is down, so that its models stay known.
    pub models: Arc<[Model]>,
    /// The engine may have restarted since it listed its models, and so have lost their former names.
    pub may_have_restarted: bool,
    pub dialect: &'static Dialect,
    pub description: Option<Arc<Description>>,
    /// The kind of engine, judged by the format of its gauges.
    pub gauge_format: Option<&'static str>,
    pub gauge_route: Option<&'static str>,
    /// The number of ranks that the engine has reported.
    pub ranks: Option<u32>,
    /// When the engine was last asked for its ranks, unless that request failed.
    pub ranks_asked: Option<Time>,
}

impl EngineState {
    pub fn condition(&self, rank: Option<u32>) -> Condition {
        let observed = |rank| self.conditions.get(&rank).copied().unwrap_or_default();
        let marked = if self.is_stale {
            Condition::Stale
        } else if self.pause.is_some() {
            Condition::Paused
        } else {
            Condition::Serving
        };
        observed(None).max(observed(rank)).max(marked)
    }

    /// Whether the operator has stopped the engine, so that making no tokens is no fault of its own.
    pub fn is_excused(&self) -> bool {
        self.pause.is_some() || self.control_calls > 0
    }

    /// The engine's dialect. Behind a proxy that hides it, the format of the gauges decides.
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
    /// This field and the next are copied from `state`, so that a decision can read them with no lock.
    pub(super) context: AtomicU64,
    pub(super) is_paused: AtomicBool,
}

/// How an engine is doing, for a request that has had nothing from it for a while.
#[derive(Clone, Copy, PartialEq)]
pub enum Pulse {
    Answering,
    /// The engine is meant to make no tokens for now.
    Paused,
    /// The engine is down, and its probes time out. It may only be very busy.
    Silent,
    /// The engine is down, and its port is closed.
    Closed,
}

impl Engine {
    pub(super) fn new(base: BaseUrl) -> Self {
        let state = EngineState {
            health: Health::Starting,
            probe_failure: None,
            is_silent: false,
            conditions: Conditions::new(),
            pause: None,
            update: None,
            ended_pause: None,
            lost_update: None,
            reported_version: None,
            is_stale: false,
            control_calls: 0,
            aborted_at: None,
            models: Arc::default(),
            may_have_restarted: false,
            dialect: &engines::UNKNOWN,
            description: None,
            gauge_format: None,
            gauge_route: None,
            ranks: None,
            ranks_asked: None,
        };
        Self { base, context: state.context().into(), is_paused: false.into(), state: Mutex::new(state) }
    }

    pub fn state(&self) -> EngineState {
        self.state.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.state.lock().health.is_up()
    }

    /// Whether a gateway has paused the engine.
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    /// Whether a gateway has paused the engine, and will see the pause end. That is assumed until the engine is asked.
    pub(crate) fn is_seen_paused(&self) -> bool {
        self.is_paused() && self.state.lock().pause.is_some_and(|pause| pause.confirmation != Confirmation::Unconfirmed)
    }

    pub fn pulse(&self) -> Pulse {
        let state = self.state.lock();
        // SGLang reports a pause in the same way as a hang.
        let reports_pause =
            state.conditions.get(&None) == Some(&Condition::Paused) && !state.dialect.health_waits_for_token;
        match state.health {
            Health::Down { .. } if state.is_silent => Pulse::Silent,
            Health::Down { .. } if state.may_have_restarted => Pulse::Closed,
            _ if state.is_excused() || reports_pause => Pulse::Paused,
            _ => Pulse::Answering,
        }
    }

    pub fn dialect(&self) -> &'static Dialect {
        self.state.lock().dialect
    }

    pub fn likely_dialect(&self) -> &'static Dialect {
        self.state.lock().likely_dialect()
    }

    /// What the engine does with a request's fields.
    pub fn features(&self) -> Features {
        self.state.lock().features()
    }

    /// The most tokens that one request can have, with its output. An engine that does not tell is taken to hold any.
    pub fn context(&self) -> u64 {
        self.context.load(Ordering::Relaxed)
    }

    pub fn known_context(&self) -> Option<u64> {
        Some(self.context()).filter(|tokens| *tokens != u64::MAX)
    }
}
