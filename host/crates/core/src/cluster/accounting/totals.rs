//! Adds a request to a worker's load and beliefs, and takes it off again exactly.
//!
//! All of it is behind one lock, which is held for microseconds: never during a call to a policy, and never for work
//! that grows with the prompt.

mod sessions;

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_protocol::gauges::CacheSize;
use pointsman_protocol::reply::Usage;

use super::booking::{Booking, Demand, Stamps};
use super::estimates::PrefillRates;
use super::load::{Load, LoadCopy, LoadTable};
use super::pace::{LEAST_TIMED, Pace};
use crate::cache::events::{EventMatch, EventView};
use crate::cache::{Accuracy, Divergence, Found, PrefixIndex, Stamped};
use crate::cluster::settings::Settings;
use crate::fleet::Worker;
use crate::request::Request;
use crate::sessions::Sessions;
use crate::sessions::residency::Residency;
use crate::types::{BySlot, Millis, Slot, Time, Tokens};

/// What came back, for learning from.
pub struct Reply {
    pub was_served: bool,
    pub total: Millis,
    pub usage: Usage,
    /// As the engine reports it.
    pub prefill: Option<Millis>,
}

/// The requests in flight that this replica has sent, and so would hear of.
#[derive(Clone, Copy, Default)]
pub struct OwnRequests {
    pub streamed: u32,
    pub unstreamed: u32,
    /// The longest prefill of any one request since none were in flight, wherever it is computed.
    pub longest_prefill: Tokens,
}

impl OwnRequests {
    pub fn count(self) -> u32 {
        self.streamed + self.unstreamed
    }

    fn of_kind(&mut self, demand: &Demand) -> &mut u32 {
        if demand.shows_prefill_end { &mut self.streamed } else { &mut self.unstreamed }
    }

    fn add(&mut self, demand: &Demand) {
        let earlier = if self.count() == 0 { Tokens::ZERO } else { self.longest_prefill };
        self.longest_prefill = earlier.max(demand.prompt - demand.cached.unwrap_or_default());
        *self.of_kind(demand) += 1;
    }
}

#[derive(Clone, Copy, Default)]
pub struct WorkerTotals {
    pub placements: u64,
    pub own: OwnRequests,
    pub accuracy: Accuracy,
    /// What its engine's gauges and its engine's description have said of its cache.
    pub reported_cache: CacheSize,
    pub described_cache: CacheSize,
}

pub struct Accounting {
    pub loads: LoadTable,
    pub totals: BySlot<WorkerTotals>,
    /// The index has locks of its own. It is here for the changes that must keep in step with the rest.
    pub index: Arc<PrefixIndex>,
    pub events: EventView,
    pub rates: PrefillRates,
    /// Goes up whenever load is released, which is when a held request may have become routable.
    pub releases: u64,
    sessions: Sessions,
    residency: Residency,
    /// Estimated prefills by their end and ticket.
    due: BTreeMap<(Time, u64), (Slot, Tokens)>,
}

impl Accounting {
    pub fn new(settings: &Settings, index: Arc<PrefixIndex>) -> Self {
        Self {
            loads: LoadTable::default(),
            totals: BySlot::default(),
            index,
            // The estimate keeps a quarter, since it stands in for the events that do not fit.
            events: EventView::new(settings.index_bytes / 4 * 3),
            rates: PrefillRates::default(),
            releases: 0,
            sessions: Sessions::new(settings.max_sessions, settings.session_idle),
            residency: Residency::new(settings.max_sessions, settings.session_idle),
            due: BTreeMap::new(),
        }
    }

    /// For a worker that joins. Requests that are still draining from its last stay remain in its load.
    pub fn open(&mut self, worker: &Worker) {
        let slot = worker.slot();
        let totals = self.totals.grow_to(slot, WorkerTotals::default);
        *totals = WorkerTotals { own: totals.own, ..WorkerTotals::default() };
        self.index.reset(slot);
        self.reset_residency(slot);
        self.loads.change(slot).kv_capacity = Tokens::ZERO;
        self.change_sessions(|sessions| sessions.reset(slot));
        self.rates.reset(slot);
        self.rates.set_weight(slot, worker.spec.weight, &mut self.loads);
    }

    /// Releases what time alone has ended.
    pub fn settle(&mut self, now: Time) {
        while let Some(first) = self.due.first_entry().filter(|first| first.key().0 <= now) {
            let ((end, _), (slot, tokens)) = first.remove_entry();
            let load = self.loads.change(slot);
            load.prefill_tokens -= tokens;
            load.prefilling_since = end;
            self.releases += 1;
        }
        self.change_sessions(|sessions| sessions.expire(now));
        self.releases += u64::from(self.change_residency(|residency| residency.expire(now)));
    }

