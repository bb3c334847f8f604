//! Tells from a request's key and headers whose it is, and what priority it may have.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use http::{HeaderMap, HeaderName};
use pointsman_core::tenants::{Caller, Tenant};
use pointsman_protocol::text::clip;

use crate::config::options::TenantOptions;
use crate::config::tenants::{MAX_NAME_BYTES, TenantEntry};
use crate::config::values::priority;
use crate::net::{digest, offered_digests};

static TENANT_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-tenant-id"), HeaderName::from_static("x-smg-tenant-id")];
static PRIORITY_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-priority"), HeaderName::from_static("x-smg-priority")];

/// A tenant, and its priority if it has one.
type Known = (Arc<Tenant>, Option<i8>);

#[derive(Default)]
struct Directory {
    by_name: HashMap<String, Known>,
    /// By digest, so that the time of a lookup says nothing about a key.
    by_key: HashMap<[u8; 32], Known>,
    /// It stays so when a reload takes the last key away, which must not open the port.
    has_had_keys: bool,
}

pub struct Tenants {
    directory: ArcSwap<Directory>,
    options: TenantOptions,
}

impl Tenants {
    pub fn new(options: &TenantOptions, entries: Vec<TenantEntry>) -> Arc<Self> {
        let tenants = Self { directory: ArcSwap::default(), options: options.clone() };
        tenants.set(entries);
        Arc::new(tenants)
    }

    pub fn set(&self, entries: Vec<TenantEntry>) {
        let has_had_keys = self.have_keys() || entries.iter().any(TenantEntry::needs_key);
        let mut directory = Directory { has_had_keys, ..Directory::default() };
        for entry in entries {
            let known = (Tenant::new(&entry.name, entry.weight.unwrap_or(1.0), entry.max_in_flight), entry.priority);
            directory.by_key.extend(entry.keys.iter().map(|key| (digest(key), known.clone())));
            directory.by_name.insert(entry.name, known);
        }
        self.directory.store(Arc::new(directory));
    }

    pub fn have_keys(&self) -> bool {
        self.directory.load().has_had_keys
    }

    pub fn is_configured(&self, name: &str) -> bool {
        self.directory.load().by_name.contains_key(name)
    }

    /// Whether the request has a tenant's key.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        self.directory.load().keyed(headers).is_some()
    }

    pub fn identify(&self, headers: &HeaderMap) -> Caller {
        let (directory, options) = (self.directory.load(), &self.options);
        let first_of =
            |names: &[HeaderName]| names.iter().find_map(|name| str::from_utf8(headers.get(name)?.as_bytes()).ok());
        let named = || {
            let names = options.tenant_header_name.as_ref().map_or(&TENANT_HEADERS[..], std::slice::from_ref);
            let name = clip(first_of(names).filter(|name| !name.is_empty())?, MAX_NAME_BYTES);
            Some(directory.by_name.get(name).cloned().unwrap_or_else(|| (Tenant::new(name, 1.0, None), None)))
        };
        let trusts_header = options.trust_tenant_header || !directory.has_had_keys;
        let (tenant, own) = directory.keyed(headers).cloned().or_else(|| trusts_header.then(named)?).unzip();
        let is_guarded = directory.has_had_keys || options.priority_scheduler_enabled;
        let highest = own.flatten().or(options.max_priority).unwrap_or(if is_guarded { 0 } else { i8::MAX });
        let claimed = first_of(&PRIORITY_HEADERS).and_then(|text| priority(text).ok());
        Caller { tenant, priority: claimed.or(own.flatten()).unwrap_or(0).min(highest) }
    }
}

impl Directory {
    fn keyed(&self, headers: &HeaderMap) -> Option<&Known> {
        (!self.by_key.is_empty()).then(|| offered_digests(headers).find_map(|digest| self.by_key.get(&digest)))?
    }
}
