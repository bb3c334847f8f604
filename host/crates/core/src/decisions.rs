//! Explains decisions. Every one, whatever its branch, is written here and nowhere else: as a row per
//! candidate in the debug log, and into a bounded buffer of recent decisions.

mod decision;
mod log;

pub use decision::{CandidateRow, Decision, DecisionDetail, DecisionSummary};
pub use log::{DecisionLog, Totals};
