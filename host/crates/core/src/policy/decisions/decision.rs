//! The record of one decision.

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};
use smallvec::SmallVec;

use super::filtering::FilterStep;
use super::rows::{CandidateRow, DecisionDetail, DecisionSummary, HoldRow, ModelRow, OutcomeRow, SessionRow};
use super::seen::Seen;
use crate::cluster::accounting::Column;
use crate::fleet::{Candidates, Pool, Worker};
use crate::policy::{Annotation, EffectRow, Identity, Named, Outcome, PolicySettings, Reads, Snapshot};
use crate::types::{Millis, Position, Tokens};

/// Names that a row has anyway, here or in the log. An annotation with one of them is prefixed with `policy_`.
const RESERVED: &[&str] = &[
    "worker",
    "chosen",
    "labels",
    "gauges",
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

/// Every record's `loads` begin with in flight, prefill tokens, active tokens and cached tokens.
const FIXED_COLUMNS: usize = 4;

/// Up to this many candidates, the annotations are copied into one list.
const MAX_JOINED: usize = 256;

/// A decision is kept in few allocations. Many small ones that live this long would spread every request's own
/// allocations over cold memory.
pub struct Decision {
    pub(super) prompt_tokens: Tokens,
    /// The request's id, the branch and the annotations' names, and where each of them ends.
    text: String,
    ends: SmallVec<[u32; 8]>,
    pool: Pool,
    pub(super) policy: Arc<Identity>,
    /// The policy's own account of its choice.
    pub(crate) reason: Option<String>,
    /// Why the policy did not decide.
    fault: Option<&'static str>,
    held: Millis,
    session: Option<SessionRow>,
    chosen: Option<Position>,
    pub(super) candidates: Arc<Candidates>,
    /// The columns in flight, prefill tokens, active tokens and cached tokens, as the policy saw them, and then
    /// those that `seen` names. Exact up to 16 million, at half the size.
    loads: Vec<f32>,
    /// The annotations' columns, one or more in each list.
    terms: SmallVec<[Vec<f64>; 1]>,
    pub(crate) filters: Vec<FilterStep>,
    /// As [`Effects::describe`](crate::policy::Effects::describe) writes them.
    pub(crate) effects: String,
    pub(super) seen: Seen,
    pub(super) stamp: Stamp,
    end: OnceLock<End>,
}

/// What came of a decision.
enum End {
    Sent(Outcome),
    Held(HoldRow),
}

/// What the log adds to a decision.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp {
    pub number: u64,
    pub unix_ms: u64,
    pub revision: u64,
}

impl Decision {
    pub(crate) fn new(
        snapshot: &Snapshot,
        policy: Arc<Identity>,
        branch: &str,
        chosen: Option<Position>,
        fault: Option<&'static str>,
        annotations: Vec<Annotation>,
        reads: Reads,
    ) -> Self {
        let mut text = String::with_capacity(128);
        let mut ends = SmallVec::with_capacity(2 + annotations.len());
        let annotation_names = annotations.iter().map(|annotation| &*annotation.name);
        for name in [&*snapshot.request.id, branch].into_iter().chain(annotation_names) {
            text += name;
            ends.push(text.len() as u32);
        }

        let count = snapshot.candidates.len();
        let seen = Seen::new(snapshot, reads);
        let mut loads = Vec::with_capacity((FIXED_COLUMNS + seen.figures.iter().count()) * count);
        let [in_flight, prefill, active] =
            [Column::InFlight, Column::PrefillTokens, Column::ActiveTokens].map(|column| snapshot.column(column));
        for column in [&in_flight, &prefill, &active, &snapshot.cached_tokens[..]] {
            loads.extend(column.iter().map(|&value| value as f32));
        }
        seen.copy_figures(snapshot, &mut loads);

        let terms = if count > MAX_JOINED {
            annotations.into_iter().map(|annotation| annotation.values).collect()
        } else {
            let mut joined = Vec::with_capacity(annotations.len() * count);
            for annotation in &annotations {
                joined.extend_from_slice(&annotation.values);
            }
            [joined].into()
        };
        Self {
            prompt_tokens: snapshot.request.prompt_tokens,
            text,
            ends,
            pool: snapshot.pool,
            policy,
            reason: None,
            fault,
            held: snapshot.held,
            session: snapshot.request.turn.as_ref().map(|turn| SessionRow {
                earlier_turns: snapshot.session.turns,
                pause_ms: turn.pause.map(|pause| pause.0 as f32),
                resident_ms: snapshot.session.resident_for.map(|time| time.0 as f32),
            }),
            chosen,
            candidates: snapshot.candidates.clone(),
            loads,
            terms,
            filters: Vec::new(),
            effects: String::new(),
            seen,
            stamp: Stamp::default(),
            end: OnceLock::new(),
        }
    }

    /// Gives a shadow's decision, which the log does not have, the stamp of the live one.
    pub(crate) fn beside(self, live: &Self) -> Self {
        Self { stamp: live.stamp, ..self }
    }

    pub(crate) fn ended(&self, outcome: Outcome) {
        _ = self.end.set(End::Sent(outcome));
    }

    pub(crate) fn hold_ended(&self, hold: HoldRow) {
        _ = self.end.set(End::Held(hold));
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
        size_of::<Self>()
            + 128
            + self.seen.bytes()
            + size_of_val(&*self.loads)
            + self.filters.iter().map(FilterStep::bytes).sum::<usize>()
            + self.text.len()
            + self.reason.as_ref().map_or(0, String::len)
            + self.effects.capacity()
            + self.candidates.len() * (own_list + 8 * (self.ends.len() - 2))
    }

