//! What engines say of their own load.

mod cache;
mod hits;
mod named;
mod report;
mod samples;

pub use cache::{CacheSize, HostCache};
pub use hits::{CacheHits, PromptTokens};
pub(crate) use hits::{HitCounters, total};
pub use named::{Selected, Selector};
pub use report::{Figures, LoadReport, MAX_ADAPTERS, MAX_COUNT, MAX_RANKS, Metric};
pub(crate) use report::{count, share};
pub use samples::Series;
pub(crate) use samples::{Sample, samples, unescape};
