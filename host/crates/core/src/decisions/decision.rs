//! The record of one decision.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smallvec::SmallVec;
use utoipa::ToSchema;

use super::filtering::{FilterRow, FilterStep};
use crate::accounting::Column;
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

/// Up to this many candidates, the annotations are copied into one list.
const MAX_JOINED: usize = 256;

/// It is kept in few allocations. Many small ones that live this long would spread every request's own over cold memory.
pub struct Decision {
    pub(super) prompt_tokens: Tokens,
    /// The request's id, the branch and the annotations' names, and where each of them ends.
    text: String,
    ends: SmallVec<[u32; 8]>,
    pool: Pool,
    policy: Arc<str>,
    /// Why the policy did not decide.
    fault: Option<&'static str>,
    held: Millis,
    chosen: Option<Position>,
    candidates: Arc<Candidates>,
    /// The columns in flight, prefill tokens, active tokens and cached tokens, as the policy saw them.
    /// Exact up to 16 million, at half the size.
    loads: Vec<f32>,
    /// The annotations' columns, one or more in each list.
    terms: SmallVec<[Vec<f64>; 1]>,
    pub(crate) filters: Vec<FilterStep>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DecisionSummary {
    pub request_id: Arc<str>,
    pub worker_type: Pool,
    pub policy: Arc<str>,
    /// The policy's own label, or `hold`, `reject`, `skip`, `fallback`, `refused` or `filtered_out`.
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
    /// In the order in which they ran. The candidates are those that they left.
    #[serde(default)]
    pub filters: Vec<FilterRow>,
    pub candidates: Vec<CandidateRow>,
}

impl Decision {
    pub(crate) fn new(
        snapshot: &Snapshot,
        policy: Arc<str>,
        branch: &str,
        chosen: Option<Position>,
        fault: Option<&'static str>,
        annotations: Vec<Annotation>,
    ) -> Self {
        let mut text = String::with_capacity(128);
        let names = [&*snapshot.request.id, branch].into_iter().chain(annotations.iter().map(|it| &*it.name));
        let ends = names.map(|name| {
            text += name;
            text.len() as u32
        });
        let ends = ends.collect();
        let count = snapshot.candidates.len();
        let mut loads = Vec::with_capacity(4 * count);
        let [in_flight, prefill, active] =
            [Column::InFlight, Column::PrefillTokens, Column::ActiveTokens].map(|it| snapshot.column(it));
        for column in [&in_flight, &prefill, &active, &snapshot.cached_tokens[..]] {
            loads.extend(column.iter().map(|&value| value as f32));
        }
        let terms = if count > MAX_JOINED {
            annotations.into_iter().map(|it| it.values).collect()
        } else {
            let mut joined = Vec::with_capacity(annotations.len() * count);
            annotations.iter().for_each(|it| joined.extend_from_slice(&it.values));
            [joined].into()
        };
        Self {
            prompt_tokens: snapshot.request.prompt_tokens,
            text,
            ends,
            pool: snapshot.pool,
            policy,
            fault,
            held: snapshot.held,
            chosen,
            candidates: snapshot.candidates.clone(),
            loads,
            terms,
            filters: Vec::new(),
        }
    }

    fn name(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.text[start as usize..self.ends[index] as usize]
    }

    pub(super) fn request_id(&self) -> &str {
        self.name(0)
    }

    pub(crate) fn branch(&self) -> &str {
        self.name(1)
    }

    pub(super) fn bytes(&self) -> usize {
        // A retry has a candidate list of its own, which this record alone keeps alive.
        let own_list = if Arc::strong_count(&self.candidates) == 1 { 32 } else { 0 };
        512 + self.filters.iter().map(FilterStep::bytes).sum::<usize>()
            + self.text.len()
            + self.candidates.len() * (16 + own_list + 8 * (self.ends.len() - 2))
    }

    fn candidate(&self, index: usize) -> CandidateRow {
        let count = self.candidates.len();
        let [in_flight, prefill_tokens, active_tokens, cached_tokens] =
            [0, 1, 2, 3].map(|column| self.loads[column * count + index] as u64);
        let term = |(values, name): (&[f64], usize)| {
            let name = self.name(name);
            (if RESERVED.contains(&name) { format!("policy_{name}") } else { name.to_owned() }, values[index].into())
        };
        CandidateRow {
            worker: self.candidates.workers[index].name.clone(),
            chosen: self.chosen.is_some_and(|chosen| chosen.index() == index),
            in_flight,
            prefill_tokens,
            active_tokens,
            cached_tokens,
            terms: self.terms.iter().flat_map(|list| list.chunks(count)).zip(2..).map(term).collect(),
        }
    }

    pub(super) fn cached_tokens(&self) -> Option<u64> {
        self.chosen.map(|chosen| self.loads[3 * self.candidates.len() + chosen.index()] as u64)
    }

    pub fn summary(&self) -> DecisionSummary {
        DecisionSummary {
            request_id: self.request_id().into(),
            worker_type: self.pool,
            policy: self.policy.clone(),
            branch: self.branch().to_owned(),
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
            filters: self.filters.iter().map(FilterStep::row).collect(),
            candidates: (0..self.candidates.len()).map(|it| self.candidate(it)).collect(),
        }
    }

    /// The summary, with the chosen worker's terms and the number of candidates.
    pub fn of_winner(&self) -> Map<String, Value> {
        let winner = self.chosen.map(|chosen| self.candidate(chosen.index()));
        let mut facts = Map::new();
        for part in [serde_json::json!(winner), serde_json::json!(self.summary())] {
            facts.extend(part.as_object().cloned().unwrap_or_default());
        }
        facts.insert("candidates".into(), self.candidates.len().into());
        facts
    }

    pub(super) fn log(&self) {
        for index in 0..self.candidates.len() {
            tracing::debug!(
                request_id = self.request_id(),
                worker_type = self.pool.name(),
                policy = &*self.policy,
                branch = self.branch(),
                fault = self.fault,
                flatten = %serde_json::json!(self.candidate(index)),
                "candidate"
            );
        }
    }
}
