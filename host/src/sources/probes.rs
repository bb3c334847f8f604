//! Asks each engine, once for all its ranks, whether it is well, what it serves and how many ranks it has.

mod prober;
mod ranks;
mod schedule;

pub use prober::{ProbeSettings, Prober};
pub use schedule::run;
