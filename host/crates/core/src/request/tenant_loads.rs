//! Counts each tenant's requests in flight, and enforces its cap. The counts outlive any policy and add up across replicas.
//!
//! Replicas hear of each other a moment late, so a place under a cap is at first only claimed. All messages go through
//! one stream. When a replica reads its own claim there, it has heard every earlier one, and knows whether the place
//! is its own. Replicas that have requests waiting take turns, by numbers that they draw as at a counter.

mod claims;
mod waits;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use derive_more::{Add, Sub, Sum};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use smallvec::SmallVec;

pub use claims::Claim;
pub use waits::{CapWait, KeptPlace};
pub(crate) use waits::{CapWatcher, Seniority};

use super::tenants::Tenant;
use crate::types::{Signal, Time, Tokens};

/// Past this, the counts of a further replica are not heard.
const MAX_REPLICAS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Add, Sub, Sum)]
pub struct TenantLoad {
    pub in_flight: u64,
    pub active_tokens: Tokens,
}

/// What one replica has of one tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TenantState {
    pub load: TenantLoad,
    /// While the replica has requests that wait for the cap: its turn among the replicas, from 1.
    pub number: u64,
}

#[derive(Default)]
pub struct TenantLoads(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    /// This replica's counts, for the tenants that have something in flight or waiting.
    own: HashMap<u64, Own>,
    /// By replica id.
    others: HashMap<u64, OtherReplica>,
    /// None for a gateway that runs alone.
    link: Option<Link>,
}

#[derive(Default)]
struct OtherReplica {
    last_heard: Time,
    /// By tenant id.
    states: HashMap<u64, TenantState>,
}

#[derive(Default)]
struct Own {
    state: TenantState,
    /// The tenant's requests in flight whose claims have not been granted.
    ungranted: u64,
    waits: u32,
    kept_for: BTreeSet<Seniority>,
    watchers: SmallVec<[Arc<CapWatcher>; 1]>,
}

struct Link {
    replica: u64,
    /// The replica does not hear its own messages, and so none of the others'.
    is_down: bool,
    /// When the replica last heard its own message, and how many replicas there were then.
    heard: Time,
    replicas: u64,
    /// The tenants of which the others have yet to be told.
    changed: HashSet<u64>,
    /// The claims that have no answer yet, oldest first.
    claims: VecDeque<Arc<Claim>>,
    claims_made: u64,
    claims_told: u64,
    /// Woken when there is something to tell.
    news: Arc<Signal>,
}

/// Counts one request until it is dropped. A request's prefill and decode legs share one.
pub(crate) struct TenantShare {
    loads: Arc<TenantLoads>,
    id: u64,
    pub load: TenantLoad,
    pub claim: Option<Arc<Claim>>,
}

impl Counts {
    fn of_others(&self, id: u64) -> impl Iterator<Item = (u64, &TenantState)> {
        self.others.iter().filter_map(move |(replica, other)| Some((*replica, other.states.get(&id)?)))
    }

    fn of_own(&self, id: u64) -> TenantState {
        self.own.get(&id).map(|own| own.state).unwrap_or_default()
    }

    fn total(&self, id: u64) -> TenantLoad {
        self.of_own(id).load + self.of_others(id).map(|(_, state)| state.load).sum()
    }

    /// While the link is down, the most that this replica may have by itself.
    fn part_of(&self, cap: u32) -> u64 {
        let replicas = self.link.as_ref().filter(|link| link.is_down).map_or(1, |link| link.replicas);
        u64::from(cap).div_ceil(replicas)
    }

    fn has_place(&self, id: u64, cap: u32) -> bool {
        let own = self.of_own(id);
        // One place is left for each waiting replica whose turn comes first.
        let ahead = match &self.link {
            Some(link) if !link.is_down => {
                let own_number = if own.number == 0 { u64::MAX } else { own.number };
                let own_turn = (own_number, link.replica);
                self.of_others(id)
                    .filter(|(replica, state)| state.number > 0 && (state.number, *replica) < own_turn)
                    .count()
            }
            _ => 0,
        };
        self.total(id).in_flight + (ahead as u64) < u64::from(cap) && own.load.in_flight < self.part_of(cap)
    }

    fn next_number(&self, id: u64) -> u64 {
        self.of_others(id).map(|(_, state)| state.number).max().unwrap_or(0) + 1
    }

    fn change(&mut self, id: u64, change: impl FnOnce(&mut Own)) {
        let own = self.own.entry(id).or_default();
        let before = own.state;
        change(own);
        if own.state != before
            && let Some(link) = &mut self.link
        {
            link.changed.insert(id);
            link.news.wake();
        }
        if own.state.load.in_flight == 0 && own.waits == 0 {
            self.own.remove(&id);
        }
    }

