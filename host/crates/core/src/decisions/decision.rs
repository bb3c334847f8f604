//! The record of one decision.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::fleet::{Candidates, Pool};
use crate::policy::{Annotation, Snapshot};
use crate::types::{Millis, Position, Tokens};

/// Names that a row has anyway, here or in the log. An annotation with one of them is prefixed with `policy_`.
const RESERVED: &[&str] = &[
    "worker",
    "chosen",
    "in_flight",
    "prefill_tokens",
    "active_tokens",
    "cached_tokens",
    "timestamp",
    "level",
    "message",
    "request_id",
    "worker_type",
    "policy",
    "branch",
    "fault",
];

pub struct Decision {
    pub(super) request_id: Arc<str>,
    pub(super) prompt_tokens: Tokens,
    pub(crate) branch: Cow<'static, str>,
    pool: Pool,
    policy: Arc<str>,
    /// Why the policy did not decide.
    fault: Option<&'static str>,
    held: Millis,
    chosen: Option<Position>,
    candidates: Arc<Candidates>,
    /// In flight, prefill tokens, active tokens and cached tokens, as the policy saw them.
    /// Exact up to 16 million, at half the size.
    loads: Vec<[f32; 4]>,
    annotations: Vec<Annotation>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DecisionSummary {
    pub request_id: Arc<str>,
    pub worker_type: Pool,
    pub policy: Arc<str>,
    /// The policy's own label, or `hold`, `reject`, `skip`, `fallback` or `refused`.
    pub branch: String,
    pub worker: Option<Arc<str>>,
    /// Why the policy did not decide.
    pub fault: Option<String>,
    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub held_ms: f64,
}

/// A worker as the policy saw it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct CandidateRow {
    pub worker: Arc<str>,
    pub chosen: bool,
    pub in_flight: u64,
    pub prefill_tokens: u64,
    pub active_tokens: u64,
    pub cached_tokens: u64,
    /// The policy's annotations.
    #[serde(flatten)]
    #[schema(value_type = std::collections::HashMap<String, Option<f64>>)]
    pub terms: Map<String, Value>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DecisionDetail {
    #[serde(flatten)]
    pub summary: DecisionSummary,
    pub candidates: Vec<CandidateRow>,
}

impl Decision {
    pub(crate) fn new(
        snapshot: &Snapshot,
        policy: Arc<str>,
        branch: Cow<'static, str>,
        chosen: Option<Position>,
        fault: Option<&'static str>,
        annotations: Vec<Annotation>,
    ) -> Self {
        let row = |(&slot, cached): (_, &Tokens)| {
            let load = &snapshot.loads[slot];
            let [prefill, active, cached] =
                [load.prefill_tokens, load.active_tokens, *cached].map(|it| it.0.cast_signed() as f32);
            [load.in_flight as f32, prefill, active, cached]
        };
        Self {
            request_id: snapshot.request.id.clone(),
            pool: snapshot.pool,
            policy,
            branch,
            fault,
            prompt_tokens: snapshot.request.prompt_tokens,
            held: snapshot.held,
            chosen,
            loads: snapshot.candidates.slots.iter().zip(&snapshot.cached_tokens).map(row).collect(),
            candidates: snapshot.candidates.clone(),
            annotations,
        }
    }

    pub(super) fn bytes(&self) -> usize {
        // A retry has a candidate list of its own, which this record alone keeps alive.
        let own_list = if Arc::strong_count(&self.candidates) == 1 { 32 } else { 0 };
        512 + self.annotations.len() * 128 + self.loads.len() * (16 + own_list + 8 * self.annotations.len())
    }

    fn candidate(&self, index: usize) -> CandidateRow {
        let [in_flight, prefill_tokens, active_tokens, cached_tokens] = self.loads[index].map(|count| count as u64);
        let term = |Annotation { name, values }: &Annotation| {
            (
                if RESERVED.contains(&name.as_str()) { format!("policy_{name}") } else { name.clone() },
                values[index].into(),
            )
        };
        CandidateRow {
            worker: self.candidates.workers[index].name.clone(),
            chosen: self.chosen.is_some_and(|chosen| chosen.index() == index),
            in_flight,
            prefill_tokens,
            active_tokens,
            cached_tokens,
            terms: self.annotations.iter().map(term).collect(),
        }
    }

    pub(super) fn cached_tokens(&self) -> Option<u64> {
        self.chosen.map(|chosen| self.loads[chosen.index()][3] as u64)
    }

    pub fn summary(&self) -> DecisionSummary {
        DecisionSummary {
            request_id: self.request_id.clone(),
            worker_type: self.pool,
            policy: self.policy.clone(),
            branch: self.branch.to_string(),
            worker: self.chosen.map(|chosen| self.candidates.at(chosen).name.clone()),
            fault: self.fault.map(str::to_owned),
            prompt_tokens: self.prompt_tokens.0,
            cached_tokens: self.cached_tokens(),
            held_ms: self.held.0,
        }
    }

    pub fn detail(&self) -> DecisionDetail {
        DecisionDetail {
            summary: self.summary(),
            candidates: (0..self.loads.len()).map(|it| self.candidate(it)).collect(),
        }
    }

    /// The summary, with the chosen worker's terms and the number of candidates.
    pub fn of_winner(&self) -> Map<String, Value> {
        let winner = self.chosen.map(|chosen| self.candidate(chosen.index()));
        let mut facts = Map::new();
        for part in [serde_json::json!(winner), serde_json::json!(self.summary())] {
            facts.extend(part.as_object().cloned().unwrap_or_default());
        }
        facts.insert("candidates".into(), self.loads.len().into());
        facts
    }

    pub(super) fn log(&self) {
        for index in 0..self.loads.len() {
            tracing::debug!(
                request_id = &*self.request_id,
                worker_type = self.pool.name(),
                policy = &*self.policy,
                branch = &*self.branch,
                fault = self.fault,
                flatten = %serde_json::json!(self.candidate(index)),
                "candidate"
            );
        }
    }
}
