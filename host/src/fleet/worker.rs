//! Engines and workers. An engine is one server; each of its data-parallel ranks is a worker.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use http::HeaderValue;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Address, BaseUrl, Breaker, Health};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pool {
    #[default]
    Regular,
    Prefill,
    Decode,
}

impl Pool {
    pub const ALL: [Self; 3] = [Self::Regular, Self::Prefill, Self::Decode];

    pub fn name(self) -> &'static str {
        match self {
            Self::Regular => "regular",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

/// How a worker comes to be a rank, or not to be one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranks {
    /// By its address. If that has no rank, `--dp-aware` may split it.
    AsAddressed,
    /// The operator wants the engine to be one worker.
    Whole,
    /// Split by `--dp-aware`. Whoever added it knows it by its engine's URL.
    Found,
}

/// What the operator says about one worker.
#[derive(Clone, Debug, PartialEq)]
pub struct WorkerSpec {
    pub address: Address,
    pub pool: Pool,
    pub weight: f64,
    pub labels: BTreeMap<String, String>,
    /// The models it serves, for an engine that does not list them.
    pub models: Vec<String>,
    /// SGLang's port for the KV handoff, on a prefill worker.
    pub bootstrap_port: Option<u16>,
    pub ranks: Ranks,
}

impl WorkerSpec {
    pub fn new(address: Address, pool: Pool) -> Self {
        let (labels, models) = Default::default();
        Self { address, pool, weight: 1.0, labels, models, bootstrap_port: None, ranks: Ranks::AsAddressed }
    }

    /// The base URL, with `@RANK` for a rank.
    pub fn name(&self) -> String {
        match self.address.rank {
            Some(rank) => format!("{}@{rank}", self.address.base),
            None => self.address.base.to_string(),
        }
    }

    /// One worker for each rank, unless the address already names one.
    pub fn with_ranks(self, ranks: impl IntoIterator<Item = u32>) -> Vec<Self> {
        if self.address.rank.is_some() {
            return vec![self];
        }
        let at = |rank| Self { address: Address { rank: Some(rank), ..self.address.clone() }, ..self.clone() };
        ranks.into_iter().map(at).collect()
    }

    /// The workers of an engine with `size` ranks. A lone rank is not named.
    pub fn data_parallel(self, size: u32) -> Vec<Self> {
        if size > 1 { self.with_ranks(0..size) } else { vec![self] }
    }

    /// Whether its ranks are left for the engine to tell.
    pub fn follows_engine(&self) -> bool {
        self.ranks == Ranks::Found || (self.ranks == Ranks::AsAddressed && self.address.rank.is_none())
    }

    /// All the workers, with these settings, of an engine that says it has `size` ranks.
    pub fn with_found_ranks(mut self, size: u32) -> Vec<Self> {
        self.address.rank = None;
        self.ranks = if size > 1 { Ranks::Found } else { Ranks::AsAddressed };
        self.data_parallel(size)
    }
}

/// One entry of an engine's `/v1/models`.
#[derive(Clone, Debug)]
pub struct Model {
    pub id: Arc<str>,
    /// Other names that the engine accepts for it.
    pub aliases: Vec<Arc<str>>,
    pub is_adapter: bool,
    /// The entry with every field that the engine gave.
    pub card: serde_json::Value,
}

impl Model {
    pub fn from_card(card: serde_json::Value) -> Option<Self> {
        let aliases = card["aliases"].as_array().into_iter().flatten().filter_map(|alias| alias.as_str());
        Some(Self {
            id: card["id"].as_str()?.into(),
            aliases: aliases.map(Arc::from).collect(),
            is_adapter: card["parent"].is_string(),
            card,
        })
    }

