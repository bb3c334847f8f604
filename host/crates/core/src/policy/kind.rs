//! The two kinds of rule.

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
