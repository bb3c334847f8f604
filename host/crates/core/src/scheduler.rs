//! Brings one scope's requests before its policy, one at a time: held ones first, then new ones.

mod decide;
mod inbox;
mod rounds;
mod spares;

pub(crate) use decide::Context;
pub use inbox::PendingRequest;
pub(crate) use inbox::{Cell, Waiting};
pub use rounds::{Notify, Scheduler, Submitted, Tick};
