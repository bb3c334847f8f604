//! Checks that workers can be in one fleet together, before any of them is added.

use std::collections::{HashMap, HashSet};

use super::address::BaseUrl;
use super::spec::{Pool, WorkerSpec};

/// Ranks count one each.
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
    /// Each engine's pool, and whether its workers are ranks.
    engines: HashMap<BaseUrl, (Pool, bool)>,
    names: HashSet<String>,
    others: usize,
}

impl Census {
    /// For some engines of a fleet that has so many workers besides theirs.
    pub fn beside(others: usize) -> Self {
        Self { others, ..Self::default() }
    }

    /// Says whether the worker is new to the census.
    pub fn count(&mut self, spec: &WorkerSpec) -> Result<bool, Box<Conflict>> {
        let (base, has_rank) = (&spec.address.base, spec.address.rank.is_some());
        let (pool, has_ranks) = *self.engines.entry(base.clone()).or_insert((spec.pool, has_rank));
        let is_new = self.names.insert(spec.name());
        Err(Box::new(match () {
            () if pool != spec.pool => Conflict::TwoPools(base.clone(), pool, spec.pool),
            () if has_ranks != has_rank => Conflict::Ranks(base.clone()),
            () if self.others + self.names.len() > MAX_WORKERS => FleetFull.into(),
            () => return Ok(is_new),
        }))
    }
}
