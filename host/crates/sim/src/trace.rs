//! Traces of traffic: sizes and block ids, but no text. `docs/traces.md` describes the formats.
//!
//! Users keep these files, so every later release must read what any earlier one wrote.

mod csv;
mod draft;
mod history;
mod jsonl;
mod lines;
mod read;
pub mod recorded;
mod row;
mod sessions;
#[cfg(test)]
mod tests;
mod time_unit;
mod units;

pub use history::{History, Seat};
pub use read::{Hints, Trace, read};
pub use row::{BLOCK_TOKENS, Block, Details, MAX_REQUESTS, MAX_TOKENS, Measured, Row, chain, order};
pub use time_unit::TimeUnit;
