//! What the core tells its driver for the metrics.

use super::fault::FaultKind;
use crate::types::Millis;

/// `()` counts nothing.
pub trait Telemetry: Send + Sync {
    /// `locked` is the part of `took` for which no other request could be decided. Holding a request again has no branch.
    fn decided(&self, _policy: &str, _branch: Option<&str>, _took: Millis, _locked: Millis) {}

    fn faulted(&self, _policy: &str, _kind: FaultKind) {}

    fn went_live(&self, _cause: &str) {}
}

impl Telemetry for () {}
