//! Keeps track of who waits for a place under a tenant's cap, and wakes them.

use std::cmp::Reverse;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Own, TenantLoads};
use crate::request::tenants::Tenant;
use crate::request::waiting::Age;
use crate::types::Signal;

/// Tells one scheduler which tenants may have got below their caps.
pub(crate) struct CapWatcher {
    freed: Mutex<Vec<u64>>,
    signal: Arc<Signal>,
}

impl CapWatcher {
    pub fn new(signal: Arc<Signal>) -> Arc<Self> {
        Arc::new(Self { freed: Mutex::default(), signal })
    }

    pub fn take_freed(&self) -> Vec<u64> {
        std::mem::take(&mut self.freed.lock())
    }
}

/// Keeps this replica in line for a tenant's places, until it is dropped.
pub struct CapWait {
    loads: Arc<TenantLoads>,
    pub(crate) tenant: u64,
    pub(crate) cap: u32,
}

/// Orders a tenant's requests by priority, and then by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seniority {
    pub priority: Reverse<i8>,
    pub age: Age,
}

/// Until it is dropped, other replicas and the tenant's later requests leave one place free. A request that waits for a
/// worker needs that, or the two might never be free at once.
pub struct KeptPlace {
    wait: CapWait,
    request: Seniority,
}

impl CapWait {
    /// None if a place is being kept for an earlier request.
    pub(crate) fn keep_for(self, request: Seniority) -> Option<KeptPlace> {
        let mut counts = self.loads.0.lock();
        let own = counts.own.get_mut(&self.tenant)?;
        let is_kept = !own.keeps_before(request) && own.kept_for.insert(request);
        drop(counts);
        is_kept.then(|| KeptPlace { wait: self, request })
    }
}

impl Own {
    fn keeps_before(&self, request: Seniority) -> bool {
        self.kept_for.first().is_some_and(|first| *first < request)
    }

    pub(super) fn wake(&mut self, id: u64) {
        for watcher in self.watchers.drain(..) {
            watcher.freed.lock().push(id);
            watcher.signal.wake();
        }
    }
}

impl TenantLoads {
    /// None if the tenant has a place for the request under that cap, and others do not wait for a cap that it has
    /// `reached`. Otherwise the watcher hears when that may have changed.
    pub(crate) fn wait_for_place(
        self: &Arc<Self>,
        tenant: &Tenant,
        cap: u32,
        request: Seniority,
        reached: Option<u32>,
        watcher: &Arc<CapWatcher>,
    ) -> Option<CapWait> {
        let mut counts = self.0.lock();
        let is_one_kept = counts.own.get(&tenant.id).is_some_and(|own| own.keeps_before(request));
        let cap = cap.saturating_sub(is_one_kept.into());
        if reached < Some(cap) && counts.has_place(tenant.id, cap) {
            return None;
        }
        let number = counts.next_number(tenant.id);
        counts.change(tenant.id, |own| {
            if own.waits == 0 {
                own.state.number = number;
            }
            own.waits += 1;
            if !own.watchers.iter().any(|known| Arc::ptr_eq(known, watcher)) {
                own.watchers.push(watcher.clone());
            }
        });
        Some(CapWait { loads: self.clone(), tenant: tenant.id, cap })
    }
}

impl Drop for KeptPlace {
    fn drop(&mut self) {
        let Self { wait: CapWait { loads, tenant, .. }, request } = self;
        if let Some(own) = loads.0.lock().own.get_mut(tenant) {
            own.kept_for.remove(request);
            own.wake(*tenant);
        }
    }
}

impl Drop for CapWait {
    fn drop(&mut self) {
        self.loads.0.lock().change(self.tenant, |own| {
            own.waits -= 1;
            if own.waits == 0 {
                own.state.number = 0;
            }
        });
    }
}
