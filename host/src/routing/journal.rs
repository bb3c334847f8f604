//! Explains decisions. Every one, whatever its branch, is written here and nowhere else: as a row per
//! candidate in the debug log, and into a bounded buffer of recent decisions.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::fleet::{Candidates, Load, Pool};
use crate::policy::{Annotation, View};

/// The oldest decisions go when either is reached. The bytes hold about 400 at 1,024 workers.
const MAX_DECISIONS: usize = 10_000;
const MAX_BYTES: usize = 16 << 20;

/// Names that a row has anyway. An annotation with one of them is prefixed with `policy_`.
const RESERVED: &[&str] = &["timestamp", "level", "message", "request_id", "worker_type", "policy", "branch", "fault"];

pub struct Decision {
    request_id: Arc<str>,
    pool: Pool,
    policy: Arc<str>,
    branch: Arc<str>,
    /// Why the policy did not decide.
    fault: Option<&'static str>,
    prompt_tokens: f64,
    held_ms: f64,
    chosen: Option<usize>,
    candidates: Arc<Candidates>,
    /// In flight, prefill tokens, active tokens and cached tokens, as the policy saw them.
    /// Exact up to 16 million, at half the size.
    loads: Vec<[f32; 4]>,
    annotations: Vec<Annotation>,
}

impl Decision {
    /// Gives back the view's buffer of loads.
    pub(super) fn new(
        view: View,
        policy: Arc<str>,
        branch: Arc<str>,
        chosen: Option<usize>,
        fault: Option<&'static str>,
    ) -> (Self, Vec<Load>) {
        let row = |(&slot, &cached): (&usize, &f64)| {
            let load = &view.loads[slot];
            [load.in_flight as f32, load.prefill_tokens as f32, load.active_tokens as f32, cached as f32]
        };
        let decision = Self {
            request_id: view.request.id.clone(),
            pool: view.pool,
            policy,
            branch,
            fault,
            prompt_tokens: view.request.prompt_tokens,
            held_ms: view.held_ms,
            chosen,
            loads: view.candidates.slots.iter().zip(&view.cached_tokens).map(row).collect(),
            candidates: view.candidates,
            annotations: view.annotations,
        };
        (decision, view.loads)
    }

    fn bytes(&self) -> usize {
        // A retry has a candidate list of its own, which this record alone keeps alive.
        let own_list = if Arc::strong_count(&self.candidates) == 1 { 32 } else { 0 };
        512 + self.annotations.len() * 128 + self.loads.len() * (16 + own_list + 8 * self.annotations.len())
    }

    fn candidate(&self, index: usize) -> Map<String, Value> {
        let [in_flight, prefill, active, cached] = self.loads[index].map(|count| count as u64);
        let mut row = Map::new();
        row.insert("worker".into(), (*self.candidates.workers[index].name).into());
        row.insert("chosen".into(), (self.chosen == Some(index)).into());
        row.insert("in_flight".into(), in_flight.into());
        row.insert("prefill_tokens".into(), prefill.into());
        row.insert("active_tokens".into(), active.into());
        row.insert("cached_tokens".into(), cached.into());
        for Annotation { name, values } in &self.annotations {
            let taken = row.contains_key(name) || RESERVED.contains(&name.as_str());
            row.insert(if taken { format!("policy_{name}") } else { name.clone() }, values[index].into());
        }
        row
    }

    fn cached_tokens(&self) -> Option<u64> {
        self.chosen.map(|index| self.loads[index][3] as u64)
    }

    /// Without the candidates.
    pub fn summary(&self) -> Value {
        json!({
            "request_id": self.request_id,
            "worker_type": self.pool,
            "policy": self.policy,
            "branch": self.branch,
            "worker": self.chosen.map(|index| &self.candidates.workers[index].name),
            "fault": self.fault,
            "prompt_tokens": self.prompt_tokens as u64,
            "cached_tokens": self.cached_tokens(),
            "held_ms": self.held_ms,
        })
    }

    pub fn to_json(&self) -> Value {
        let mut whole = self.summary();
        whole["candidates"] = (0..self.loads.len()).map(|index| self.candidate(index)).collect();
        whole
    }

    /// The summary, with the chosen worker's terms and the number of candidates.
    pub fn of_winner(&self) -> Map<String, Value> {
        let mut facts = self.chosen.map(|index| self.candidate(index)).unwrap_or_default();
        facts.extend(self.summary().as_object_mut().map(std::mem::take).unwrap_or_default());
        facts.insert("candidates".into(), self.loads.len().into());
        facts
    }

    fn log(&self) {
        for index in 0..self.loads.len() {
            let row = Value::Object(self.candidate(index));
            tracing::debug!(
                request_id = &*self.request_id,
                worker_type = self.pool.name(),
                policy = &*self.policy,
                branch = &*self.branch,
                fault = self.fault,
                flatten = %row,
                "candidate"
            );
        }
    }
}

struct Page {
    /// So that a search touches nothing but the buffer itself.
    id_hash: u64,
    bytes: usize,
    decision: Arc<Decision>,
}

#[derive(Default)]
struct Recent {
    pages: VecDeque<Page>,
    bytes: usize,
    totals: Totals,
}

/// Over all the decisions that chose a worker.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub placements: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

#[derive(Default)]
pub struct Journal(Mutex<Recent>);

impl Journal {
    pub(super) fn write(&self, decision: Decision) -> Weak<Decision> {
        if tracing::enabled!(tracing::Level::DEBUG) {
            decision.log();
        }
        let (id_hash, bytes) = (xxh3_64(decision.request_id.as_bytes()), decision.bytes());
        let decision = Arc::new(decision);
        let mut recent = self.0.lock();
        if let Some(cached) = decision.cached_tokens() {
            recent.totals.placements += 1;
            recent.totals.prompt_tokens += decision.prompt_tokens as u64;
            recent.totals.cached_tokens += cached;
        }
        recent.bytes += bytes;
        while recent.pages.len() >= MAX_DECISIONS || recent.bytes > MAX_BYTES {
            let Some(oldest) = recent.pages.pop_front() else { break };
            recent.bytes -= oldest.bytes;
        }
        let written = Arc::downgrade(&decision);
        recent.pages.push_back(Page { id_hash, bytes, decision });
        written
    }

    pub fn totals(&self) -> Totals {
        self.0.lock().totals
    }

    /// Newest first.
    pub fn newest(&self, limit: usize) -> Vec<Arc<Decision>> {
        self.0.lock().pages.iter().rev().take(limit).map(|page| page.decision.clone()).collect()
    }

    /// The newest `limit` decisions for a request id, oldest first.
    pub fn of_request(&self, request_id: &str, limit: usize) -> Vec<Arc<Decision>> {
        let id_hash = xxh3_64(request_id.as_bytes());
        let is_its = |page: &&Page| page.id_hash == id_hash && &*page.decision.request_id == request_id;
        let recent = self.0.lock();
        let mut found: Vec<_> =
            recent.pages.iter().rev().filter(is_its).take(limit).map(|p| p.decision.clone()).collect();
        found.reverse();
        found
    }
}
