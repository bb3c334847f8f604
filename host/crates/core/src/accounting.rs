//! What outlives any policy: every worker's load, cache and sessions, and what replies have taught about them.

mod estimates;
mod load;
mod pace;
mod totals;

pub use estimates::Estimate;
pub use load::Load;
pub(crate) use load::{LoadCopy, LoadTable};
pub(crate) use totals::{Accounting, Booking, Demand, Reply};
