//! Components that run before the policy, and may narrow its choice, hold a request or reject it.
//!
//! A request gets the gateway's filters, then its pool's, then its model's, whichever policy routes it. Unlike a
//! policy, a filter has no fallback and is never replaced for faulting.

mod chain;
mod filter;
mod table;

pub(crate) use chain::{Chain, Filtered, Stop};
pub use filter::{Filter, FilterStatus};
pub use table::{FilterError, Filters, MAX_FILTERS};
