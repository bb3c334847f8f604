//! Everything that one decision can see.

use std::borrow::Cow;
use std::sync::Arc;

use crate::cluster::accounting::{Column, LoadColumns, prefill_left};
use crate::counters::{Counter, Counters};
use crate::fleet::{Candidates, Gauges, Pool, Worker, dialect_of};
use crate::request::Request;
use crate::request::tenant_loads::TenantLoad;
use crate::sessions::residency::SessionView;
use crate::types::{Millis, Position, Time};

/// Whether a request can be held, and for how much longer.
#[derive(Clone, Copy)]
pub struct HoldLeft {
    pub can_hold: bool,
    pub time: Millis,
}

/// Another request, which waits for a cache.
#[derive(Clone)]
pub struct Waiter {
    pub since: Time,
    pub priority: i8,
    /// What the request would add to the cache that has most of its prompt.
    pub tokens: f64,
    pub candidates: Arc<Candidates>,
    /// A digest of the candidates, equal for all waiters that have the same ones.
    pub choices: u64,
}

#[derive(Clone)]
pub struct Snapshot {
    pub request: Arc<Request>,
    pub ticket: u64,
    pub now: Time,
    pub held: Millis,
    pub hold: HoldLeft,
    /// A wait for a cache has limits of its own, so that it never uses up the others.
    pub cache_hold: HoldLeft,
    pub others_held: u32,
    /// The others that wait for a cache, oldest first.
    pub waiters: Option<Arc<[Waiter]>>,
    /// The other held requests of this request's tenant.
    pub tenant_held: u32,
    /// The tenant's load without this request.
    pub tenant_load: TenantLoad,
    pub pool: Pool,
    pub candidates: Arc<Candidates>,
    /// The loads of the whole fleet.
    pub loads: Arc<LoadColumns>,
    pub gauges: Arc<Gauges>,
    pub counters: Arc<Counters>,
    /// One for each candidate.
    pub cached_tokens: Vec<f64>,
    /// What the filters so far have asked to add to each candidate's cost.
    pub penalty_ms: Option<Vec<f64>>,
    /// For each candidate, the resident tokens that have less right to be there than this request. None if all are 0.
    pub yielding_tokens: Option<Vec<f64>>,
    pub session_home: Option<Position>,
    pub session: SessionView,
    pub prefill_worker: Option<Arc<Worker>>,
    /// Whether the record may have the values of the headers and fields that are read.
    pub keeps_client_values: bool,
}

impl Snapshot {
    /// One value for each candidate.
    pub fn column(&self, column: Column) -> Cow<'_, [f64]> {
        let all = self.loads.of(column);
        let candidates = &self.candidates;
        match candidates.slot_range() {
            Some(range) => all[range].into(),
            None => candidates.slots.iter().map(|slot| all[slot.index()]).collect(),
        }
    }

    /// Whether a filter could send the request there.
    pub fn may_use_model(&self, name: &str) -> bool {
        self.request.model.answers_to(name) || self.request.caller.may_ask_for(name)
    }

    /// The counter's total before this request added to it, if it has.
    fn total_before(&self, counter: &Counter) -> Option<f64> {
        self.request.ledger.get()?.before(counter, self.request.prompt_tokens.as_f64())
    }

    /// The counter's total without this request.
    pub fn counted(&self, counter: &Counter) -> f64 {
        self.total_before(counter).unwrap_or_else(|| self.counters.total(counter, self.request.caller.account()))
    }

    /// Once the request has added to the counter, nothing that comes later matters to it.
    pub fn unheard(&self, counter: &Counter) -> f64 {
        let has_added = self.total_before(counter).is_some();
        if has_added { 0.0 } else { self.counters.unheard(counter) }
    }

    pub fn yielding_tokens(&self) -> Vec<f64> {
        self.yielding_tokens.clone().unwrap_or_else(|| vec![0.0; self.candidates.len()])
    }

    /// The request's limit on its output, as the candidates' kind of engine reads it.
    pub fn output_limit(&self) -> Option<f64> {
        self.request.prompt.output_limit(dialect_of(self.candidates.workers.first()).output_limit)
    }

    /// The time until each candidate has done its prefill tokens.
    pub fn prefill_wait_ms(&self) -> Vec<f64> {
        let now = self.now.as_ms();
        let left = |(whole, since): (&f64, &f64)| prefill_left(*whole, now - since);
        self.column(Column::PrefillMs).iter().zip(&*self.column(Column::PrefillingSinceMs)).map(left).collect()
    }

    /// For each candidate, the tokens of the prompt that no other resident session has there.
    pub fn own_tokens(&self) -> Vec<f64> {
        let prompt = self.request.prompt_tokens.as_f64();
        // What another worker has beyond the shared part is the session's own history, from an earlier stay.
        let at_home = f64::from(self.session.own_tokens_there);
        let mut own: Vec<_> = self.cached_tokens.iter().map(|cached| (prompt - cached).max(at_home)).collect();
        if let Some(home) = self.session.last_worker {
            own[home.index()] = at_home;
        }
        own
    }

    /// A copy with only the candidates at these positions, which are in order.
    pub(crate) fn narrowed(&self, kept: &[Position]) -> Self {
        let moved = |from: Option<Position>| Some(Position(kept.binary_search(&from?).ok()? as u32));
        Self {
            candidates: Arc::new(kept.iter().map(|&position| self.candidates.at(position).clone()).collect()),
            cached_tokens: Position::pick(kept, &self.cached_tokens),
            penalty_ms: self.penalty_ms.as_ref().map(|all| Position::pick(kept, all)),
            yielding_tokens: self.yielding_tokens.as_ref().map(|all| Position::pick(kept, all)),
            waiters: self.waiters.clone(),
            session_home: moved(self.session_home),
            session: SessionView { last_worker: moved(self.session.last_worker), ..self.session },
            request: self.request.clone(),
            loads: self.loads.clone(),
            gauges: self.gauges.clone(),
            counters: self.counters.clone(),
            prefill_worker: self.prefill_worker.clone(),
            ..*self
        }
    }
}
