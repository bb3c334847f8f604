//! What outlives any policy: every worker's load, cache and sessions, and what replies have taught about them.

mod estimates;
mod load;
mod pace;
mod totals;

pub use estimates::Estimate;
pub use load::{Column, Load, LoadColumns};
pub(crate) use load::{LoadCopy, LoadTable, prefill_left};
pub use totals::OwnRequests;
pub(crate) use totals::{Accounting, Booking, Demand, Reply, Retracted, WorkerTotals};
