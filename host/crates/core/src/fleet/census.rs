//! Checks that workers can be in one fleet together, before any of them is added.

use std::collections::{HashMap, HashSet};

use super::address::BaseUrl;
use super::spec::{Pool, WorkerSpec};

/// Each rank counts as one worker.
pub const MAX_WORKERS: usize = 16_384;

#[derive(Debug, thiserror::Error)]
#[error("the fleet is at its limit of {MAX_WORKERS} workers")]
pub struct FleetFull;

#[derive(Debug, thiserror::Error)]
pub enum Conflict {
    #[error("{0} cannot be in both the {first} and the {second} pool", first = .1.name(), second = .2.name())]
    TwoPools(BaseUrl, Pool, Pool),
    #[error("{0} cannot be a worker both with and without ranks, or its load would be counted in two places")]
    Ranks(BaseUrl),
    #[error(transparent)]
    Full(#[from] FleetFull),
}

#[derive(Default)]
pub struct Census {
    engines: HashMap<BaseUrl, CountedEngine>,
    names: HashSet<String>,
    /// The fleet's workers that the census does not cover.
    others: usize,
}

/// What all the workers of one engine must agree on.
#[derive(Clone, Copy)]
struct CountedEngine {
    pool: Pool,
    has_ranks: bool,
}

impl Census {
    /// A census of some engines, in a fleet that has `others` workers besides theirs.
    pub fn beside(others: usize) -> Self {
        Self { others, ..Self::default() }
    }

    /// Says whether the worker is new to the census.
    pub fn count(&mut self, spec: &WorkerSpec) -> Result<bool, Box<Conflict>> {
        let base = &spec.address.base;
        let has_ranks = spec.address.rank.is_some();
        let engine = *self.engines.entry(base.clone()).or_insert(CountedEngine { pool: spec.pool, has_ranks });
        let is_new = self.names.insert(spec.name());

        if engine.pool != spec.pool {
            return Err(Box::new(Conflict::TwoPools(base.clone(), engine.pool, spec.pool)));
        }
        if engine.has_ranks != has_ranks {
            return Err(Box::new(Conflict::Ranks(base.clone())));
        }
        if self.others + self.names.len() > MAX_WORKERS {
            return Err(Box::new(FleetFull.into()));
        }
        Ok(is_new)
    }
}