    /// Each annotation's name and column. Their names come after the request's id and the branch.
    fn annotations(&self) -> impl Iterator<Item = (&str, &[f64])> {
        let columns = self.terms.iter().flat_map(|list| list.chunks(self.candidates.len()));
        columns.zip(2..).map(|(values, index)| (self.name(index), values))
    }

    fn candidate(&self, index: usize) -> CandidateRow {
        let count = self.candidates.len();
        let [in_flight, prefill_tokens, active_tokens, cached_tokens] =
            [0, 1, 2, 3].map(|column| self.loads[column * count + index] as u64);
        let term = |(name, values): (&str, &[f64])| {
            let name = if RESERVED.contains(&name) { format!("policy_{name}") } else { name.to_owned() };
            (name, values[index].into())
        };
        let worker = &self.candidates.workers[index];
        let labels = self.seen.reads.names().filter(|(kind, ..)| *kind == Named::Label);
        CandidateRow {
            worker: worker.name.clone(),
            labels: labels.map(|(_, name, _)| (name.to_owned(), worker.label(name))).collect(),
            gauges: self.seen.gauges_of(worker),
            chosen: self.chosen.is_some_and(|chosen| chosen.index() == index),
            in_flight,
            prefill_tokens,
            active_tokens,
            cached_tokens,
            terms: self.annotations().map(term).collect(),
        }
    }

    /// A column for each of the figures that `seen` names, in their order.
    pub(super) fn figure_columns(&self) -> impl Iterator<Item = &[f32]> {
        self.loads.chunks(self.candidates.len()).skip(FIXED_COLUMNS)
    }

    pub(super) fn cached_tokens(&self) -> Option<u64> {
        self.chosen.map(|chosen| self.loads[3 * self.candidates.len() + chosen.index()] as u64)
    }

    /// The candidates that the filters left, cheapest first: by the policy's `cost`, or else by the requests in flight.
    pub fn ranked(&self) -> Vec<&Arc<Worker>> {
        let count = self.candidates.len();
        let costs = self.annotations().find(|(name, _)| *name == "cost");
        let cost = |at: usize| costs.map_or(self.loads[at].into(), |(_, costs)| costs[at]);
        let mut order = Vec::from_iter(0..count);
        order.sort_by(|a, b| cost(*a).total_cmp(&cost(*b)));
        order.into_iter().map(|at| &self.candidates.workers[at]).collect()
    }

    /// The settings of the policy and of each filter.
    pub fn settings(&self) -> impl Iterator<Item = &PolicySettings> {
        self.filters.iter().map(|step| &step.filter.settings).chain([&self.policy.settings])
    }

    pub fn summary(&self) -> DecisionSummary {
        let (outcome, hold) = match self.end.get() {
            Some(End::Sent(outcome)) => (Some(outcome), None),
            Some(End::Held(hold)) => (None, Some(*hold)),
            None => (None, None),
        };
        let last_filter = self.filters.last().filter(|step| step.verdict.stops_request());
        DecisionSummary {
            request_id: self.request_id().into(),
            worker_type: self.pool,
            policy: self.policy.name.clone(),
            number: self.stamp.number,
            unix_ms: self.stamp.unix_ms,
            branch: self.branch().to_owned(),
            worker: self.chosen.map(|chosen| self.candidates.at(chosen).name.clone()),
            fault: self.fault.map(str::to_owned),
            prompt_tokens: self.prompt_tokens.0,
            cached_tokens: self.cached_tokens(),
            held_ms: self.held.0,
            hold,
            stopped_by: last_filter.map(|step| step.filter.name.clone()),
            outcome: outcome.map(|outcome| OutcomeRow {
                end: outcome.end.name().to_owned(),
                status: outcome.status,
                first_token_ms: outcome.first_token.map(|time| time.0),
                total_ms: outcome.total.0,
                cached_tokens: outcome.usage.cached,
            }),
        }
    }

    pub fn detail(&self) -> DecisionDetail {
        DecisionDetail {
            summary: self.summary(),
            revision: self.stamp.revision,
            sha256: self.policy.sha256.clone(),
            settings: self.policy.settings.shown().clone(),
            reason: self.reason.clone(),
            read: self.seen.rows(),
            model: Some(ModelRow::of(&self.seen.model)),
            counters: self.seen.reads.counters.iter().map(|(_, read)| read.clone()).collect(),
            effects: EffectRow::all_in(&self.effects),
            session: self.session,
            filters: self.filters.iter().map(FilterStep::row).collect(),
            candidates: (0..self.candidates.len()).map(|index| self.candidate(index)).collect(),
        }
    }

    /// The summary, with the chosen worker's terms and the number of candidates.
    pub fn of_winner(&self) -> Map<String, Value> {
        let winner = self.chosen.map(|chosen| self.candidate(chosen.index()));
        let mut facts = Map::new();
        for part in [serde_json::json!(winner), serde_json::json!(self.summary())] {
            facts.extend(part.as_object().cloned().unwrap_or_default());
        }
        facts.retain(|name, _| {
            !["number", "unix_ms", "outcome", "hold", "stopped_by", "labels", "gauges"].contains(&name.as_str())
        });
        facts.insert("candidates".into(), self.candidates.len().into());
        facts
    }

    pub(super) fn log(&self) {
        for index in 0..self.candidates.len() {
            tracing::debug!(
                request_id = self.request_id(),
                worker_type = self.pool.name(),
                policy = &*self.policy.name,
                branch = self.branch(),
                fault = self.fault,
                flatten = %serde_json::json!(self.candidate(index)),
                "candidate"
            );
        }
    }
}
