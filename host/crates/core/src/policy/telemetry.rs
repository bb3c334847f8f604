//! What the core tells its driver for the metrics.

use super::fault::FaultKind;
use crate::types::Millis;

/// `()` counts nothing.
pub trait Telemetry: Send + Sync {
    /// `locked` is the time for which the decision kept other requests waiting. Holding a request again has no branch.
    fn decided(&self, _policy: &str, _branch: Option<&str>, _locked: Millis) {}

    fn faulted(&self, _policy: &str, _kind: FaultKind) {}

    fn went_live(&self, _cause: &str) {}
}

impl Telemetry for () {}
