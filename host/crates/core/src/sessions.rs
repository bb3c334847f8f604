//! Client sessions: the worker that last served each, for each model and pool. Keys are kept as hashes.

pub mod residency;

use lru::LruCache;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::fleet::Pool;
use crate::types::{BySlot, Millis, Occupancy, Slot, Time};

/// The most models and pools that one session may use. Past this, the least recent is dropped.
const MAX_HOMES: usize = 16;
/// The most expired sessions that one call drops, so that no request pays for a mass expiry.
const EXPIRED_AT_ONCE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SessionKey {
    pub session: u64,
    /// A hash of the model and the pool.
    pub scope: u64,
    pub tenant: u64,
}

impl SessionKey {
    pub fn new(session: u64, model: &str, pool: Pool, tenant: u64) -> Self {
        Self { session, tenant, scope: xxh3_64_with_seed(model.as_bytes(), pool as u64) }
    }
}

/// A slot, and which of the workers that have had it.
#[derive(Clone, Copy, PartialEq)]
struct Occupant {
    slot: Slot,
    generation: u32,
}

/// The worker of a session for one model and pool.
#[derive(Clone, Copy)]
struct Home {
    scope: u64,
    worker: Occupant,
    /// Requests that were sent there and have not been refused, until one of them is served.
    tries: u32,
    /// The worker that last served the session. The session goes back there if all of `tries` are refused.
    served_by: Option<Occupant>,
}

struct Session {
    tenant: u64,
    used: Time,
    homes: SmallVec<[Home; 1]>,
}

#[derive(Default)]
struct SlotCount {
    /// The generation of the slot's worker.
    generation: u32,
    sessions: u32,
}

/// The live sessions of each worker.
#[derive(Default)]
struct Counts {
    by_slot: BySlot<SlotCount>,
    changed: Vec<Slot>,
    occupancy: Occupancy,
}

impl Counts {
    fn occupant(&self, slot: Slot) -> Occupant {
        Occupant { slot, generation: self.by_slot[slot].generation }
    }

    /// Whether the worker still has its slot.
    fn is_current(&self, worker: Occupant) -> bool {
        self.occupant(worker.slot) == worker
    }

    fn add(&mut self, worker: Occupant, change: i32) {
        if self.is_current(worker) {
            let count = &mut self.by_slot[worker.slot];
            count.sessions = count.sessions.wrapping_add_signed(change);
            self.changed.push(worker.slot);
        }
    }

    fn vacate(&mut self, session: Session) {
        self.occupancy.remove(session.tenant);
        for home in session.homes {
            self.add(home.worker, -1);
        }
    }
}

pub struct Sessions {
    live: LruCache<u64, Session>,
    counts: Counts,
    limit: usize,
    max_idle: Millis,
}

impl Sessions {
    /// Past `limit` sessions, the tenants that have most lose their least recently used.
    pub fn new(limit: usize, max_idle: Millis) -> Self {
        Self { live: LruCache::unbounded(), counts: Counts::default(), limit, max_idle }
    }

    /// Readies a slot for a worker with no sessions.
    pub fn reset(&mut self, slot: Slot) {
        let count = self.counts.by_slot.grow_to(slot, SlotCount::default);
        *count = SlotCount { generation: count.generation.wrapping_add(1), sessions: 0 };
        self.counts.changed.push(slot);
    }

    pub fn total(&self) -> usize {
        self.live.len()
    }

