//! What the operator says about a worker.

use std::collections::BTreeMap;

use http::HeaderValue;
use serde::{Deserialize, Serialize};

use super::address::Address;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, utoipa::ToSchema,
)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ranks {
    /// The address decides. If it has no rank, `--dp-aware` may split the worker.
    AsAddressed,
    /// The operator wants the engine to be one worker.
    Whole,
    /// Split by `--dp-aware`. Whoever added the worker knows it by its engine's URL.
    Found,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerSpec {
    pub address: Address,
    pub pool: Pool,
    pub weight: f64,
    pub labels: BTreeMap<String, String>,
    /// The models that the worker serves, for an engine that does not list them.
    pub models: Vec<String>,
    /// SGLang's port for the KV handoff, on a prefill worker.
    pub bootstrap_port: Option<u16>,
    /// The tokens that its cache holds, in place of what its engine says.
    pub kv_capacity: Option<u64>,
    pub ranks: Ranks,
    /// The `Authorization` for control requests, if the engine wants another than for inference.
    pub admin_authorization: Option<HeaderValue>,
}

impl WorkerSpec {
    pub fn new(address: Address, pool: Pool) -> Self {
        Self {
            address,
            pool,
            weight: 1.0,
            labels: BTreeMap::new(),
            models: Vec::new(),
            bootstrap_port: None,
            kv_capacity: None,
            ranks: Ranks::AsAddressed,
            admin_authorization: None,
        }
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

    /// Whether the worker's ranks are left for the engine to tell.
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
