//! A worker as the record keeps it: its settings, and of its labels and keys only those that its source has not given it.

use std::collections::BTreeMap;

use pointsman_core::fleet::{Address, Pool, Ranks, WorkerSpec};
use serde::{Deserialize, Serialize};

use crate::net::{Keys, Sealed};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptWorker {
    pub rank: Option<u32>,
    ranks: Ranks,
    pool: Pool,
    weight: f64,
    /// A label without a value has been taken away.
    labels: BTreeMap<String, Option<String>>,
    models: Vec<String>,
    bootstrap_port: Option<u16>,
    kv_capacity: Option<u64>,
    key: Option<Sealed>,
    admin_key: Option<Sealed>,
}

impl KeptWorker {
    /// `given` is what its source says of it, if it has one. Its keys are sealed with one of the `admins`.
    pub fn new(spec: &WorkerSpec, given: Option<&WorkerSpec>, admins: &Keys) -> Self {
        let bare = WorkerSpec::new(Address { authorization: None, ..spec.address.clone() }, spec.pool);
        let given = given.unwrap_or(&bare);
        let names = spec.labels.keys().chain(given.labels.keys());
        let changed = names.filter(|name| spec.labels.get(*name) != given.labels.get(*name));
        let seal =
            |own: &Option<_>, given: &Option<_>| if own == given { None } else { Sealed::new(own.as_ref()?, admins) };
        Self {
            rank: spec.address.rank,
            ranks: spec.ranks,
            pool: spec.pool,
            weight: spec.weight,
            labels: changed.map(|name| (name.clone(), spec.labels.get(name).cloned())).collect(),
            models: spec.models.clone(),
            bootstrap_port: spec.bootstrap_port,
            kv_capacity: spec.kv_capacity,
            key: seal(&spec.address.authorization, &given.address.authorization),
            admin_key: seal(&spec.admin_authorization, &given.admin_authorization),
        }
    }

    /// `spec` is what its source says of it, or else only its address. None if a key cannot be unsealed.
    pub fn onto(&self, mut spec: WorkerSpec, admins: &Keys) -> Option<WorkerSpec> {
        if let Some(key) = &self.key {
            spec.address.authorization = Some(key.open(admins)?);
        }
        if let Some(key) = &self.admin_key {
            spec.admin_authorization = Some(key.open(admins)?);
        }
        for (name, label) in &self.labels {
            match label {
                Some(label) => spec.labels.insert(name.clone(), label.clone()),
                None => spec.labels.remove(name),
            };
        }
        spec.address.rank = self.rank;
        let &Self { ranks, pool, weight, bootstrap_port, kv_capacity, .. } = self;
        Some(WorkerSpec { ranks, pool, weight, bootstrap_port, kv_capacity, models: self.models.clone(), ..spec })
    }
}
