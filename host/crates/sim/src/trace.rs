//! Traces of traffic, in Mooncake's format: one JSON object a line, with sizes and block ids but no text.
//!
//! Users keep these files, so every later release must read what any earlier one wrote.
//! `docs/simulation.md` describes the format.

mod read;
mod row;

pub use read::read;
pub use row::{BLOCK_TOKENS, MAX_REQUESTS, MAX_TOKENS, Row, TORN_MARK, chain, order};