    pub fn named(id: &str) -> Self {
        let card = serde_json::json!({"id": id, "object": "model"});
        Self { id: id.into(), aliases: Vec::new(), is_adapter: false, card }
    }
}

#[derive(Clone, Debug, Default)]
pub struct EngineState {
    pub health: Health,
    /// Down, and timing out rather than refusing: requests already sent will get no answer either.
    pub silent: bool,
    /// Kept while the engine is down, so that its models stay known.
    pub models: Arc<[Model]>,
    pub is_sglang: bool,
    /// Which engine it is, by the format of its gauges.
    pub kind: Option<&'static str>,
    pub gauge_route: Option<&'static str>,
    /// How many ranks it has said it has.
    pub ranks: Option<u32>,
    /// When it was last asked that, unless the asking failed.
    pub ranks_asked_ms: Option<f64>,
}

#[derive(Debug)]
pub struct Engine {
    pub base: BaseUrl,
    pub(super) state: Mutex<EngineState>,
    pub(super) ranks: Mutex<Vec<Weak<Standing>>>,
}

impl Engine {
    pub fn state(&self) -> EngineState {
        self.state.lock().clone()
    }

    /// The slots of its workers.
    pub fn slots(&self) -> Vec<usize> {
        self.ranks.lock().iter().filter_map(Weak::upgrade).map(|standing| standing.slot).collect()
    }
}

/// What outlives a change to a worker's settings, and its removal while requests still run.
#[derive(Debug)]
pub(super) struct Standing {
    pub slot: usize,
    pub breaker: Mutex<Breaker>,
    /// The most requests in flight since the engine's last report.
    pub peak: AtomicU32,
    pub free_slots: Arc<Mutex<Vec<usize>>>,
}

impl Drop for Standing {
    fn drop(&mut self) {
        self.free_slots.lock().push(self.slot);
    }
}

#[derive(Debug)]
pub struct Worker {
    /// A hash of the name, so the same on every replica and after every restart.
    pub id: u64,
    pub name: Arc<str>,
    pub spec: WorkerSpec,
    pub engine: Arc<Engine>,
    pub(super) standing: Arc<Standing>,
}

impl Worker {
    pub(super) fn new(spec: WorkerSpec, engine: Arc<Engine>, standing: Arc<Standing>) -> Self {
        let name = spec.name();
        Self { id: xxh3_64(name.as_bytes()), name: name.into(), spec, engine, standing }
    }

    /// A small number that no other worker has while this one is referred to. Tables are indexed by it.
    pub fn slot(&self) -> usize {
        self.standing.slot
    }

    pub fn breaker(&self) -> Breaker {
        *self.standing.breaker.lock()
    }

    pub fn note_in_flight(&self, in_flight: u32) {
        self.standing.peak.fetch_max(in_flight, Ordering::Relaxed);
    }

    /// The most that was noted since the last call. The next period starts from `in_flight`.
    pub fn take_peak(&self, in_flight: u32) -> u32 {
        self.standing.peak.swap(in_flight, Ordering::Relaxed).max(in_flight)
    }

    pub fn authorization(&self) -> Option<&HeaderValue> {
        self.spec.address.authorization.as_ref()
    }

    pub fn models(&self) -> Arc<[Model]> {
        if self.spec.models.is_empty() {
            self.engine.state().models
        } else {
            self.spec.models.iter().map(|id| Model::named(id)).collect()
        }
    }

    /// The first model that is not an adapter.
    pub fn base_model(&self) -> Option<Arc<str>> {
        self.models().iter().find(|model| !model.is_adapter).map(|model| model.id.clone())
    }

    pub fn is_healthy(&self) -> bool {
        self.engine.state().health.is_up() && !self.breaker().is_open()
    }

    /// An operator's label, or one of those that every worker has.
    pub fn label(&self, name: &str) -> Option<String> {
        self.spec.labels.get(name).cloned().or_else(|| match name {
            "url" => Some(self.engine.base.to_string()),
            "rank" => self.spec.address.rank.map(|rank| rank.to_string()),
            "model" => self.base_model().map(|id| id.to_string()),
            _ => None,
        })
    }
}