    /// The workers whose number of live sessions may have changed since the last call, each with that number.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Slot, u32)> {
        let Counts { by_slot, changed, .. } = &mut self.counts;
        changed.drain(..).map(|slot| (slot, by_slot[slot].sessions))
    }

    pub fn home(&self, key: SessionKey, now: Time) -> Option<Slot> {
        let session = self.live.peek(&key.session).filter(|session| now - session.used <= self.max_idle)?;
        let home = session.homes.iter().find(|home| home.scope == key.scope)?.worker;
        self.counts.is_current(home).then_some(home.slot)
    }

    /// Every session with its worker and when it was last used, the least recent first.
    pub fn homes(&self) -> impl Iterator<Item = (SessionKey, Slot, Time)> {
        self.live.iter().rev().flat_map(|(&name, session)| {
            let current = session.homes.iter().filter(|home| self.counts.is_current(home.worker));
            current.map(move |home| {
                let key = SessionKey { session: name, scope: home.scope, tenant: session.tenant };
                (key, home.worker.slot, session.used)
            })
        })
    }

    /// A request of the session was sent to the worker at the time `at`, which may be long ago if another replica sent
    /// it.
    pub fn place(&mut self, key: SessionKey, slot: Slot, at: Time, now: Time) {
        if now - at > self.max_idle {
            return;
        }
        if self.live.peek(&key.session).is_some_and(|session| now - session.used > self.max_idle) {
            self.finish(key.session);
        }

        let session = self.live.get_or_insert_mut(key.session, || {
            self.counts.occupancy.add(key.tenant);
            Session { tenant: key.tenant, used: at, homes: SmallVec::new() }
        });
        session.used = session.used.max(at);

        let worker = self.counts.occupant(slot);
        let mut home = Home { scope: key.scope, worker, tries: 1, served_by: None };
        let replaced = if let Some(index) = session.homes.iter().position(|home| home.scope == key.scope) {
            let before = session.homes.remove(index);
            home.served_by = before.served_by;
            if before.worker == worker {
                home.tries = before.tries.saturating_add(1);
            }
            Some(before)
        } else if session.homes.len() == MAX_HOMES {
            Some(session.homes.remove(0))
        } else {
            None
        };
        session.homes.push(home);
        self.counts.add(worker, 1);
        if let Some(replaced) = replaced {
            self.counts.add(replaced.worker, -1);
        }

        if self.live.len() > self.limit
            && let Some(victim) = self.counts.occupancy.victim(&mut self.live, |session| session.tenant)
        {
            self.finish(victim);
        }
    }

    /// The worker has begun to serve a request that was placed there.
    pub fn confirm(&mut self, key: SessionKey, slot: Slot) {
        let Some(session) = self.live.peek_mut(&key.session) else { return };
        for home in session.homes.iter_mut().filter(|home| home.scope == key.scope) {
            home.served_by = Some(self.counts.occupant(slot));
        }
    }

    /// The worker has refused or failed a request that was placed there.
    pub fn retract(&mut self, key: SessionKey, slot: Slot) {
        let Some(session) = self.live.peek_mut(&key.session) else { return };
        let is_there = |home: &Home| home.scope == key.scope && home.worker.slot == slot;
        let Some(at) = session.homes.iter().position(is_there) else { return };
        let home = &mut session.homes[at];
        home.tries = home.tries.saturating_sub(1);
        if home.tries > 0 {
            return;
        }

        self.counts.add(home.worker, -1);
        if let Some(worker) = home.served_by {
            home.worker = worker;
            self.counts.add(worker, 1);
        } else {
            session.homes.remove(at);
        }
        if session.homes.is_empty() {
            self.finish(key.session);
        }
    }

    pub fn finish(&mut self, session: u64) {
        if let Some(session) = self.live.pop(&session) {
            self.counts.vacate(session);
        }
    }

    pub fn expire(&mut self, now: Time) {
        for _ in 0..EXPIRED_AT_ONCE {
            match self.live.peek_lru() {
                Some((_, oldest)) if now - oldest.used > self.max_idle => self.drop_oldest(),
                _ => break,
            }
        }
    }

    fn drop_oldest(&mut self) {
        if let Some((_, session)) = self.live.pop_lru() {
            self.counts.vacate(session);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sessions() -> Sessions {
        let mut sessions = Sessions::new(12, Millis(40.0));
        (0..3).for_each(|slot| sessions.reset(Slot(slot)));
        sessions
    }

    fn key(number: u8) -> SessionKey {
        SessionKey::new((number / 2).into(), "m", Pool::ALL[usize::from(number % 2)], 0)
    }

    #[test]
    fn counts_always_equal_the_homes_that_can_be_found() {
        let (mut rng, mut sessions, mut counts) = (fastrand::Rng::with_seed(3), sessions(), [0; 3]);
        for now in (0..5000).map(|ms| Time::from_ms(ms.into())) {
            let (n, slot) = (rng.u8(..40), Slot(rng.u32(..3)));
            match rng.u8(..30) {
                0 => sessions.reset(slot),
                1..5 => {
                    sessions.finish(key(n).session);
                    assert_eq!(sessions.home(key(n), now), None);
                }
                5..10 => sessions.confirm(key(n), slot),
                10..15 => sessions.retract(key(n), slot),
                _ => {
                    sessions.place(key(n), slot, now, now);
                    assert_eq!(sessions.home(key(n), now), Some(slot));
                }
            }
            sessions.expire(now);
            sessions.take_changes().for_each(|(slot, count)| counts[slot.index()] = count as usize);
            assert_eq!(counts[slot.index()], (0..40).filter(|&n| sessions.home(key(n), now) == Some(slot)).count());
            assert!(sessions.total() <= 12);
        }
        sessions.expire(Time::from_ms(5041.0));
        assert_eq!(sessions.total(), 0);
    }

    #[test]
    fn a_session_goes_back_once_every_try_elsewhere_is_refused_and_old_news_revives_none() {
        let (mut sessions, now) = (sessions(), Time::from_ms(100.0));
        sessions.place(key(0), Slot(0), now, now);
        sessions.confirm(key(0), Slot(0));
        (0..2).for_each(|_| sessions.place(key(0), Slot(1), now, now));
        for expected in [1, 0] {
            sessions.retract(key(0), Slot(1));
            assert_eq!(sessions.home(key(0), now), Some(Slot(expected)));
        }
        sessions.place(key(2), Slot(0), now - Millis(41.0), now);
        assert_eq!(sessions.total(), 1);
    }
}
