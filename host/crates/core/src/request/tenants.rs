//! Tenants, their limits, and the caller of a request.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use pointsman_protocol::text::matches_pattern;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64;

use crate::fleet::ServedModel;

/// What a tenant may use, on all replicas together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Limits {
    pub requests_per_minute: Option<f64>,
    pub tokens_per_minute: Option<f64>,
    pub tokens_per_day: Option<f64>,
}

impl Limits {
    /// Finds a limit by its name in the config file and in the WIT.
    pub fn named(&mut self, name: &str) -> Option<&mut Option<f64>> {
        match name {
            "requests_per_minute" => Some(&mut self.requests_per_minute),
            "tokens_per_minute" => Some(&mut self.tokens_per_minute),
            "tokens_per_day" => Some(&mut self.tokens_per_day),
            _ => None,
        }
    }
}

/// All that the operator says of a tenant's use of the fleet.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    pub weight: Option<f64>,
    pub max_in_flight: Option<u32>,
    pub limits: Limits,
    /// The names and patterns of the models that the tenant may ask for. None if it may ask for all.
    pub models: Option<Vec<String>>,
}

#[derive(Debug)]
pub struct Tenant {
    pub name: Arc<str>,
    /// None for the defaults.
    terms: ArcSwapOption<Terms>,
    /// The tenant's sessions are its own, whatever names other tenants give theirs.
    is_kept_apart: bool,
    /// The same on every replica.
    pub id: u64,
}

impl Tenant {
    pub fn new(name: &str, weight: f64, max_in_flight: Option<u32>) -> Arc<Self> {
        let tenant = Self::with_separation(name, false);
        tenant.amend(Terms { weight: Some(weight), max_in_flight, ..Terms::default() });
        tenant
    }

    /// A tenant of weight 1, with no limits.
    pub fn with_separation(name: &str, is_kept_apart: bool) -> Arc<Self> {
        Arc::new(Self { name: name.into(), terms: ArcSwapOption::empty(), is_kept_apart, id: xxh3_64(name.as_bytes()) })
    }

    /// The new terms apply to waiting requests too. Under an old, lower cap, newer ones would pass them for ever.
    pub fn amend(&self, terms: Terms) {
        self.terms.store(Some(Arc::new(terms)));
    }

    fn term<T>(&self, read: impl FnOnce(&Terms) -> Option<T>) -> Option<T> {
        self.terms.load().as_deref().and_then(read)
    }

    pub fn weight(&self) -> f64 {
        self.term(|terms| terms.weight).unwrap_or(1.0)
    }

    pub fn max_in_flight(&self) -> Option<u32> {
        self.term(|terms| terms.max_in_flight)
    }

    pub fn limits(&self) -> Limits {
        self.term(|terms| Some(terms.limits)).unwrap_or_default()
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

    /// 0 if the caller has no tenant.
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

    pub fn limits(&self) -> Limits {
        self.tenant.as_ref().map(|tenant| tenant.limits()).unwrap_or_default()
    }

    fn has_listed(&self, fits: impl Fn(&str) -> bool) -> bool {
        let is_listed = |terms: &Terms| Some(terms.models.as_ref()?.iter().any(|pattern| fits(pattern)));
        self.tenant.as_ref().and_then(|tenant| tenant.term(is_listed)).unwrap_or(true)
    }

    /// Whether the tenant's `models` allow that name. Without such a list, every name is allowed.
    pub fn may_ask_for(&self, name: &str) -> bool {
        self.has_listed(|pattern| matches_pattern(pattern, name))
    }

    /// Whether the tenant's `models` allow any of the model's names.
    pub fn may_use(&self, model: &ServedModel) -> bool {
        self.has_listed(|pattern| {
            // A client can make up the name of an adapter, and its engine may then run the base model.
            let covers_base =
                model.added_adapter().is_none() || pattern.contains(':') || matches_pattern(pattern, &model.id);
            covers_base && model.own_names().any(|name| matches_pattern(pattern, name))
        })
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
