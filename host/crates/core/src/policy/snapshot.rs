//! Everything that one decision can see.

use std::sync::Arc;

use crate::accounting::Load;
use crate::fleet::{Candidates, Gauges, Pool, Worker};
use crate::request::Request;
use crate::types::{BySlot, Millis, Position, Time, Tokens};

#[derive(Clone)]
pub struct Snapshot {
    pub request: Arc<Request>,
    pub ticket: u64,
    pub now: Time,
    pub held: Millis,
    pub can_hold: bool,
    pub others_held: u32,
    pub pool: Pool,
    pub candidates: Arc<Candidates>,
    /// The whole fleet's.
    pub loads: Arc<BySlot<Load>>,
    pub gauges: Arc<Gauges>,
    /// One for each candidate.
    pub cached_tokens: Vec<Tokens>,
    pub session_home: Option<Position>,
    pub prefill_worker: Option<Arc<Worker>>,
}

impl Snapshot {
    /// One value for each candidate.
    pub fn column<T>(&self, value: impl Fn(&Load) -> T) -> Vec<T> {
        self.candidates.slots.iter().map(|&slot| value(&self.loads[slot])).collect()
    }

    /// The same, with only the candidates at these positions, which are in order.
    pub(crate) fn narrowed(&self, kept: &[Position]) -> Self {
        Self {
            candidates: Arc::new(kept.iter().map(|&position| self.candidates.at(position).clone()).collect()),
            cached_tokens: kept.iter().map(|position| self.cached_tokens[position.index()]).collect(),
            session_home: self
                .session_home
                .and_then(|home| kept.binary_search(&home).ok())
                .map(|at| Position(at as u32)),
            request: self.request.clone(),
            loads: self.loads.clone(),
            gauges: self.gauges.clone(),
            prefill_worker: self.prefill_worker.clone(),
            ..*self
        }
    }
}
