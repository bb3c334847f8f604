//! What engines say of their own load.

mod cache;
mod report;
mod samples;

pub(crate) use cache::tokens;
pub use cache::{CacheHits, CacheSize, HostCache};
pub use report::{Figures, LoadReport, MAX_ADAPTERS, MAX_COUNT, MAX_RANKS, Metric};
pub(crate) use report::{count, share};
pub use samples::Series;
pub(crate) use samples::{samples, unescape};
