//! Says which filters and which policy a request gets, and keeps them running.
//!
//! The driver describes what should run as [`Rules`]. From those a [`Table`] is built, which never changes: another takes
//! its place. Each policy, filter and shadow in it is a [`Guest`](guest::Guest), and one that is the same in the next
//! table keeps its instance.

mod chain;
mod faults;
mod filter;
mod guest;
mod route;
mod rules;
mod shadow;
mod spares;
mod status;
mod table;
pub mod trial;
mod warnings;

pub use chain::Redirect;
pub(crate) use chain::{Chain, Filtered, Run, Stop};
pub(crate) use filter::Counted;
pub use filter::{Filter, FilterStatus};
pub(crate) use guest::{Answer, GuestHost, Role};
pub use route::Rebuild;
pub use rules::{Admission, MAX_FILTERS, MAX_SCOPES, MAX_SHADOWS, Prepared, Rule, RuleError, Rules, StartFailure};
pub(crate) use shadow::Shown;
pub use shadow::{Disagreement, Evaluator, Shadow, ShadowReport};
pub use status::{Displaced, PolicyStatus, State, Summary};
pub(crate) use table::Resolved;
pub use table::Table;
pub use warnings::{unserved_targets, unused_pool, warnings};
