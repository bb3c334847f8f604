//! What each filter did in one decision.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::fleet::{Candidates, Worker};
use crate::policy::Identity;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, derive_more::Display,
)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum FilterVerdict {
    Passed,
    Narrowed,
    /// The filter removed every worker.
    Emptied,
    Held,
    Rejected,
    /// The filter sent the request to another model.
    Redirected,
    /// The filter faulted, and the request was refused.
    Failed,
    /// The filter faulted, and is set to be skipped then.
    Skipped,
    /// A cache filter would have held a request that can wait for a cache no longer.
    Overruled,
}

impl FilterVerdict {
    pub(super) fn stops_request(self) -> bool {
        matches!(self, Self::Emptied | Self::Held | Self::Rejected | Self::Redirected | Self::Failed)
    }
}

pub struct FilterStep {
    pub filter: Arc<Identity>,
    pub verdict: FilterVerdict,
    pub reason: Option<String>,
    pub line: Option<String>,
    /// None if the filter kept every worker.
    pub kept: Option<Kept>,
}

/// The workers that a filter was shown, and which of them it kept.
pub struct Kept {
    pub shown: Arc<Candidates>,
    /// One for each worker in `shown`.
    pub keeps: Vec<bool>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FilterRow {
    pub filter: Arc<str>,
    pub verdict: FilterVerdict,
    /// The filter's own account of its verdict.
    pub reason: Option<String>,
    /// The line in which the filter holds the request. Its name says what the request waits for.
    pub line: Option<String>,
    pub removed: Vec<Arc<str>>,
}

impl FilterStep {
    pub(super) fn bytes(&self) -> usize {
        let kept_bytes = match &self.kept {
            // This step is all that keeps its list of candidates alive.
            Some(Kept { shown, keeps }) if Arc::strong_count(shown) == 1 => keeps.len() * 33,
            Some(Kept { keeps, .. }) => keeps.len(),
            None => 0,
        };
        64 + self.reason.as_ref().map_or(0, String::len) + kept_bytes
    }

    pub(super) fn removed(&self) -> impl Iterator<Item = &Arc<Worker>> {
        let workers = self.kept.iter().flat_map(|kept| kept.shown.workers.iter().zip(&kept.keeps));
        workers.filter(|(_, is_kept)| !**is_kept).map(|(worker, _)| worker)
    }

    pub(crate) fn row(&self) -> FilterRow {
        FilterRow {
            filter: self.filter.name.clone(),
            verdict: self.verdict,
            reason: self.reason.clone(),
            line: self.line.clone(),
            removed: self.removed().map(|worker| worker.name.clone()).collect(),
        }
    }
}