    pub fn next_due(&self) -> Option<Time> {
        let first_prefill_end = self.due.first_key_value().map(|((end, _), _)| *end);
        [first_prefill_end, self.residency.next_due()].into_iter().flatten().min()
    }

    /// Brings a copy of the loads up to date, and returns the count of releases.
    pub fn refresh(&mut self, copy: &mut LoadCopy, now: Time) -> u64 {
        self.settle(now);
        self.loads.update(copy);
        self.releases
    }

    /// `uncached` is the part of the prompt that is new to the worker's cache. The prompt is entered in the index
    /// afterwards, without the lock, by [`Booking::enter_prompt`].
    pub fn book(
        &mut self,
        demand: Demand,
        request: &Request,
        found: &EventMatch,
        uncached: Tokens,
        now: Time,
    ) -> (Booking, Stamps) {
        let slot = demand.slot;
        self.totals[slot].placements += 1;
        if let Some(key) = demand.session {
            self.change_sessions(|sessions| sessions.place(key, slot, now, now));
        }
        let as_text = if request.blocks_as_text.is_some() { Some(self.index.stamp(slot, Tokens::ZERO)) } else { None };
        let prompt = self.stamp(slot, uncached, now);
        if request.turn.is_none() {
            self.residency.expect_short(slot, demand.prompt, uncached);
        }
        if demand.cached.is_some() {
            self.events.expect(slot, prompt.stamp, request, found);
        }
        let mut booking = Booking {
            demand,
            stamp: prompt.stamp,
            is_loaded: false,
            is_confirmed: false,
            prefill_tokens: Tokens::ZERO,
            due: None,
            tokens_ahead: 0.0,
            tokens_beside: self.loads.all()[slot].active_tokens,
            short_prefill: None,
            indexed: None,
            indexed_as_text: None,
        };
        self.load(&mut booking, now);
        (booking, Stamps { prompt, as_text })
    }

    /// Counts a prompt that was sent to a worker, by this gateway or by another replica.
    pub fn stamp(&mut self, slot: Slot, uncached: Tokens, at: Time) -> Stamped {
        let stamped = self.index.stamp(slot, uncached);
        if let Some(evidence) = self.events.evidence(slot) {
            evidence.sent(stamped.stamp, at);
        }
        stamped
    }

    /// Puts the booking in its worker's load, as of now.
    pub fn load(&mut self, booking: &mut Booking, now: Time) {
        let demand = booking.demand;
        let prefill = demand.prefill();
        let load = self.loads.change(demand.slot);
        booking.tokens_ahead = load.prefill_wait(now).0 * load.prefill_rate;
        if prefill > Tokens::ZERO && !demand.shows_prefill_end {
            let due = now + Millis((booking.tokens_ahead + prefill.as_f64()) / load.prefill_rate);
            self.due.insert((due, demand.ticket), (demand.slot, prefill));
            booking.due = Some(due);
        }
        load.reserve(demand.prompt, prefill, now);
        self.totals[demand.slot].own.add(&demand);
        booking.is_loaded = true;
        booking.prefill_tokens = prefill;
    }

    /// Takes the booking out of its worker's load, if it is in.
    pub fn unload(&mut self, booking: &mut Booking) {
        if std::mem::take(&mut booking.is_loaded) {
            self.release_prefill(booking);
            let load = self.loads.change(booking.demand.slot);
            load.in_flight -= 1;
            load.active_tokens -= booking.demand.prompt;
            *self.totals[booking.demand.slot].own.of_kind(&booking.demand) -= 1;
        }
    }

    /// Holds room for a request that has not been placed yet, and returns the load as it was without it.
    pub fn claim(&mut self, demand: &Demand, now: Time) -> Load {
        let load = self.loads.change(demand.slot);
        let before = *load;
        load.reserve(demand.prompt, demand.prefill(), now);
        before
    }

    pub fn unclaim(&mut self, demand: &Demand) {
        let load = self.loads.change(demand.slot);
        load.in_flight -= 1;
        load.active_tokens -= demand.prompt;
        load.prefill_tokens -= demand.prefill();
        self.releases += 1;
    }

