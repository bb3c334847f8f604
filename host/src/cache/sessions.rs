//! Client sessions: the worker that last served each, for each model and pool. Keys are kept as hashes.

use lru::LruCache;
use smallvec::SmallVec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Models and pools that one session may use; past it the least recent is dropped.
const MAX_HOMES: usize = 16;
/// Expired sessions dropped at one look, so that none pays for a mass expiry.
const EXPIRED_AT_ONCE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SessionKey {
    pub session: u64,
    /// Its model and pool.
    pub scope: u64,
}

impl SessionKey {
    pub fn new(session: &str, model: &str, pool: u8) -> Self {
        Self { session: Self::hash(session), scope: xxh3_64_with_seed(model.as_bytes(), pool.into()) }
    }

    pub fn hash(session: &str) -> u64 {
        xxh3_64(session.as_bytes())
    }
}

#[derive(Clone, Copy)]
struct Home {
    scope: u64,
    slot: u32,
    /// Tells the worker that had the slot then from the one that has it now.
    tenancy: u32,
}

struct Session {
    used_ms: f64,
    homes: SmallVec<[Home; 2]>,
}

#[derive(Clone, Copy, Default)]
struct Tenant {
    tenancy: u32,
    sessions: u32,
}

pub struct Sessions {
    live: LruCache<u64, Session>,
    tenants: Vec<Tenant>,
    limit: usize,
    idle_ms: f64,
}

impl Sessions {
    /// Past `limit` sessions, the least recently used is dropped.
    pub fn new(limit: usize, idle_ms: f64) -> Self {
        Self { live: LruCache::unbounded(), tenants: Vec::new(), limit, idle_ms }
    }

    /// Readies a slot for a worker with no sessions.
    pub fn reset(&mut self, slot: usize) {
        self.tenants.resize(self.tenants.len().max(slot + 1), Tenant::default());
        self.tenants[slot] = Tenant { tenancy: self.tenants[slot].tenancy.wrapping_add(1), sessions: 0 };
    }

    pub fn total(&self) -> usize {
        self.live.len()
    }

    /// Live sessions by slot.
    pub fn counts(&self) -> impl Iterator<Item = u32> {
        self.tenants.iter().map(|tenant| tenant.sessions)
    }

    pub fn home(&self, key: SessionKey, now_ms: f64) -> Option<usize> {
        let session = self.live.peek(&key.session).filter(|session| now_ms - session.used_ms <= self.idle_ms)?;
        let home = session.homes.iter().find(|home| home.scope == key.scope)?;
        (self.tenants[home.slot as usize].tenancy == home.tenancy).then_some(home.slot as usize)
    }

    /// Says whether the session is new to this worker.
    pub fn place(&mut self, key: SessionKey, slot: usize, now_ms: f64) -> bool {
        let is_new = self.home(key, now_ms) != Some(slot);
        let session = self.live.get_or_insert_mut(key.session, || Session { used_ms: now_ms, homes: SmallVec::new() });
        session.used_ms = now_ms;
        let earlier = session.homes.iter().position(|home| home.scope == key.scope);
        let left = earlier.or((session.homes.len() == MAX_HOMES).then_some(0)).map(|at| session.homes.remove(at));
        session.homes.push(Home { scope: key.scope, slot: slot as u32, tenancy: self.tenants[slot].tenancy });
        self.tenants[slot].sessions += 1;
        self.vacate(left);
        if self.live.len() > self.limit {
            self.drop_oldest();
        }
        is_new
    }

    pub fn finish(&mut self, session: u64) {
        let finished = self.live.pop(&session);
        self.vacate(finished.into_iter().flat_map(|session| session.homes));
    }

    pub fn expire(&mut self, now_ms: f64) {
        for _ in 0..EXPIRED_AT_ONCE {
            match self.live.peek_lru() {
                Some((_, oldest)) if now_ms - oldest.used_ms > self.idle_ms => self.drop_oldest(),
                _ => break,
            }
        }
    }

    fn drop_oldest(&mut self) {
        let oldest = self.live.pop_lru();
        self.vacate(oldest.into_iter().flat_map(|(_, session)| session.homes));
    }

    fn vacate(&mut self, homes: impl IntoIterator<Item = Home>) {
        for home in homes {
            let tenant = &mut self.tenants[home.slot as usize];
            tenant.sessions -= u32::from(tenant.tenancy == home.tenancy);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_always_equal_the_homes_that_can_be_found() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut sessions = Sessions::new(12, 40.0);
        (0..3).for_each(|slot| sessions.reset(slot));
        let key = |n: u8| SessionKey::new(&(n / 2).to_string(), "m", n % 2);
        for now in (0..5000).map(f64::from) {
            let (n, slot) = (rng.u8(..40), rng.usize(..3));
            match rng.u8(..20) {
                0 => sessions.reset(slot),
                1..5 => {
                    sessions.finish(key(n).session);
                    assert_eq!(sessions.home(key(n), now), None);
                }
                _ => {
                    sessions.place(key(n), slot, now);
                    assert_eq!(sessions.home(key(n), now), Some(slot));
                }
            }
            sessions.expire(now);
            let found = (0..40).filter(|&n| sessions.home(key(n), now) == Some(slot)).count();
            assert_eq!(sessions.counts().nth(slot), Some(found as u32));
            assert!(sessions.total() <= 12);
        }
        sessions.expire(5041.0);
        assert_eq!(sessions.total(), 0);
    }
}
