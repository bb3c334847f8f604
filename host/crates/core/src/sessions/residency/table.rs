//! Follows sessions from turn to turn, and keeps each worker's footprint in step.

mod evidence;
mod stays;

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use lru::LruCache;
use pointsman_protocol::prompt::Blocks;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::counters::Counters;
use super::evictions::Comeback;
use super::footprint::{Footprint, Part};
use super::habits::Habits;
use super::leaving::{LastUse, Leaving};
use super::returns::Returns;
use super::session::{Session, SessionView, Stay};
use crate::cache::Fork;
use crate::request::turn::{Ending, Turn, name_anchor};
use crate::types::{BySlot, Millis, Occupancy, Position, Slot, Time, Tokens};

/// A session takes about 300 bytes, and up to 1 KiB more while resident. Past this many, the tenants that have most
/// lose their oldest.
const MAX_SESSIONS: usize = 131_072;
/// Adapters come and go, so past this all is learned again.
const MAX_MODELS: usize = 1024;
/// Clients rewrite the end of a prompt from turn to turn. A turn may leave out so many tokens of the last, up to a quarter.
const MAX_REWRITTEN_TOKENS: f64 = 1024.0;
/// Another replica's turn is taken to have ended by then, in case word of that was lost.
const LONGEST_FOREIGN_TURN: Millis = Millis(900_000.0);
/// Up to this many times its capacity, a cache loses only the ends of histories.
const OVERFLOW: f64 = 1.03;
/// No room is kept for a kind of session that comes back less often.
const LEAST_RETURN_SHARE: f64 = 0.2;

/// Identifies a turn in flight.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Owner {
    /// The replica that has sent the turn. None for this one.
    pub replica: Option<u64>,
    /// The turn's ticket on that replica.
    pub ticket: u64,
}

/// What one worker has resident.
pub struct Resident {
    pub sessions: u32,
    pub tokens: Tokens,
    pub leaving_tokens: Tokens,
}

#[derive(Default)]
struct Cache {
    footprint: Footprint,
    residents: HashSet<u64>,
    leaving: Leaving,
    counters: Counters,
    resets: u32,
    /// How many turns have taken the cache past its capacity.
    overflows: u32,
    /// The engine's last report had waiting requests.
    has_queue: bool,
}

struct InFlight {
    session: u64,
    sent: Time,
    slot: Slot,
    comeback: Option<Comeback>,
}

pub struct Residency {
    sessions: LruCache<u64, Session>,
    occupancy: Occupancy,
    by_anchor: HashMap<u64, u64>,
    in_flight: HashMap<Owner, InFlight>,
    /// Resident sessions that pause, by when they cease to be resident.
    deadlines: BTreeSet<(Time, u64)>,
    caches: BySlot<Cache>,
    changed: Vec<Slot>,
    habits: HashMap<u64, Habits>,
    returns: Returns,
    begun: u64,
    limit: usize,
    max_idle: Millis,
}

impl Residency {
    pub fn new(limit: usize, max_idle: Millis) -> Self {
        Self {
            sessions: LruCache::unbounded(),
            occupancy: Occupancy::default(),
            by_anchor: HashMap::default(),
            in_flight: HashMap::default(),
            deadlines: BTreeSet::new(),
            caches: BySlot::default(),
            changed: Vec::new(),
            habits: HashMap::default(),
            returns: Returns::default(),
            begun: 0,
            limit: limit.min(MAX_SESSIONS),
            max_idle,
        }
    }

