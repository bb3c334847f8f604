//! The two kinds of rule.

use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub enum Kind {
    /// Chooses the worker.
    #[default]
    #[display("policy")]
    Policy,
    /// Runs before the policy, and may narrow its choice.
    #[display("filter")]
    Filter,
}

/// Shown as "the filter fair_share".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("the {kind} {name}")]
pub struct RuleName {
    pub kind: Kind,
    pub name: Arc<str>,
}
