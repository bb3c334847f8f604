//! What a policy answers.

use super::fault::Fault;
use crate::types::{Millis, Position};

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

#[derive(Clone, Debug)]
pub struct Rejection {
    pub status: u16,
    pub message: String,
    pub retry_after: Option<Millis>,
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
    /// A filter's preference, for each candidate.
    pub penalty_ms: Option<Vec<f64>>,
    /// If it did not, its choice stands whatever others have reserved meanwhile.
    pub has_read_loads: bool,
}

impl Evaluation {
    /// With nothing besides.
    pub fn of(verdict: Result<Verdict, Fault>) -> Self {
        Self { verdict, annotations: Vec::new(), penalty_ms: None, has_read_loads: false }
    }
}
