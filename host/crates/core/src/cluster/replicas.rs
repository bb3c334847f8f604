//! What this gateway tells the other replicas of its deployment, and what it knows of them.
//!
//! Placements are told once each, and one that is lost costs a cache hit. Loads are told as totals, never as
//! changes, so a lost message is made good by the next. Carrying the messages is the driver's job.

mod contention;
mod message;
mod others;
mod outbox;

pub(crate) use contention::Contention;
pub use message::{Malformed, StoredEntry};
pub(crate) use message::{Message, ReplicaEvent, ReplicaLoad, WorkerLoad};
pub(crate) use others::Others;
pub(crate) use outbox::Outbox;
