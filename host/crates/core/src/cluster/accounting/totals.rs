//! Adds a request to a worker's load and beliefs, and takes it off again exactly.
//!
//! All of it is behind one lock, which is held for microseconds and never during a call to a policy.

mod sessions;

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_protocol::gauges::CacheSize;
use pointsman_protocol::prompt::Blocks;
use pointsman_protocol::reply::Usage;

use super::estimates::{PrefillRates, TokenRatios};
use super::load::{Load, LoadCopy, LoadTable};
use super::pace::{LEAST_TIMED, Pace};
use crate::cache::events::{EventMatch, EventView};
use crate::cache::{Accuracy, Divergence, Found, Insertion, PrefixIndex, PromptSize, Stamp};
use crate::cluster::settings::Settings;
use crate::fleet::{Candidates, Worker};
use crate::request::Request;
use crate::sessions::residency::Residency;
use crate::sessions::{SessionKey, Sessions};
use crate::types::{BySlot, Millis, Slot, Time, Tokens};

/// What one placement asks of a worker.
#[derive(Clone, Copy)]
pub struct Demand {
    pub ticket: u64,
    pub slot: Slot,
    pub prompt: Tokens,
    /// None for a decode leg, whose prompt is computed elsewhere.
    pub cached: Option<Tokens>,
    /// Otherwise the end of its prefill is estimated.
    pub shows_prefill_end: bool,
    pub session: Option<SessionKey>,
}

impl Demand {
    pub fn prefill(&self) -> Tokens {
        self.cached.map_or(Tokens::ZERO, |cached| self.prompt - cached)
    }
}

/// What one placement has added, and must take back.
pub struct Booking {
    pub demand: Demand,
    /// Whether it is in the worker's load.
    is_loaded: bool,
    /// Zero once released.
    prefill_tokens: Tokens,
    /// When its prefill is taken to end, if no first token will be seen.
    due: Option<Time>,
    /// Estimated tokens that the worker had to prefill first.
    tokens_ahead: f64,
    /// The tokens of the requests that the worker had in flight then.
    tokens_beside: Tokens,
    /// The time of a prefill so short that only the reply's usage can tell its tokens.
    short_prefill: Option<Millis>,
    indexed: Indexed,
    /// See [`Request::blocks_as_text`].
    indexed_as_text: Option<Box<Indexed>>,
    /// For a prompt whose tokens were estimated: its model and size.
    estimated_from: Option<(Arc<str>, PromptSize)>,
}

/// A prompt in the prefix index.
struct Indexed {
    insertion: Insertion,
    /// The prompt's hashes, until the worker has begun to serve it.
    unconfirmed: Option<Arc<Blocks>>,
}

/// What was taken out of the index, for the other replicas to do likewise.
pub struct Retracted {
    pub hashes: Vec<u64>,
    /// The worker had so many of them before.
    pub kept: u32,
}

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
    /// Of any one request since there were none, wherever it is computed.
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
    pub index: PrefixIndex,
    pub events: EventView,
    pub rates: PrefillRates,
    pub ratios: TokenRatios,
    /// Goes up whenever load is released, which is when a held request may have become routable.
    pub releases: u64,
    sessions: Sessions,
    residency: Residency,
    /// Estimated prefills by their end and ticket.
    due: BTreeMap<(Time, u64), (Slot, Tokens)>,
    depths: BySlot<u32>,
    stamps: BySlot<Stamp>,
}

