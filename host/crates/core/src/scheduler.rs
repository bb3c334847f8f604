//! Brings one scope's requests before its policy, one at a time: held ones first, then new ones.

mod accepted;
mod context;
mod counting;
mod decide;
mod filtering;
mod holding;
mod inbox;
mod queue;
mod rounds;

pub(crate) use context::Context;
pub use inbox::PendingRequest;
pub(crate) use inbox::{Cell, Waiting};
pub use rounds::{Notify, Scheduler, Submitted, Tick};
