//! What the admin routes answer. The commands read these same types, and `/openapi.json` is made from them.

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_core::cache::events::CacheSource;
use pointsman_core::cluster::accounting::Estimate;
use pointsman_core::fleet::Pool;
use pointsman_core::policy::decisions::{Case, Decision, DecisionDetail};
use pointsman_core::policy::{Kind, PolicySettings};
use pointsman_core::routing::{FilterStatus, PolicyStatus};
use pointsman_wasm::builtins;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Number, Value};
use utoipa::ToSchema;

pub use super::waiters::Waiter;
pub use crate::control::{Replica, TrialStatus};
pub use crate::recording::UnservedRequest;

pub const REPLICAS_UNLISTED: &str = "the replicas cannot be listed";

/// How far the policies and filters have got.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Rollout {
    /// Goes up with each change.
    pub revision: u64,
    /// With --share-policy, each replica's revision. Empty while their server is down.
    pub replicas: Vec<Replica>,
    /// In the answer to a change that has replaced a filter, will not last, or does not reach the other replicas. In
    /// any answer while the replica is not in step with them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PolicyReply {
    #[serde(flatten)]
    pub status: PolicyStatus,
    #[serde(flatten)]
    pub rollout: Rollout,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PolicyList {
    pub live: Vec<PolicyStatus>,
    pub builtins: Vec<Builtin>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Builtin {
    pub name: String,
    pub summary: String,
}

impl Builtin {
    fn all(kind: Kind) -> Vec<Self> {
        builtins::of(kind)
            .iter()
            .map(|builtin| Self { name: builtin.name.into(), summary: builtin.summary.into() })
            .collect()
    }
}

impl PolicyList {
    pub fn new(live: Vec<PolicyStatus>) -> Self {
        Self { live, builtins: Builtin::all(Kind::Policy) }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FilterList {
    pub live: Vec<FilterStatus>,
    /// Which configured filters have been replaced or removed by a push.
    pub overrides: Vec<String>,
    pub builtins: Vec<Builtin>,
    #[serde(flatten)]
    pub rollout: Rollout,
}

impl FilterList {
    pub fn new(live: Vec<FilterStatus>, overrides: Vec<String>, rollout: Rollout) -> Self {
        Self { live, overrides, builtins: Builtin::all(Kind::Filter), rollout }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Decisions {
    /// Each list has the oldest first.
    pub decisions: Vec<DecisionDetail>,
    /// The requests of that id that wait in the gateway now.
    pub waiting: Vec<Waiter>,
    /// The requests of that id that failed, were refused or were given up, with or without a decision.
    pub unserved: Vec<UnservedRequest>,
}

/// What `explain --save` writes.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Cases {
    pub version: u32,
    pub decisions: Vec<Case>,
    /// Each long setting once, under the text that stands for it in the decisions.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schema(value_type = Object)]
    pub long_settings: Map<String, Value>,
}

impl Cases {
    pub const VERSION: u32 = 1;

    pub fn of(decisions: &[Arc<Decision>]) -> Self {
        let mut long_settings = Map::new();
        for settings in decisions.iter().flat_map(|decision| decision.settings()) {
            for (key, long) in settings.long() {
                let shown = settings.shown()[key].as_str().unwrap_or_default();
                long_settings.entry(shown).or_insert_with(|| long.value());
            }
        }
        Self {
            version: Self::VERSION,
            decisions: decisions.iter().map(|decision| Case::of(decision)).collect(),
            long_settings,
        }
    }

    /// The settings of one of its decisions, with the long ones in full.
    pub fn whole(&self, shown: &Map<String, Value>) -> PolicySettings {
        let whole =
            |value: &Value| value.as_str().and_then(|text| self.long_settings.get(text)).unwrap_or(value).clone();
        PolicySettings::default().with(shown.iter().map(|(key, value)| (key.clone(), whole(value))))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct WorkerList {
    pub workers: Vec<WorkerInfo>,
    pub total: usize,
    pub stats: PoolSizes,
    /// Why sessions do not take turns on some workers or on any, in a sentence for each cause.
    pub admission_gaps: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PoolSizes {
    pub prefill_count: usize,
    pub decode_count: usize,
    pub regular_count: usize,
}

/// A worker, with the fields of both SMG and vllm-router, and never a key.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Worker)]
pub struct WorkerInfo {
    /// The same on every replica and after a restart.
    // A string, since many JSON readers round a 64-bit number.
    pub id: String,
    /// Ends in @RANK for a data-parallel rank.
    pub url: Arc<str>,
    /// The engine's own URL, which can be dialled.
    pub base_url: String,
    pub rank: Option<u32>,
    pub worker_type: Pool,
    /// The worker's base model.
    pub model_id: Arc<str>,
    /// The models that the operator gave the worker.
    pub models: Vec<String>,
    /// All the models that the worker serves.
    pub served_models: Vec<Arc<str>>,
    pub is_healthy: bool,
    /// The worker gets no new requests, since it has been drained or removed.
    pub draining: bool,
    /// What its engine reports, or what its last weight update was called.
    pub weight_version: Option<Arc<str>>,
    /// `pending`, `ready`, `not_ready`, or `removed` until its last request ends.
    pub status: String,
    /// What the engine shows of itself: `serving`, `busy`, `paused`, `asleep`, `faulted` or `stale`.
    pub condition: String,
    /// Requests in flight.
    pub load: u32,
    pub weight: f64,
    pub labels: BTreeMap<String, String>,
    pub bootstrap_port: Option<u16>,
    /// The tokens that its cache holds, as it was given or as its engine says.
    pub kv_capacity: Option<u64>,
    #[schema(value_type = f64)]
    pub priority: Number,
    #[schema(value_type = f64)]
    pub cost: Number,
    pub connection_mode: String,
    /// The engine's owned_by.
    pub runtime_type: Option<String>,
    /// Always null: changes are made at once.
    pub job_status: Option<String>,
    /// vllm, sglang, llamacpp, trtllm, triton or dynamo by its gauges, or else runtime_type.
    pub engine: Option<String>,
    /// Null without a fresh report.
    pub gauges: Option<EngineGauges>,
    pub cache: CacheInfo,
    pub estimates: Estimates,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct EngineGauges {
    pub route: Option<String>,
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    pub external: Option<f64>,
    pub kv_usage: Option<f64>,
    pub adapters: Option<Vec<String>>,
}

/// The counts are over the replies that report cached tokens.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct CacheInfo {
    pub source: CacheSource,
    pub prompt_tokens: u64,
    pub predicted_tokens: u64,
    pub reported_tokens: u64,
}

/// Figures that start from a default and are learned from replies.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Estimates {
    pub prefill_tokens_per_second: Estimate,
    pub cache_capacity_tokens: Estimate,
    pub bytes_per_token: Estimate,
}
