//! Keeps the accounts by which waiting tenants take turns.
//!
//! This is start-time fair queueing. A tenant's account goes up by what it is served, divided by its weight, and the lowest
//! account goes next. So a flood waits behind itself, and a quiet tenant goes to the front.

use foldhash::HashMap;

use crate::request::tenants::Caller;

/// After so many requests of one priority, a lower one goes first.
const MAX_OVERTAKEN: u32 = 19;
/// Clients can choose their tenants' names. Past this, all accounts start again.
const MAX_ACCOUNTS: usize = 65_536;

/// Requests that go strictly in their own order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    /// Tells apart what tenants compete for. Being served by one model costs a tenant nothing at another.
    pub resource: u64,
    pub priority: i8,
    pub tenant: u64,
    /// The tenant's cap on requests in flight, as it applies to these requests.
    pub cap: Option<u32>,
}

impl Flow {
    pub fn of(caller: &Caller, resource: u64) -> Self {
        Self { resource, priority: caller.priority, tenant: caller.tenant_id(), cap: None }
    }

    fn class(self) -> Class {
        Class { resource: self.resource, priority: self.priority }
    }

    fn account(self) -> AccountKey {
        AccountKey { class: self.class(), tenant: self.tenant }
    }
}

/// Tenants take turns within one class.
#[derive(PartialEq, Eq, Hash)]
struct Class {
    resource: u64,
    priority: i8,
}

#[derive(PartialEq, Eq, Hash)]
struct AccountKey {
    class: Class,
    tenant: u64,
}

#[derive(Default)]
pub struct Shares {
    accounts: HashMap<AccountKey, f64>,
    /// The account that the last tenant to be served had. No tenant earns credit by being idle below this level.
    levels: HashMap<Class, f64>,
    /// By priority: the requests served since one of a lower priority was.
    served_in_a_row: HashMap<i8, u32>,
}

impl Shares {
    /// The account of the flow's tenant, which is never negative.
    pub(super) fn account(&self, flow: Flow) -> f64 {
        self.accounts.get(&flow.account()).copied().unwrap_or(0.0)
    }

    pub(super) fn must_yield(&self, priority: i8) -> bool {
        self.served_in_a_row.get(&priority).is_some_and(|served| *served >= MAX_OVERTAKEN)
    }

    /// A request that waited has been served. `cost` is divided by its tenant's weight already.
    pub fn charge(&mut self, flow: Flow, cost: f64) {
        if self.accounts.len() >= MAX_ACCOUNTS {
            self.accounts.clear();
            self.levels.clear();
        }
        let level = self.levels.entry(flow.class()).or_default();
        let account = self.accounts.entry(flow.account()).or_default();
        *level = level.max(*account);
        *account = *level + cost;

        self.served_in_a_row.retain(|priority, _| *priority <= flow.priority);
        let served = self.served_in_a_row.entry(flow.priority).or_default();
        *served = served.saturating_add(1);
    }

    /// A request has cost that much more than it was charged, or less.
    pub fn correct(&mut self, flow: Flow, difference: f64) {
        if let Some(account) = self.accounts.get_mut(&flow.account()) {
            *account = (*account + difference).max(0.0);
        }
    }
}
