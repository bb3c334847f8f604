//! What a shadow has shown so far.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::policy::decisions::Decision;
use crate::routing::status::Summary;
use crate::types::Histogram;

pub const MAX_DISAGREEMENTS: usize = 32;
pub const CAVEAT: &str =
    "a shadow warms no cache and carries no load, so it shows safety and cost, not quality; for that, run a trial";

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ShadowReport {
    #[serde(flatten)]
    pub candidate: Summary,
    /// `policy` or `filter`.
    pub kind: String,
    pub scope: String,
    /// The decisions that the shadow was asked for, faults included.
    pub decisions: u64,
    pub agreed: u64,
    pub faults: u64,
    /// The decisions that the shadow was not asked for, because it was behind or backed off.
    pub skipped: u64,
    pub last_fault: Option<String>,
    pub decision_ms: Option<DecisionTimes>,
    /// The most recent disagreements, newest first.
    pub disagreements: Vec<Disagreement>,
    pub caveat: String,
    /// Why the shadow may never be asked.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DecisionTimes {
    pub p50: f64,
    pub p99: f64,
}

/// `explain` shows both decisions.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Disagreement {
    pub request_id: Arc<str>,
    /// A worker, or what was done instead.
    pub live: String,
    pub shadow: String,
}

#[derive(Default)]
pub struct Tally {
    pub decisions: u64,
    pub agreed: u64,
    pub times: Histogram,
    /// Newest first.
    pub disagreements: VecDeque<KeptDisagreement>,
}

/// A disagreement, with both of its decisions.
pub struct KeptDisagreement {
    pub summary: Disagreement,
    pub live: Arc<Decision>,
    pub shadow: Arc<Decision>,
}
