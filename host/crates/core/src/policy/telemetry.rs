//! What the core tells its driver for the metrics.

use super::deployment::Scope;
use super::fault::FaultKind;
use crate::types::{Kind, Millis};

/// `()` counts nothing.
pub trait Telemetry: Send + Sync {
    /// `locked` is the part of `took` for which no other request could be decided. Holding a request again has no branch.
    fn decided(&self, _policy: &str, _branch: Option<&str>, _took: Millis, _locked: Millis) {}

    fn faulted(&self, _policy: &str, _kind: FaultKind) {}

    /// The cause is `start`, `push`, `reload`, `rollback`, `takeover`, `trial`, `promotion` or `removal`.
    fn changed(&self, _scope: &Scope, _kind: Kind, _name: &str, _cause: &'static str) {}
}

impl Telemetry for () {}
