//! What a policy answers.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;
use http::{HeaderName, HeaderValue};

use super::effects::Effect;
use super::fault::Fault;
use super::reads::Reads;
use crate::fleet::{Candidates, ServedModel};
use crate::types::{Millis, Position, RuleName};

/// A policy's decision, checked: the position is a candidate's, and no number is NaN.
#[derive(Clone, Debug)]
pub enum Verdict {
    Route {
        position: Position,
        branch: String,
    },
    /// Without a line, the request is offered again whenever anything may have changed.
    Hold {
        priority: f64,
        line: Option<Line>,
    },
    Reject(Rejection),
    Skip,
    /// A filter's: for each candidate whether it stays, or none if all do.
    Keep(Option<Vec<bool>>),
}

/// Held requests that wait for the same thing. Only the first of them is offered when something changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    pub id: u64,
    /// The request is offered after this long wherever it stands.
    pub at_most: Millis,
}

impl Line {
    /// A request must not stand behind one that waits for other workers, or for another component.
    pub fn new(name: &str, component: &str, candidates: &Candidates, at_most: Millis) -> Self {
        Self { id: FixedState::default().hash_one((name, component, &candidates.ids)), at_most }
    }
}

#[derive(Clone, Debug)]
pub struct Rejection {
    pub status: u16,
    pub message: String,
    pub retry_after: Option<Millis>,
    /// The headers that the rules have set on the reply.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// None until the scheduler has the verdict.
    pub rule: Option<RuleName>,
    /// The rule has read what the client sent and may quote it, so only that client may see the message.
    pub is_private: bool,
}

impl Rejection {
    pub fn new(status: u16, message: String, retry_after: Option<Millis>) -> Self {
        Self { status, message, retry_after, headers: Vec::new(), rule: None, is_private: true }
    }
}

#[derive(Debug)]
pub struct Annotation {
    pub name: String,
    /// One for each candidate.
    pub values: Vec<f64>,
}

pub struct Evaluation {
    pub verdict: Result<Verdict, Fault>,
    pub annotations: Vec<Annotation>,
    /// Why the rule has decided so, in its own words.
    pub reason: Option<String>,
    /// Empty if the verdict is a fault.
    pub effects: Vec<Effect>,
    /// A filter's preference, for each candidate.
    pub penalty_ms: Option<Vec<f64>>,
    /// A filter's cap on the tenant's requests in flight.
    pub tenant_cap: Option<u32>,
    /// For a hold: the name of its line, which says what the request waits for.
    pub line_name: Option<String>,
    /// If the rule has read no loads, its choice stands whatever others have reserved meanwhile.
    pub has_read_loads: bool,
    /// This call has no use for the ticket's outcome.
    pub skips_outcome: bool,
    pub reads: Reads,
}

impl Evaluation {
    /// Whether an instance that observes is now owed the ticket's outcome.
    pub fn wants_outcome(&self) -> bool {
        !self.skips_outcome
            && matches!(self.verdict, Ok(Verdict::Route { .. } | Verdict::Keep(_) | Verdict::Hold { .. }))
    }

    /// The model that a filter sends the request to, unless it rejects the request or names the model that it has.
    pub fn other_model(&self, model: &ServedModel) -> Option<&Arc<str>> {
        let name = self.effects.iter().rev().find_map(|effect| match effect {
            Effect::Model(name) => Some(name),
            _ => None,
        })?;
        (!matches!(self.verdict, Ok(Verdict::Reject(_))) && !model.answers_to(name)).then_some(name)
    }

    /// An evaluation that has only a verdict.
    pub fn of(verdict: Result<Verdict, Fault>) -> Self {
        Self {
            verdict,
            annotations: Vec::new(),
            reason: None,
            effects: Vec::new(),
            penalty_ms: None,
            tenant_cap: None,
            line_name: None,
            has_read_loads: false,
            skips_outcome: false,
            reads: Reads::default(),
        }
    }
}