    fn wake(&mut self, id: u64) {
        if let Some(own) = self.own.get_mut(&id) {
            own.wake(id);
        }
    }

    fn wake_all(&mut self) {
        for (id, own) in &mut self.own {
            own.wake(*id);
        }
    }
}

impl TenantLoads {
    pub fn of(&self, tenant: &Tenant) -> TenantLoad {
        self.0.lock().total(tenant.id)
    }

    /// Counts a request, and gives the tenant's load before it. None if the tenant is at its cap.
    pub(crate) fn enter(
        self: &Arc<Self>,
        tenant: &Tenant,
        active_tokens: Tokens,
        cap: Option<u32>,
        now: Time,
    ) -> Option<(Arc<TenantShare>, TenantLoad)> {
        let id = tenant.id;
        let mut counts = self.0.lock();
        if cap.is_some_and(|cap| !counts.has_place(id, cap)) {
            return None;
        }
        let load = TenantLoad { in_flight: 1, active_tokens };
        let before = counts.total(id);
        let claim = cap.and_then(|cap| counts.claim(id, cap, now));
        let number = counts.next_number(id);
        counts.change(id, |own| {
            own.state.load = own.state.load + load;
            own.ungranted += u64::from(claim.is_some());
            if own.waits > 0 {
                own.state.number = number;
            }
        });
        Some((Arc::new(TenantShare { loads: self.clone(), id, load, claim }), before))
    }

    /// From now on there may be other replicas.
    pub(crate) fn share(&self, replica: u64, news: Arc<Signal>, now: Time) {
        self.0.lock().link = Some(Link {
            replica,
            is_down: false,
            heard: now,
            replicas: 1,
            changed: HashSet::default(),
            claims: VecDeque::new(),
            claims_made: 0,
            claims_told: 0,
            news,
        });
    }

    /// This replica's states that have changed since the last call, or all of them. With them comes the number of the
    /// last claim that they include, if that is to be told.
    pub(crate) fn news(&self, is_whole: bool) -> (Vec<(u64, TenantState)>, Option<u64>) {
        let counts = &mut *self.0.lock();
        let Some(link) = &mut counts.link else { return (Vec::new(), None) };
        let has_new_claims = std::mem::replace(&mut link.claims_told, link.claims_made) != link.claims_made;
        let claims = (has_new_claims || is_whole).then_some(link.claims_made);
        let changed = std::mem::take(&mut link.changed);
        let ids: Vec<_> = if is_whole { counts.own.keys().copied().collect() } else { changed.into_iter().collect() };
        (ids.into_iter().map(|id| (id, counts.of_own(id))).collect(), claims)
    }

    /// If `is_whole`, the replica has no other tenants. Says whether any load fell.
    pub(crate) fn hear(
        &self,
        replica: u64,
        is_whole: bool,
        news: impl Iterator<Item = (u64, TenantState)>,
        sent: Time,
    ) -> bool {
        let counts = &mut *self.0.lock();
        if counts.others.len() >= MAX_REPLICAS && !counts.others.contains_key(&replica) {
            return false;
        }
        let other = counts.others.entry(replica).or_default();
        other.last_heard = sent;
        let theirs = &mut other.states;

        let mut unnamed = if is_whole { std::mem::take(theirs) } else { HashMap::default() };
        let mut freed = Vec::new();
        for (id, state) in news {
            let known = if state == TenantState::default() { theirs.remove(&id) } else { theirs.insert(id, state) };
            let before = known.or_else(|| unnamed.remove(&id)).unwrap_or_default();
            if before.load.in_flight > state.load.in_flight || (before.number > 0 && before.number != state.number) {
                freed.push(id);
            }
        }
        freed.extend(unnamed.into_keys());
        for id in &freed {
            counts.wake(*id);
        }
        !freed.is_empty()
    }

    /// Forgets the replicas that were last heard before `silent_since`, and notices a link that is down.
    pub(crate) fn expire(&self, silent_since: Time, now: Time) {
        let counts = &mut *self.0.lock();
        counts.check_link(silent_since, now);
        let forgotten = counts.others.extract_if(|_, other| other.last_heard < silent_since).count();
        if forgotten > 0 {
            counts.wake_all();
        }
    }
}

impl Drop for TenantShare {
    fn drop(&mut self) {
        let mut counts = self.loads.0.lock();
        let was_ungranted = self.claim.as_ref().is_some_and(|claim| !claim.answer(false));
        counts.wake(self.id);
        counts.change(self.id, |own| {
            own.state.load = own.state.load - self.load;
            own.ungranted -= u64::from(was_ungranted);
        });
    }
}
