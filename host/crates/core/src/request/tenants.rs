//! Whose a request is.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Debug)]
pub struct Tenant {
    pub name: Arc<str>,
    /// The bits of a float.
    weight: AtomicU64,
    /// It is 0 without a cap.
    max_in_flight: AtomicU32,
    /// Its sessions are its own, whatever names other tenants give theirs.
    is_kept_apart: bool,
    /// The same on every replica.
    pub(crate) id: u64,
}

impl Tenant {
    pub fn new(name: &str, weight: f64, max_in_flight: Option<u32>) -> Arc<Self> {
        let tenant = Self::with_separation(name, false);
        tenant.amend(weight, max_in_flight);
        tenant
    }

    /// Of weight 1, and with no cap.
    pub fn with_separation(name: &str, is_kept_apart: bool) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            weight: 1.0_f64.to_bits().into(),
            max_in_flight: 0.into(),
            is_kept_apart,
            id: xxh3_64(name.as_bytes()),
        })
    }

    /// It applies to the requests that wait too. Under an old, lower cap, newer ones would pass them for ever.
    pub fn amend(&self, weight: f64, max_in_flight: Option<u32>) {
        self.weight.store(weight.to_bits(), Ordering::Relaxed);
        self.max_in_flight.store(max_in_flight.unwrap_or(0), Ordering::Relaxed);
    }

    pub fn weight(&self) -> f64 {
        f64::from_bits(self.weight.load(Ordering::Relaxed))
    }

    pub fn max_in_flight(&self) -> Option<u32> {
        Some(self.max_in_flight.load(Ordering::Relaxed)).filter(|cap| *cap > 0)
    }
}

/// Who has sent a request.
#[derive(Clone, Default)]
pub struct Caller {
    pub tenant: Option<Arc<Tenant>>,
    /// Higher goes first.
    pub priority: i8,
    /// Some requests have tenants, so those that have none count as one more.
    pub is_among_tenants: bool,
}

impl Caller {
    pub fn new(tenant: Option<Arc<Tenant>>, priority: i8) -> Self {
        Self { is_among_tenants: tenant.is_some(), tenant, priority }
    }

    /// It is 0 without a tenant.
    pub fn tenant_id(&self) -> u64 {
        self.tenant.as_ref().map_or(0, |tenant| tenant.id)
    }

    /// Whose part of a [`Budget`](crate::types::Budget) the request takes. None where there are no tenants to share it.
    pub fn account(&self) -> Option<u64> {
        self.is_among_tenants.then(|| self.tenant_id())
    }

    pub fn weight(&self) -> f64 {
        self.tenant.as_ref().map_or(1.0, |tenant| tenant.weight())
    }

    pub fn max_in_flight(&self) -> Option<u32> {
        self.tenant.as_ref()?.max_in_flight()
    }

    /// What the gateway knows a session by. A tenant's is a digest, so that no other can make up a name that has the same.
    pub fn session_hash(&self, name: &str) -> u64 {
        let Some(tenant) = self.tenant.as_ref().filter(|tenant| tenant.is_kept_apart) else {
            return xxh3_64(name.as_bytes());
        };
        let length = (tenant.name.len() as u64).to_le_bytes();
        xxh3_64(&Sha256::new_with_prefix(length).chain_update(&*tenant.name).chain_update(name).finalize())
    }
}
