//! The books that outlive any policy: every worker's load, cache and sessions, and what replies have
//! taught about them. Its lock is held for microseconds, and never during a call to a policy.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::kv_events::EventView;
use super::{Settings, Ticket};
use crate::cache::{Accuracy, Divergence, Guess, PrefixIndex, SessionKey, Sessions, TokenRatio};
use crate::fleet::{Candidates, Load, Pace, Worker};
use crate::policy::{End, Outcome, Request};

/// Models with a learned token ratio. Adapters come and go, so past this the table starts over.
const MAX_MODELS: usize = 4096;
/// A shorter prefill is mostly the engine's fixed costs, and says little of its rate.
const LEAST_TIMED_TOKENS: f64 = 256.0;

/// What one placement added to the books.
pub struct Entry {
    slot: usize,
    prompt_tokens: f64,
    /// None for a decode leg, whose prompt is computed elsewhere.
    cached_tokens: Option<f64>,
    /// Zero once released.
    prefill_tokens: f64,
    /// Its key in `Ledger::due`, when no first token will be seen.
    due: Option<(u64, u64)>,
    new_session: bool,
    /// Estimated tokens that the worker had to prefill first.
    tokens_ahead: f64,
    guess: Guess,
    /// The estimate's stamp on the prompt.
    stamp: f64,
    /// For a prompt whose tokens were estimated from text alone.
    estimated_from: Option<(Arc<str>, usize)>,
}

impl Entry {
    pub fn add_to(&self, loads: &mut [Load], now_ms: f64) {
        let load = &mut loads[self.slot];
        load.in_flight += 1;
        load.sessions = load.sessions.wrapping_add(self.new_session.into());
        load.active_tokens += self.prompt_tokens;
        load.start_prefill(self.prefill_tokens, now_ms);
    }
}

#[derive(Clone, Copy, Default)]
pub struct Account {
    pub placements: u64,
    pub accuracy: Accuracy,
    weight: f64,
    pace: Pace,
}

pub struct Ledger {
    /// Their session counts are filled in by `copy_loads`.
    pub loads: Vec<Load>,
    pub accounts: Vec<Account>,
    pub index: PrefixIndex,
    pub events: EventView,
    pub sessions: Sessions,
    /// Goes up whenever load is released, which is when a held request may have become routable.
    pub releases: u64,
    /// Estimated prefills by (end time's bits, ticket): their slot and tokens.
    due: BTreeMap<(u64, u64), (usize, f64)>,
    /// The pace of a worker of weight 1, from everyone's replies.
    fleet_pace: Pace,
    replies_since_rates: usize,
    ratios: HashMap<Arc<str>, TokenRatio>,
    depths: Vec<u32>,
    stamps: Vec<f64>,
}

impl Ledger {
    pub fn new(settings: &Settings) -> Self {
        Self {
            loads: Vec::new(),
            accounts: Vec::new(),
            index: PrefixIndex::new(settings.index_bytes, settings.worker_cache_tokens),
            // The estimate keeps a quarter, since it stands in for the events that do not fit.
            events: EventView::new(settings.index_bytes / 4 * 3),
            sessions: Sessions::new(settings.max_sessions, settings.session_idle_ms),
            releases: 0,
            due: BTreeMap::new(),
            fleet_pace: Pace::default(),
            replies_since_rates: 0,
            ratios: HashMap::new(),
            depths: Vec::new(),
            stamps: Vec::new(),
        }
    }

    /// Opens the books of a worker that joins. Requests still draining from its last stay remain charged.
    pub fn open(&mut self, worker: &Worker) {
        let slot = worker.slot();
        self.loads.resize(self.loads.len().max(slot + 1), Load::default());
        self.accounts.resize(self.loads.len(), Account::default());
        self.accounts[slot] = Account::default();
        self.index.reset(slot);
        self.sessions.reset(slot);
        self.reweigh(worker);
    }

    pub fn reweigh(&mut self, worker: &Worker) {
        self.accounts[worker.slot()].weight = worker.spec.weight;
        self.update_rate(worker.slot(), self.fleet_pace.rate(None));
    }

