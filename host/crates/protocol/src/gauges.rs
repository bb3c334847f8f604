//! What engines say of their own load.

mod report;
mod samples;

pub use report::{Figures, LoadReport, MAX_ADAPTERS, MAX_COUNT, MAX_RANKS, Metric};
pub(crate) use report::{count, share};
pub use samples::Series;
pub(crate) use samples::{samples, unescape};
