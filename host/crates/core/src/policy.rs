//! What a policy is to the core: something that is shown a [`Snapshot`] and answers with a [`Verdict`] or a [`Fault`].

mod console;
pub mod decisions;
mod deployment;
mod effects;
mod fault;
mod outcome;
mod program;
mod reads;
mod settings;
mod snapshot;
mod telemetry;
mod verdict;
mod waiters;

pub use console::Console;
pub use deployment::{Counts, Deployment, Identity, MAX_BRANCHES, ON_FAULT, Origin, Scope};
pub use effects::{Effect, EffectRow, Effects, MAX_VALUE_BYTES};
pub use fault::{Fault, FaultKind};
pub use outcome::{End, Outcome};
pub(crate) use outcome::{Observer, Observers, Outcomes};
pub use program::{Environment, Policy, Program, Source, Stage, StartError};
pub use reads::{Input, Inputs, Named, Reads};
pub use settings::{LongValue, PolicySettings};
pub use snapshot::{HoldLeft, Snapshot, Waiter};
pub use telemetry::Telemetry;
pub use verdict::{Annotation, Evaluation, Line, Rejection, Verdict};
pub use waiters::WaiterView;

pub use crate::types::{Kind, RuleName};