    pub fn estimate_tokens(&self, model: &str, text_bytes: usize) -> f64 {
        self.ratios.get(model).copied().unwrap_or_default().tokens(text_bytes)
    }

    /// Releases what time alone has ended.
    pub fn settle(&mut self, now_ms: f64) {
        while let Some(first) = self.due.first_entry().filter(|first| f64::from_bits(first.key().0) <= now_ms) {
            let ((end_bits, _), (slot, tokens)) = first.remove_entry();
            self.loads[slot].prefill_tokens -= tokens;
            self.loads[slot].prefilling_since_ms = f64::from_bits(end_bits);
            self.releases += 1;
        }
        self.sessions.expire(now_ms);
        self.events.now_ms = now_ms;
    }

    pub fn next_due_ms(&self) -> Option<f64> {
        self.due.first_key_value().map(|((end_bits, _), _)| f64::from_bits(*end_bits))
    }

    pub fn copy_loads(&self, into: &mut Vec<Load>) {
        into.clone_from(&self.loads);
        for (load, sessions) in into.iter_mut().zip(self.sessions.counts()) {
            load.sessions = sessions;
        }
    }

    pub fn cached_tokens(&mut self, request: &Request, candidates: &Candidates) -> Vec<f64> {
        if !self.events.is_in_use() || request.prompt.tokens().is_empty() {
            self.index.lookup(&request.blocks.hashes, &mut self.depths);
            return self.tokens_at_depths(request, candidates);
        }
        self.index.lookup_with_stamps(&request.blocks.hashes, &mut self.depths, &mut self.stamps);
        let mut cached = self.tokens_at_depths(request, candidates);
        self.events.correct(request, candidates, &self.stamps, &mut cached);
        cached
    }

    fn tokens_at_depths(&self, request: &Request, candidates: &Candidates) -> Vec<f64> {
        // Most workers stop at the same depth, the end of the system prompt.
        let mut last = (0, 0.0);
        let tokens = |&slot: &usize| {
            if self.depths[slot] != last.0 {
                last = (self.depths[slot], request.tokens_in(self.depths[slot]));
            }
            last.1
        };
        candidates.slots.iter().map(tokens).collect()
    }

    /// Charges a worker for a request of which it is believed to have `cached` tokens.
    pub fn charge(&mut self, ticket: &Ticket, slot: usize, cached: f64, now_ms: f64) -> Entry {
        let request = &*ticket.request;
        let uncached = request.prompt_tokens - cached;
        let computes_prompt = ticket.prefill_worker.is_none();
        let prefill_tokens = if computes_prompt { uncached } else { 0.0 };
        let load = &self.loads[slot];
        let tokens_ahead = load.prefill_wait_ms(now_ms) * load.prefill_rate;
        let due = (prefill_tokens > 0.0 && !ticket.shows_prefill_end()).then(|| {
            let key = ((now_ms + (tokens_ahead + uncached) / load.prefill_rate).to_bits(), ticket.number);
            self.due.insert(key, (slot, uncached));
            key
        });
        self.accounts[slot].placements += 1;
        let from_text = request.prompt.tokens().is_empty() && !request.prompt.has_media();
        let entry = Entry {
            slot,
            prompt_tokens: request.prompt_tokens,
            cached_tokens: computes_prompt.then_some(cached),
            prefill_tokens,
            due,
            tokens_ahead,
            new_session: ticket.session.is_some_and(|key| self.sessions.place(key, slot, now_ms)),
            guess: self.remember(&request.blocks.hashes, slot, uncached, now_ms),
            stamp: self.index.stamp(slot),
            estimated_from: from_text.then(|| (request.model.clone(), request.prompt.text_bytes())),
        };
        entry.add_to(&mut self.loads, now_ms);
        if computes_prompt {
            self.events.expect(slot, entry.stamp, request);
        }
        entry
    }

    /// Notes that a prompt was sent to a worker, by this gateway or by another replica.
    pub fn remember(&mut self, hashes: &[u64], slot: usize, uncached: f64, now_ms: f64) -> Guess {
        if !self.events.is_attached(slot) {
            return self.index.insert(hashes, slot, uncached);
        }
        // At least one token, so that the stamp is this prompt's alone.
        let guess = self.index.insert(hashes, slot, uncached.max(1.0));
        self.events.sent(slot, self.index.stamp(slot), now_ms);
        guess
    }

