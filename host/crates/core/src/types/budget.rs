//! A shared limit on a count or a number of bytes, taken in shares that return themselves.
//!
//! No tenant can take all of one. The last eighth is a reserve, of which a tenant gets only as much as it leaves free.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;

const RESERVE_DIVISOR: usize = 8;

#[derive(Debug)]
pub struct Budget {
    used: AtomicUsize,
    limit: usize,
    /// The amount in use by each tenant that has any.
    by_tenant: Mutex<HashMap<u64, usize>>,
}

#[derive(Debug)]
pub struct Share {
    budget: Arc<Budget>,
    amount: usize,
    tenant: Option<u64>,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit, by_tenant: Mutex::default() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::SeqCst)
    }

    /// Optional uses stop here, and leave the other half to those that are needed.
    pub fn is_half_full(&self) -> bool {
        self.used() > self.limit / 2
    }

    pub fn used_by(&self, tenant: u64) -> usize {
        self.by_tenant.lock().get(&tenant).copied().unwrap_or(0)
    }

    /// Without a tenant, the reserve is open.
    pub fn has_room(&self, tenant: Option<u64>, amount: usize) -> bool {
        let others = tenant.map_or(0, |tenant| self.used_by(tenant));
        self.allows(self.used().saturating_add(amount), others, amount)
    }

    /// Whether `total` may be in use, with a share of `amount` whose tenant has `others` besides.
    fn allows(&self, total: usize, others: usize, amount: usize) -> bool {
        let Some(free) = self.limit.checked_sub(total) else { return false };
        others == 0 || free >= self.limit.div_ceil(RESERVE_DIVISOR) || others.saturating_add(amount) <= free
    }

    pub fn take(self: &Arc<Self>, amount: usize) -> Option<Share> {
        self.take_for(None, amount)
    }

    pub fn take_for(self: &Arc<Self>, tenant: Option<u64>, amount: usize) -> Option<Share> {
        let mut share = self.empty_share(tenant);
        share.grow(amount).then_some(share)
    }

    pub fn empty_share(self: &Arc<Self>, tenant: Option<u64>) -> Share {
        Share { budget: self.clone(), amount: 0, tenant }
    }

    /// See [`Share::overdraw`].
    pub fn overdraw(self: &Arc<Self>, amount: usize) -> Share {
        let mut share = self.empty_share(None);
        share.overdraw(amount);
        share
    }
}

impl Share {
    /// Takes `amount` more, if it fits.
    pub fn grow(&mut self, amount: usize) -> bool {
        let budget = &*self.budget;
        let mut tenants = self.tenant.map(|tenant| (tenant, budget.by_tenant.lock()));
        let tenant_total = tenants.as_ref().and_then(|(tenant, all)| all.get(tenant).copied());
        let others = tenant_total.map_or(0, |total| total - self.amount);
        let grown = self.amount.saturating_add(amount);
        let within = |used: usize| used.checked_add(amount).filter(|&total| budget.allows(total, others, grown));
        if budget.used.fetch_update(Ordering::SeqCst, Ordering::SeqCst, within).is_err() {
            return false;
        }
        if amount > 0
            && let Some((tenant, all)) = &mut tenants
        {
            all.insert(*tenant, others + grown);
        }
        self.amount = grown;
        true
    }

    /// Takes `amount` more even past the limit, for memory that is in use already. Others are then refused sooner.
    pub fn overdraw(&mut self, amount: usize) {
        if amount == 0 {
            return;
        }
        if let Some(tenant) = self.tenant {
            *self.budget.by_tenant.lock().entry(tenant).or_default() += amount;
        }
        self.budget.used.fetch_add(amount, Ordering::SeqCst);
        self.amount += amount;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.amount > 0
            && let Some(tenant) = self.tenant
        {
            let mut all = self.budget.by_tenant.lock();
            let left = all.remove(&tenant).map_or(0, |had| had - self.amount);
            if left > 0 {
                all.insert(tenant, left);
            }
        }
        self.budget.used.fetch_sub(self.amount, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood(budget: &Arc<Budget>, tenant: Option<u64>) -> Vec<Share> {
        std::iter::from_fn(|| budget.take_for(tenant, 1)).collect()
    }

    #[test]
    fn each_flood_leaves_some_for_the_next_tenant_and_all_comes_back() {
        let budget = Budget::new(256);
        let floods: Vec<_> = (1..=4).map(|tenant| flood(&budget, Some(tenant))).collect();
        assert_eq!(floods.iter().map(Vec::len).collect::<Vec<_>>(), [224, 16, 8, 4]);
        drop(floods);
        assert!(budget.used() == 0 && budget.by_tenant.lock().is_empty());
        assert_eq!(flood(&budget, None).len(), 256);
    }

    #[test]
    fn a_tenants_only_share_can_grow_to_the_limit() {
        let budget = Budget::new(80);
        let mut only = budget.empty_share(Some(1));
        assert!(only.grow(70) && only.grow(10) && !only.grow(1));
        assert_eq!(budget.used_by(1), 80);
    }
}
