//! Explains decisions. Every one, whatever its branch, is written here and nowhere else: as a row per
//! candidate in the debug log, and into a bounded buffer of recent decisions.

mod decision;
mod filtering;
mod log;

pub use decision::{CandidateRow, Decision, DecisionDetail, DecisionSummary};
pub(crate) use filtering::FilterStep;
pub use filtering::{FilterRow, FilterVerdict};
pub use log::{DecisionLog, Totals};