    pub fn session_home(&self, key: SessionKey, candidates: &Candidates, now_ms: f64) -> Option<u32> {
        let home = self.sessions.home(key, now_ms)?;
        candidates.slots.iter().position(|&slot| slot == home).map(|position| position as u32)
    }

    /// The worker has shown that it is done with the entry's prompt.
    pub fn prefilled(&mut self, entry: &mut Entry, now_ms: f64) {
        let tokens = self.release_prefill(entry);
        if tokens > 0.0 {
            let since = std::mem::replace(&mut self.loads[entry.slot].prefilling_since_ms, now_ms);
            if tokens >= LEAST_TIMED_TOKENS {
                self.learn_pace(entry.slot, now_ms - since, |pace, ms| pace.prefilled(tokens, ms));
            }
        }
    }

    fn release_prefill(&mut self, entry: &mut Entry) -> f64 {
        let settled = entry.due.take().is_some_and(|key| self.due.remove(&key).is_none());
        let tokens = if settled { 0.0 } else { entry.prefill_tokens };
        entry.prefill_tokens = 0.0;
        self.loads[entry.slot].prefill_tokens -= tokens;
        self.releases += 1;
        tokens
    }

    /// Takes back all that the entry still holds, and learns from the reply's usage.
    pub fn release(&mut self, entry: &mut Entry, outcome: &Outcome, now_ms: f64) -> Option<Divergence> {
        let was_estimated = entry.due.is_some();
        self.release_prefill(entry);
        self.loads[entry.slot].in_flight -= 1;
        self.loads[entry.slot].active_tokens -= entry.prompt_tokens;
        let served = outcome.status == Some(200) && outcome.end == End::Completed;
        self.events.ended(entry.slot, entry.stamp, served, now_ms);

        let prompt = outcome.usage.prompt.filter(|&tokens| tokens > 0.0 && entry.prompt_tokens > 0.0)?;
        if let Some((model, bytes)) = entry.estimated_from.take() {
            if self.ratios.len() >= MAX_MODELS {
                self.ratios.clear();
            }
            self.ratios.entry(model).or_default().learn(bytes, prompt);
        }
        // As a share, so that an error in the token estimate does not pass for one about the cache.
        let predicted = (entry.cached_tokens? / entry.prompt_tokens * prompt).round();
        let reported = outcome.usage.cached.map(|cached| cached.min(prompt));
        let prefilled = entry.tokens_ahead + prompt - reported.unwrap_or(predicted);
        if was_estimated && prefilled >= LEAST_TIMED_TOKENS {
            let output = outcome.usage.completion.unwrap_or(0.0);
            self.learn_pace(entry.slot, outcome.total_ms, |pace, ms| pace.replied(prefilled, output, ms));
        }
        self.index.confirm(entry.slot, entry.guess, prompt, reported?);
        self.accounts[entry.slot].accuracy.add(prompt, predicted, reported?, now_ms)
    }

    fn learn_pace(&mut self, slot: usize, ms: f64, learn: impl Fn(&mut Pace, f64)) {
        learn(&mut self.accounts[slot].pace, ms);
        learn(&mut self.fleet_pace, ms * self.accounts[slot].weight);
        let fleet_rate = self.fleet_pace.rate(None);
        self.update_rate(slot, fleet_rate);
        // Workers that get no requests drift to the fleet's pace, or one that looked slow once would
        // never get the chance to show otherwise. The sweep costs each reply at most eight workers.
        self.replies_since_rates += 1;
        if self.replies_since_rates * 8 >= self.loads.len() {
            let replies_each = std::mem::take(&mut self.replies_since_rates) as f64 / self.loads.len() as f64;
            for slot in 0..self.loads.len() {
                self.accounts[slot].pace.age(replies_each);
                self.update_rate(slot, fleet_rate);
            }
        }
    }

    fn update_rate(&mut self, slot: usize, fleet_rate: f64) {
        let Account { pace, weight, .. } = &self.accounts[slot];
        self.loads[slot].prefill_rate = pace.rate(Some(fleet_rate * weight));
    }
}