impl Accounting {
    pub fn new(settings: &Settings) -> Self {
        Self {
            loads: LoadTable::default(),
            totals: BySlot::default(),
            index: PrefixIndex::new(settings.index_bytes, settings.worker_cache_tokens),
            // The estimate keeps a quarter, since it stands in for the events that do not fit.
            events: EventView::new(settings.index_bytes / 4 * 3),
            rates: PrefillRates::default(),
            ratios: TokenRatios::default(),
            releases: 0,
            sessions: Sessions::new(settings.max_sessions, settings.session_idle),
            residency: Residency::new(settings.max_sessions, settings.session_idle),
            due: BTreeMap::new(),
            depths: BySlot::default(),
            stamps: BySlot::default(),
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
        self.due.first_key_value().map(|((end, _), _)| *end).into_iter().chain(self.residency.next_due()).min()
    }

    /// The leading tokens of the prompt that each candidate is believed to have.
    pub fn cached_tokens(
        &mut self,
        request: &Request,
        found: &EventMatch,
        candidates: &Candidates,
        now: Time,
    ) -> Vec<f64> {
        if found.is_usable() {
            self.index.lookup_with_stamps(&request.blocks.hashes, &mut self.depths, &mut self.stamps);
        } else {
            self.index.lookup(&request.blocks.hashes, &mut self.depths);
        }
        // Most workers stop at the same depth, the end of the system prompt.
        let mut last = (0, 0.0);
        let tokens = |&slot: &Slot| {
            if self.depths[slot] != last.0 {
                last = (self.depths[slot], request.tokens_in(self.depths[slot]).as_f64());
            }
            last.1
        };
        let mut cached: Vec<_> = candidates.slots.iter().map(tokens).collect();
        if found.is_usable() {
            self.events.correct((request, found), candidates, &self.stamps, &mut cached, now);
        }
        cached
    }

    /// Brings a copy of the loads up to date, and returns the count of releases.
    pub fn refresh(&mut self, copy: &mut LoadCopy, now: Time) -> u64 {
        self.settle(now);
        self.loads.update(copy);
        self.releases
    }

    /// `uncached` is the part of the prompt that is new to the worker's cache.
    pub fn book(
        &mut self,
        demand: Demand,
        request: &Request,
        found: &EventMatch,
        uncached: Tokens,
        now: Time,
    ) -> Booking {
        let slot = demand.slot;
        self.totals[slot].placements += 1;
        if let Some(key) = demand.session {
            self.change_sessions(|sessions| sessions.place(key, slot, now, now));
        }
        let indexed_as_text = request.blocks_as_text.as_ref().map(|blocks| {
            let insertion = self.index.insert(&blocks.hashes, slot, Tokens::ZERO);
            Box::new(Indexed { insertion, unconfirmed: Some(blocks.clone()) })
        });
        let insertion = self.remember(&request.blocks.hashes, slot, uncached, now);
        if request.turn.is_none() {
            self.residency.expect_short(slot, demand.prompt, uncached);
        }
        if demand.cached.is_some() {
            self.events.expect(slot, insertion.stamp, request, found);
        }
        let mut booking = Booking {
            demand,
            is_loaded: false,
            prefill_tokens: Tokens::ZERO,
            due: None,
            tokens_ahead: 0.0,
            tokens_beside: self.loads.all()[slot].active_tokens,
            short_prefill: None,
            indexed: Indexed { insertion, unconfirmed: Some(request.blocks.clone()) },
            indexed_as_text,
            estimated_from: PromptSize::of(&request.prompt).map(|size| (request.model.id.clone(), size)),
        };
        self.load(&mut booking, now);
        booking
    }

    /// Notes that a prompt was sent to a worker, by this gateway or by another replica.
    pub fn remember(&mut self, hashes: &[u64], slot: Slot, uncached: Tokens, at: Time) -> Insertion {
        let insertion = self.index.insert(hashes, slot, uncached);
        if let Some(evidence) = self.events.evidence(slot) {
            evidence.sent(insertion.stamp, at);
        }
        insertion
    }

    /// Puts the booking in its worker's load, as of now.
    pub fn load(&mut self, booking: &mut Booking, now: Time) {
        let (demand, prefill) = (booking.demand, booking.demand.prefill());
        let load = self.loads.change(demand.slot);
        booking.tokens_ahead = load.prefill_wait(now).0 * load.prefill_rate;
        if prefill > Tokens::ZERO && !demand.shows_prefill_end {
            let due = now + Millis((booking.tokens_ahead + prefill.as_f64()) / load.prefill_rate);
            self.due.insert((due, demand.ticket), (demand.slot, prefill));
            booking.due = Some(due);
        }
        load.reserve(demand.prompt, prefill, now);
        self.totals[demand.slot].own.add(&demand);
        (booking.is_loaded, booking.prefill_tokens) = (true, prefill);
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
        let (slot, tokens) = (booking.demand.slot, self.release_prefill(booking));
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
        let is_settled = booking.due.take().is_some_and(|due| self.due.remove(&(due, booking.demand.ticket)).is_none());
        let tokens = std::mem::take(&mut booking.prefill_tokens);
        let tokens = if is_settled { Tokens::ZERO } else { tokens };
        self.loads.change(booking.demand.slot).prefill_tokens -= tokens;
        self.releases += 1;
        tokens
    }

    fn confirm(&mut self, booking: &mut Booking) {
        if let Some(as_text) = &mut booking.indexed_as_text {
            as_text.unconfirmed = None;
        }
        if let (Some(_), Some(key)) = (booking.indexed.unconfirmed.take(), booking.demand.session) {
            self.sessions.confirm(key, booking.demand.slot);
        }
    }

    /// The worker has refused or failed the request, so its prompt is not believed to be cached there. If the worker had
    /// not begun to serve it, it is not the session's home either.
    pub fn retract(&mut self, booking: &mut Booking) -> Vec<Retracted> {
        let slot = booking.demand.slot;
        if !booking.is_confirmed() {
            if let Some(evidence) = self.events.evidence(slot) {
                evidence.retract(booking.indexed.insertion.stamp);
            }
            if let Some(key) = booking.demand.session {
                self.change_sessions(|sessions| sessions.retract(key, slot));
            }
        }
        let mut retracted = Vec::new();
        for indexed in [&mut booking.indexed].into_iter().chain(booking.indexed_as_text.as_deref_mut()) {
            if let Some(blocks) = indexed.unconfirmed.take() {
                self.index.retract(&blocks.hashes, slot, &indexed.insertion);
                retracted.push(Retracted { hashes: blocks.hashes.clone(), kept: indexed.insertion.kept_blocks() });
            } else if let Some(key) = self.index.retract_last_run(slot, &indexed.insertion) {
                retracted.push(Retracted { hashes: vec![key], kept: 0 });
            }
        }
        retracted
    }

    /// Takes back all that the booking still holds, and learns from the reply.
    pub fn release(&mut self, booking: &mut Booking, reply: &Reply, now: Time) -> Option<Divergence> {
        let (demand, slot, was_estimated) = (booking.demand, booking.demand.slot, booking.due.is_some());
        self.confirm(booking);
        self.unload(booking);
        if let Some(evidence) = self.events.evidence(slot) {
            evidence.ended(booking.indexed.insertion.stamp, reply.was_served, now);
        }
        let reported_prompt = reply.usage.prompt.filter(|&tokens| tokens > 0.0 && demand.prompt > Tokens::ZERO);
        if let Some(((model, size), prompt)) = booking.estimated_from.take().zip(reported_prompt) {
            self.ratios.learn(model, &size, prompt);
        }
        let prompt = reported_prompt.unwrap_or(demand.prompt.as_f64());
        // As a share, so that an error in the token estimate does not pass for one about the cache.
        let predicted = (demand.cached?.as_f64() / demand.prompt.as_f64().max(1.0) * prompt).round();
        let reported = reported_prompt.and(reply.usage.cached).map(|cached| cached.min(prompt));
        let computed = Tokens::from_f64(prompt - reported.unwrap_or(predicted));
        let is_learned = demand.shows_prefill_end && demand.prefill() >= LEAST_TIMED;
        if let Some(time) = reply.prefill.filter(|_| !is_learned).or(booking.short_prefill) {
            if Pace::is_telling(computed, time) || self.rates.are_belied_by(computed, time) {
                self.rates.learn(slot, time, &mut self.loads, |pace, time| pace.prefilled(computed, time));
            }
        } else if was_estimated && reported_prompt.is_some() {
            let (prefilled, output) = (booking.tokens_ahead + computed.as_f64(), reply.usage.completion);
            // With one token of output, the whole time is the prefill's.
            let is_all_prefill = output.is_none_or(|tokens| tokens <= 1.0) && booking.tokens_ahead == 0.0;
            if prefilled >= LEAST_TIMED.as_f64() {
                let learn = |pace: &mut Pace, time| pace.replied(prefilled, output.unwrap_or(0.0), time);
                self.rates.learn(slot, reply.total, &mut self.loads, learn);
            } else if is_all_prefill && Pace::is_telling(computed, reply.total) {
                self.rates.learn(slot, reply.total, &mut self.loads, |pace, time| pace.prefilled(computed, time));
            }
        }
        let found = Found { prompt, predicted, cached: reported?, beside: booking.tokens_beside.as_f64() };
        self.index.confirm(slot, &booking.indexed.insertion, found);
        self.totals[slot].accuracy.add(prompt, predicted, reported?, now)
    }
}

impl Booking {
    /// Whether the worker has begun to serve the prompt.
    pub fn is_confirmed(&self) -> bool {
        self.indexed.unconfirmed.is_none()
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded
    }

    /// The prefill that stood between the request and its first token when it was sent.
    pub fn tokens_to_first(&self) -> f64 {
        self.tokens_ahead + self.demand.prefill().as_f64()
    }
}