    /// The worker has shown that it is done with the prompt.
    pub fn prefilled(&mut self, booking: &mut Booking, now: Time) {
        self.confirm(booking);
        let slot = booking.demand.slot;
        let tokens = self.release_prefill(booking);
        if tokens == Tokens::ZERO {
            return;
        }
        let time = now - std::mem::replace(&mut self.loads.change(slot).prefilling_since, now);
        if tokens >= LEAST_TIMED {
            self.rates.learn(slot, time, &mut self.loads, |pace, time| pace.prefilled(tokens, time));
        } else {
            booking.short_prefill = Some(time);
        }
    }

    fn release_prefill(&mut self, booking: &mut Booking) -> Tokens {
        // If its estimated end has passed, `settle` has released the prefill already.
        let is_settled = match booking.due.take() {
            Some(due) => self.due.remove(&(due, booking.demand.ticket)).is_none(),
            None => false,
        };
        let tokens = std::mem::take(&mut booking.prefill_tokens);
        let tokens = if is_settled { Tokens::ZERO } else { tokens };
        self.loads.change(booking.demand.slot).prefill_tokens -= tokens;
        self.releases += 1;
        tokens
    }

    fn confirm(&mut self, booking: &mut Booking) {
        if !booking.is_confirmed
            && let Some(key) = booking.demand.session
        {
            self.sessions.confirm(key, booking.demand.slot);
        }
        booking.confirm();
    }

    /// The worker has refused or failed the request before it began to serve it, so it is not the session's home.
    pub fn retract(&mut self, booking: &mut Booking) {
        if std::mem::replace(&mut booking.is_confirmed, true) {
            return;
        }
        let slot = booking.demand.slot;
        if let Some(evidence) = self.events.evidence(slot) {
            evidence.retract(booking.stamp);
        }
        if let Some(key) = booking.demand.session {
            self.change_sessions(|sessions| sessions.retract(key, slot));
        }
    }

    /// Takes back all that the booking still holds, and learns from the reply.
    pub fn release(&mut self, booking: &mut Booking, reply: &Reply, now: Time) -> Option<Divergence> {
        let demand = booking.demand;
        let slot = demand.slot;
        let was_estimated = booking.due.is_some();
        self.confirm(booking);
        self.unload(booking);
        if let Some(evidence) = self.events.evidence(slot) {
            evidence.ended(booking.stamp, reply.was_served, now);
        }

        let reported_prompt = reply.usage.prompt.filter(|&tokens| tokens > 0.0 && demand.prompt > Tokens::ZERO);
        let prompt = reported_prompt.unwrap_or(demand.prompt.as_f64());
        // As a share, so that an error in the token estimate does not pass for one about the cache.
        let predicted = (demand.cached?.as_f64() / demand.prompt.as_f64().max(1.0) * prompt).round();
        let reported = reported_prompt.and(reply.usage.cached).map(|cached| cached.min(prompt));
        let computed = Tokens::from_f64(prompt - reported.unwrap_or(predicted));

        // A long prefill whose end was seen has been learned from already.
        let is_learned = demand.shows_prefill_end && demand.prefill() >= LEAST_TIMED;
        let reported_time = if is_learned { None } else { reply.prefill };
        if let Some(time) = reported_time.or(booking.short_prefill) {
            if Pace::is_telling(computed, time) || self.rates.are_belied_by(computed, time) {
                self.rates.learn(slot, time, &mut self.loads, |pace, time| pace.prefilled(computed, time));
            }
        } else if was_estimated && reported_prompt.is_some() {
            let prefilled = booking.tokens_ahead + computed.as_f64();
            let output = reply.usage.completion;
            // With one token of output, the whole time is the prefill's.
            let is_all_prefill = output.is_none_or(|tokens| tokens <= 1.0) && booking.tokens_ahead == 0.0;
            if prefilled >= LEAST_TIMED.as_f64() {
                let learn = |pace: &mut Pace, time| pace.replied(prefilled, output.unwrap_or(0.0), time);
                self.rates.learn(slot, reply.total, &mut self.loads, learn);
            } else if is_all_prefill && Pace::is_telling(computed, reply.total) {
                self.rates.learn(slot, reply.total, &mut self.loads, |pace, time| pace.prefilled(computed, time));
            }
        }

        let cached = reported?;
        let found = Found { prompt, predicted, cached, beside: booking.tokens_beside.as_f64() };
        if let Some(indexed) = &booking.indexed {
            self.index.confirm(&indexed.insertion, found);
        }
        self.totals[slot].accuracy.add(prompt, predicted, cached, now)
    }
}
