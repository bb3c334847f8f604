//! The seam between the core and whatever runs policies.

use std::sync::Arc;

use bytes::Bytes;

use super::console::Console;
use super::fault::Fault;
use super::outcome::Outcome;
use super::snapshot::Snapshot;
use super::verdict::Evaluation;
use crate::counters::Sample;
use crate::types::{Clock, Kind};

pub type StartError = Box<dyn std::error::Error + Send + Sync>;

/// All that a policy has besides its requests.
pub struct Environment {
    /// A JSON object.
    pub settings: String,
    /// The rule's scope and name.
    pub rule_id: String,
    pub console: Arc<Console>,
    pub clock: Clock,
    pub seed: u64,
}

/// What kind of filter a component has declared itself to be, which decides when it runs.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    derive_more::Display,
    serde::Serialize,
    serde::Deserialize,
    utoipa::ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum Stage {
    /// Says where a request may go.
    #[default]
    Requirement,
    /// Has a request wait only because that saves work.
    Cache,
    /// Says which workers can take more.
    Room,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Requirement, Self::Cache, Self::Room];
}

/// What a program was made from, by which it can be made again.
#[derive(Clone)]
pub enum Source {
    Builtin(Arc<str>),
    Bytes(Bytes),
}

/// A policy or a filter that is ready to be started any number of times.
pub trait Program: Send + Sync {
    fn sha256(&self) -> &str;

    fn kind(&self) -> Kind;

    fn source(&self) -> Source;

    /// A built-in is known to decide in microseconds, so any thread may wait for it.
    fn is_builtin(&self) -> bool;

    /// Whether sessions are admitted in front of this policy, unless the operator says otherwise.
    fn wants_admission(&self) -> bool {
        false
    }

    /// Blocks while the policy configures itself.
    fn start(self: Arc<Self>, environment: Environment) -> Result<Box<dyn Policy>, StartError>;
}

/// One running policy or filter. After a fatal [`Fault`] it is dropped.
pub trait Policy: Send {
    /// Changes nothing but the policy's own state.
    fn select(&mut self, snapshot: &Arc<Snapshot>) -> Evaluation;

    /// Whether the rule wants to be told how placements end.
    fn observes(&self) -> bool;

    /// Returns what the rule has put in its metrics.
    fn finished(&mut self, outcome: Outcome) -> Result<Vec<Sample>, Fault>;

    fn memory_bytes(&self) -> usize;

    fn stage(&self) -> Stage {
        Stage::Requirement
    }

    /// Whether a fresh instance would decide as well as this one, so that several may decide at once.
    fn is_stateless(&self) -> bool {
        false
    }

    /// Makes the rule's next random numbers those of an earlier call.
    fn reseed(&mut self, _seed: u64) {}
}
