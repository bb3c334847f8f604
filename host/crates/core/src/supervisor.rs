//! Keeps a scope supplied with a working policy: installs swaps, rebuilds after a fault, and hands over to the last
//! good policy when one keeps faulting.

mod faults;
mod history;
mod policy_supervisor;
mod status;

pub use history::MAX_HISTORY;
pub use policy_supervisor::Cause;
pub use policy_supervisor::Rebuild;
pub(crate) use policy_supervisor::{PolicySupervisor, Running, Surroundings};
pub use status::{Displaced, PolicyStatus, State, Summary};
