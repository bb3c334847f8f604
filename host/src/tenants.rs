//! Tells from a request's key and headers whose it is, what priority it may have, and whose prefix cache it uses.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use http::{HeaderMap, HeaderName};
use pointsman_core::request::tenants::{Caller, Tenant, Terms};
use pointsman_protocol::caller::{PRIORITY_HEADERS, TENANT_HEADERS};
use pointsman_protocol::salt::CacheGroup;
use pointsman_protocol::text::clip;

use crate::config::options::TenantOptions;
use crate::config::tenants::{MAX_NAME_BYTES, TenantEntry};
use crate::config::values::priority;
use crate::net::{Keys, digest, offered_digests};

type Digest = [u8; 32];

#[derive(Default)]
pub struct Identity {
    pub caller: Caller,
    /// None while the operator has configured no tenants. Nobody is kept apart then.
    pub cache_group: Option<CacheGroup>,
}

/// The tenants that share a prefix cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Sharers<'a> {
    Group(&'a str),
    /// The name is empty for the requests that have no tenant.
    Tenant(&'a str),
}

impl<'a> Sharers<'a> {
    fn of(entry: &'a TenantEntry) -> Self {
        entry.cache_group.as_deref().map_or(Self::Tenant(&entry.name), Self::Group)
    }
}

#[derive(Clone)]
struct Known {
    tenant: Arc<Tenant>,
    priority: Option<i8>,
    cache_group: CacheGroup,
}

#[derive(Default)]
struct Directory {
    by_name: HashMap<String, Known>,
    /// By digest, so that the time of a lookup says nothing about a key.
    by_key: HashMap<Digest, Known>,
    /// Stays true when a reload takes the last key away, which must not open the port.
    has_had_keys: bool,
    /// Stays true when a reload takes the last tenant away, or what the tenants have stored would be anyone's.
    keeps_apart: bool,
}

pub struct Tenants {
    directory: ArcSwap<Directory>,
    options: TenantOptions,
    client_keys: Arc<Keys>,
    salt_secret: Option<Digest>,
    /// Some request has named a tenant.
    has_met_any: AtomicBool,
}

impl Tenants {
    pub fn new(options: &TenantOptions, client_keys: Arc<Keys>, salt_secret: Option<Digest>) -> Arc<Self> {
        let keeps_apart = options.trust_tenant_header || options.tenant_header_name.is_some();
        let directory = ArcSwap::from_pointee(Directory { keeps_apart, ..Directory::default() });
        Arc::new(Self {
            directory,
            options: options.clone(),
            client_keys,
            salt_secret,
            has_met_any: AtomicBool::new(false),
        })
    }

    pub fn set(&self, entries: Vec<TenantEntry>) {
        let before = self.directory.load();
        let mut directory = Directory {
            has_had_keys: before.has_had_keys || entries.iter().any(TenantEntry::needs_key),
            keeps_apart: before.keeps_apart || !entries.is_empty(),
            ..Directory::default()
        };

        let mut keys: HashMap<Sharers, BTreeSet<Digest>> = HashMap::new();
        for entry in &entries {
            keys.entry(Sharers::of(entry)).or_default().extend(entry.keys.iter().map(digest));
        }
        let groups: HashMap<_, _> =
            keys.into_iter().map(|(sharers, keys)| (sharers, self.cache_group(sharers, keys))).collect();
        for entry in &entries {
            let earlier = before.by_name.get(&entry.name).map(|known| known.tenant.clone());
            let tenant = earlier.unwrap_or_else(|| Tenant::with_separation(&entry.name, true));
            tenant.amend(entry.terms.clone());
            let known = Known { tenant, priority: entry.priority, cache_group: groups[&Sharers::of(entry)] };
            directory.by_key.extend(entry.keys.iter().map(|key| (digest(key), known.clone())));
            directory.by_name.insert(entry.name.clone(), known);
        }

        // A header can still name a tenant that has been removed, which then has no limits.
        if !self.needs_key() || self.options.trust_tenant_header {
            for (name, known) in &before.by_name {
                if !directory.by_name.contains_key(name) {
                    known.tenant.amend(Terms::default());
                }
            }
        }
        self.directory.store(Arc::new(directory));
    }

    /// Without a secret from the operator, the keys stand in for one: every replica has them, and no other tenant does.
    fn cache_group(&self, sharers: Sharers, keys: BTreeSet<Digest>) -> CacheGroup {
        let (kind, name) = match sharers {
            Sharers::Group(name) => ("group", name),
            Sharers::Tenant(name) => ("tenant", name),
        };
        let secrets = match self.salt_secret {
            Some(secret) => [secret].into(),
            None if keys.is_empty() => self.client_keys.digests(),
            None => keys,
        };
        let secrets = secrets.iter().map(|secret| &secret[..]);
        CacheGroup::from_parts([kind.as_bytes(), name.as_bytes()].into_iter().chain(secrets))
    }

    pub fn needs_key(&self) -> bool {
        !self.client_keys.is_empty() || self.directory.load().has_had_keys
    }

    /// Whether clients are held to the operator's limits, and so may not steer an engine themselves.
    pub fn restricts_clients(&self) -> bool {
        let has_priority_limit = self.options.max_priority.is_some() || self.options.priority_scheduler_enabled;
        has_priority_limit || self.directory.load().keeps_apart || !self.client_keys.is_empty()
    }

    pub fn is_configured(&self, name: &str) -> bool {
        self.directory.load().by_name.contains_key(name)
    }

    pub fn configured(&self) -> Vec<Arc<Tenant>> {
        self.directory.load().by_name.values().map(|known| known.tenant.clone()).collect()
    }

    /// Whether the request has a client key or a tenant's.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        self.client_keys.admit(headers) || self.directory.load().keyed(headers).is_some()
    }

    /// The headers that [`Tenants::identify`] takes out of requests, whatever their tenant.
    pub fn removed_headers(&self) -> Vec<HeaderName> {
        let mut removed = Vec::new();
        if self.needs_key() && !self.options.trust_tenant_header {
            removed.extend(self.options.tenant_header_name.clone());
            removed.extend_from_slice(&TENANT_HEADERS);
        }
        if self.max_priority() < i8::MAX {
            removed.extend_from_slice(&PRIORITY_HEADERS);
        }
        removed
    }

    /// For a client whose tenant has no priority of its own.
    fn max_priority(&self) -> i8 {
        let is_capped = self.needs_key() || self.options.priority_scheduler_enabled;
        self.options.max_priority.unwrap_or(if is_capped { 0 } else { i8::MAX })
    }

    /// Takes the claims that it does not believe out of `headers`, so that no policy or worker believes them either.
    pub fn identify(&self, headers: &mut HeaderMap) -> Identity {
        let directory = self.directory.load();
        let options = &self.options;
        let needs_key = self.needs_key();
        let tenant_headers = options.tenant_header_name.as_ref().map_or(&TENANT_HEADERS[..], std::slice::from_ref);
        let keyed = directory.keyed(headers);
        if keyed.is_some() || (needs_key && !options.trust_tenant_header) {
            remove(headers, tenant_headers.iter().chain(&TENANT_HEADERS));
        }
        let named = first_of(headers, tenant_headers).filter(|name| !name.is_empty());
        let named = named.map(|name| clip(name, MAX_NAME_BYTES));
        let known = keyed.or_else(|| directory.by_name.get(named?));
        let (tenant, cache_group) = match known {
            Some(known) => (Some(known.tenant.clone()), Some(known.cache_group)),
            None => (
                named.map(|name| Tenant::with_separation(name, directory.keeps_apart)),
                directory.keeps_apart.then(|| self.cache_group(Sharers::Tenant(named.unwrap_or("")), BTreeSet::new())),
            ),
        };

        let own = known.and_then(|known| known.priority);
        let highest = own.unwrap_or_else(|| self.max_priority());
        let claimed = first_of(headers, &PRIORITY_HEADERS).and_then(|text| priority(text).ok());
        if highest < i8::MAX {
            remove(headers, &PRIORITY_HEADERS);
        }

        let has_met_any = self.has_met_any.load(Ordering::Relaxed);
        if tenant.is_some() && !has_met_any {
            self.has_met_any.store(true, Ordering::Relaxed);
        }
        let is_among_tenants = tenant.is_some() || has_met_any || directory.keeps_apart;
        let priority = claimed.or(own).unwrap_or(0).min(highest);
        Identity { caller: Caller { tenant, priority, is_among_tenants }, cache_group }
    }
}

fn first_of<'a>(headers: &'a HeaderMap, names: &[HeaderName]) -> Option<&'a str> {
    names.iter().find_map(|name| str::from_utf8(headers.get(name)?.as_bytes()).ok())
}

fn remove<'a>(headers: &mut HeaderMap, names: impl IntoIterator<Item = &'a HeaderName>) {
    for name in names {
        headers.remove(name);
    }
}

impl Directory {
    fn keyed(&self, headers: &HeaderMap) -> Option<&Known> {
        if self.by_key.is_empty() {
            return None;
        }
        offered_digests(headers).find_map(|digest| self.by_key.get(&digest))
    }
}