    /// The workers whose footprints may have changed since the last call.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Slot, Resident)> {
        self.changed.drain(..).map(|slot| {
            let Cache { residents, footprint, leaving, .. } = &self.caches[slot];
            let sessions = residents.len() as u32;
            (slot, Resident { sessions, tokens: footprint.tokens(), leaving_tokens: leaving.tokens() })
        })
    }

    /// The worker's cache is empty, so it is no session's home.
    pub fn reset(&mut self, slot: Slot) {
        let cache = self.caches.grow_to(slot, Cache::default);
        cache.resets = cache.resets.wrapping_add(1);
        for id in std::mem::take(&mut cache.residents) {
            self.change(id, |table, session| table.vacate(id, session));
        }
    }

    /// Takes a session out of the table for `change`, which can then borrow both.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut Self, &mut Session)) {
        if let Some(mut session) = self.sessions.pop(&id) {
            change(self, &mut session);
            self.sessions.put(id, session);
        }
    }

    /// Finds the session that a turn continues, or begins one. `fork` is where its prompt leaves all earlier ones. A turn that
    /// opens a conversation continues none.
    pub fn recognise(&mut self, turn: &mut Turn, blocks: &Blocks, fork: Option<Fork>, is_opening: bool, now: Time) {
        turn.kind = turn.kind(fork.map_or(0, |fork| fork.depth));
        let fork = if is_opening { None } else { fork };
        let shared = fork.map_or(0, |fork| (fork.depth * blocks.block).min(blocks.len)) as f64;
        let tokens_per_unit = f64::from(turn.tokens) / blocks.len as f64;

        let idle = |anchor: u64| {
            let id = *self.by_anchor.get(&anchor)?;
            self.sessions.peek(&id).filter(|session| session.in_flight == 0).map(|session| (id, session))
        };
        let extended = fork.and_then(|fork| idle(fork.branch_end)).filter(|(_, session)| {
            let length = f64::from(session.length);
            turn.length > session.length
                && shared >= length - (MAX_REWRITTEN_TOKENS / tokens_per_unit).min(length / 4.0)
        });
        let named = || idle(turn.anchors.name).filter(|(_, session)| shared >= f64::from(session.length) / 2.0);

        match extended.or_else(named) {
            Some((id, session)) => {
                turn.session = id;
                turn.kind = session.kind;
                turn.pause = session.paused.map(|paused| now - paused);
                turn.kept = (shared.min(session.length.into()) * tokens_per_unit) as u32;
                turn.anchors.fork = match fork {
                    Some(fork) if extended.is_some() => blocks.hashes[fork.depth - 1],
                    _ => 0,
                };
                self.came_back(turn, now);
            }
            None => {
                self.begun += 1;
                let mix = [self.begun, now.as_ms().to_bits()].map(u64::to_le_bytes);
                turn.session = xxh3_64_with_seed(mix.as_flattened(), turn.anchors.end);
            }
        }
        turn.is_among_quick = self.window(turn.model, now) > Millis::ZERO;
    }

    /// The longest that the model's sessions stay resident between turns.
    pub fn window(&self, model: u64, now: Time) -> Millis {
        self.habits.get(&model).map_or(Millis::ZERO, |habits| habits.window(u32::MAX, now))
    }

    fn came_back(&mut self, turn: &Turn, now: Time) {
        let Some(session) = self.sessions.peek_mut(&turn.session) else { return };
        if session.paused.take().is_none() {
            return;
        }
        let Some(pause) = turn.pause else { return };
        let Some(habits) = self.habits.get_mut(&turn.model) else { return };

        habits.came_back(session.turns, session.tokens, pause);
        if std::mem::take(&mut session.is_uncounted) {
            self.returns.count_turn(session.kind, session.turns);
        }
        // The window is only just being learned while the first sessions come back.
        if pause <= habits.window(u32::MAX, now).max(habits.refill()) {
            self.returns.count_return(session.kind, session.turns);
        }
    }

    /// `position` finds a worker among the candidates.
    pub fn view(&self, turn: &Turn, position: impl FnOnce(Slot) -> Option<Position>, now: Time) -> SessionView {
        let session = self.sessions.peek(&turn.session);
        let turns = session.map_or(0, |session| session.turns);
        let learned = || self.returns.share(turn.kind, turns + 1).or((turns > 0).then_some(1.0));
        let new = SessionView {
            window: self.window(turn.model, now),
            eviction_share: self.habits.get(&turn.model).and_then(|habits| habits.evictions.share()),
            return_share: if turn.is_last { Some(0.0) } else { learned() },
            ..SessionView::default()
        };
        let Some(session) = session else { return new };

        let cache = &self.caches[session.slot];
        let own = session.part();
        SessionView {
            turns,
            in_flight: session.in_flight,
            resident_for: session.stay.as_ref().map(|stay| now - stay.since),
            tokens: own.tokens.saturating_sub(cache.footprint.held_by_others(own.marks, own.marks)),
            last_worker: if session.resets == cache.resets { position(session.slot) } else { None },
            own_tokens_there: turn.tokens.saturating_sub(cache.footprint.held_by_others(&turn.marks, own.marks)),
            ..new
        }
    }

    /// The tokens on that worker that must make way for the turn.
    pub fn yielding(&self, turn: &Turn, slot: Slot, capacity: Tokens) -> f64 {
        let footprint = &self.caches[slot].footprint;
        if capacity == Tokens::ZERO || footprint.tokens() + Tokens(turn.tokens.into()) <= capacity {
            return 0.0;
        }
        let there = self.sessions.peek(&turn.session).filter(|session| session.slot == slot);
        let more = turn.tokens.saturating_sub(there.map_or(0, |session| session.part().tokens));
        footprint.yielding(turn.holder, more.into(), capacity.as_f64())
    }

    /// A turn was sent to the worker, which can keep `capacity` tokens, or an unknown number if that is zero.
    pub fn begin(&mut self, owner: Owner, turn: &Turn, slot: Slot, capacity: Tokens, sent: Time) {
        // Another replica's arrival is heard of only now.
        self.came_back(turn, sent);

        let known = self.sessions.pop(&turn.session);
        if let Some(session) = &known {
            self.occupancy.remove(session.holder.tenant);
        }
        let mut session = known.unwrap_or_default();
        let has_stayed = session.turns > 0 && session.slot == slot && session.resets == self.caches[slot].resets;
        let comeback = self.expect(turn, has_stayed.then_some(&session), slot, capacity);
        self.in_flight.insert(owner, InFlight { session: turn.session, sent, slot, comeback });

        let since = session.stay.as_ref().map_or(sent, |stay| stay.since);
        if !has_stayed {
            self.vacate(turn.session, &mut session);
        }
        self.set_deadline(turn.session, &mut session, None);

        let cache = &mut self.caches[slot];
        cache.footprint.replace(
            session.part(),
            Part { holder: turn.holder, tokens: turn.tokens, marks: &turn.marks, is_lent: false },
        );
        cache.residents.insert(turn.session);
        cache.leaving.resumed(LastUse { at: session.used, id: turn.session });
        let overflows = cache.overflows;
        if (cache.footprint.tokens() + cache.leaving.tokens()).as_f64() > OVERFLOW * capacity.as_f64() {
            cache.overflows = overflows.wrapping_add(1);
        }
        self.changed.push(slot);

        self.drop_anchors(turn.session, &session);
        let anchors = turn.anchors.all().into_iter().filter(|anchor| *anchor != 0);
        self.by_anchor.extend(anchors.map(|anchor| (anchor, turn.session)));
        let session = Session {
            model: turn.model,
            kind: turn.kind,
            holder: turn.holder,
            slot,
            resets: self.caches[slot].resets,
            tokens: turn.tokens,
            length: turn.length,
            anchors: turn.anchors,
            turns: session.turns.saturating_add(1),
            in_flight: session.in_flight + 1,
            paused: None,
            is_uncounted: false,
            used: sent,
            stay: Some(Stay {
                since,
                until: None,
                lends_until: None,
                is_lent: false,
                marks: turn.marks.clone(),
                overflows,
            }),
            left_at: 0,
        };
        self.sessions.put(turn.session, session);
        self.occupancy.add(turn.holder.tenant);

        if self.sessions.len() > self.limit
            && let Some(victim) = self.occupancy.victim(&mut self.sessions, |session| session.holder.tenant)
        {
            self.forget(victim);
        }
    }

    /// `refill` gives the time that a worker takes to prefill its whole cache.
    pub fn end(&mut self, owner: Owner, ending: Ending, refill: impl FnOnce(Slot) -> Millis, at: Time) {
        let Some(InFlight { session: id, slot, comeback, .. }) = self.in_flight.remove(&owner) else { return };
        if self.habits.len() >= MAX_MODELS {
            self.habits.clear();
        }
        if let Some(comeback) = comeback {
            self.judge(comeback, slot, ending, at);
        }
        self.change(id, |table, session| {
            table.record_ending(session, ending, at);
            if session.in_flight == 0 {
                table.pause_or_vacate(id, session, ending, refill, at);
            }
        });
        if ending.is_last {
            self.forget(id);
        }
    }

    fn record_ending(&mut self, session: &mut Session, ending: Ending, at: Time) {
        session.in_flight = session.in_flight.saturating_sub(1);
        if ending.was_refused {
            session.turns = session.turns.saturating_sub(1);
        }
        session.used = at;

        let cache = &mut self.caches[session.slot];
        if session.stay.is_some()
            && let Some(tokens) = ending.tokens
        {
            cache.footprint.replace(session.part(), Part { tokens, ..session.part() });
            session.tokens = tokens;
            self.changed.push(session.slot);
        }

        let habits = self.habits.entry(session.model).or_default();
        if ending.cached_share.is_some() || cache.counters.is_live() {
            habits.evictions.can_be_seen();
        }
    }

    /// The session has no turn in flight any more. It stays resident for a while if it is likely to come back.
    fn pause_or_vacate(
        &mut self,
        id: u64,
        session: &mut Session,
        ending: Ending,
        refill: impl FnOnce(Slot) -> Millis,
        at: Time,
    ) {
        let habits = self.habits.entry(session.model).or_default();
        session.is_uncounted = !ending.was_refused;
        if !ending.was_refused && !ending.is_last {
            habits.turn_ended(session.turns, session.tokens, refill(session.slot));
            session.paused = Some(at);
        }

        let window = habits.window(session.turns, at);
        let is_expected =
            self.returns.share(session.kind, session.turns).is_none_or(|share| share >= LEAST_RETURN_SHARE);
        if session.paused.is_some() && session.stay.is_some() && is_expected && window > Millis::ZERO {
            self.caches[session.slot].leaving.paused(LastUse { at, id });
            self.set_deadline(id, session, Some(at + window));
        } else {
            self.vacate(id, session);
        }
    }

    /// The turns of other replicas that will not be heard to end.
    pub fn abandoned(&self, is_heard: impl Fn(u64) -> bool, now: Time) -> Vec<Owner> {
        let is_lost = |replica, turn: &InFlight| !is_heard(replica) || now - turn.sent > LONGEST_FOREIGN_TURN;
        let lost = self.in_flight.iter().filter(|(owner, turn)| owner.replica.is_some_and(|id| is_lost(id, turn)));
        lost.map(|(owner, _)| *owner).collect()
    }

    /// The client has ended the session with this hash of a name.
    pub fn finish(&mut self, name: u64) {
        let named = self.habits.keys().filter_map(|model| self.by_anchor.get(&name_anchor(name, *model)));
        let ids: Vec<_> = named.copied().collect();
        for id in ids {
            self.forget(id);
        }
    }

    fn forget(&mut self, id: u64) {
        if let Some(mut session) = self.sessions.pop(&id) {
            self.occupancy.remove(session.holder.tenant);
            self.vacate(id, &mut session);
            self.drop_anchors(id, &session);
        }
    }

    /// An anchor that another session has taken over stays.
    fn drop_anchors(&mut self, id: u64, session: &Session) {
        for anchor in session.anchors.all() {
            if self.by_anchor.get(&anchor) == Some(&id) {
                self.by_anchor.remove(&anchor);
            }
        }
    }

    /// Ends the session's stay on its worker, if it has one.
    fn vacate(&mut self, id: u64, session: &mut Session) {
        if std::mem::take(&mut session.is_uncounted) {
            self.returns.count_turn(session.kind, session.turns);
        }
        if session.stay.is_none() {
            return;
        }

        self.set_deadline(id, session, None);
        let cache = &mut self.caches[session.slot];
        let before = cache.footprint.tokens();
        cache.footprint.replace(session.part(), Part::default());
        cache.residents.remove(&id);
        let freed = before.saturating_sub(cache.footprint.tokens());
        cache.leaving.left(LastUse { at: session.used, id }, freed.0 as u32);
        session.stay = None;
        session.left_at = cache.footprint.entered;
        self.changed.push(session.slot);
    }
}
