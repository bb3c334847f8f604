//! What outlives any policy: every worker's load, cache and sessions, and what replies have taught about them.

mod booking;
mod estimates;
mod load;
mod pace;
mod totals;

pub(crate) use booking::{Booking, Demand, Retracted};
pub use estimates::Estimate;
pub(crate) use estimates::TokenRatios;
pub use load::{Column, Load, LoadColumns};
pub(crate) use load::{LoadCopy, LoadTable, prefill_left};
pub use totals::OwnRequests;
pub(crate) use totals::{Accounting, Reply, WorkerTotals};
