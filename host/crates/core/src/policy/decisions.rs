//! Explains decisions. Every decision, whatever its branch, is written here and nowhere else: as a row per
//! candidate in the debug log, and into a bounded buffer of recent decisions.

mod case;
mod decision;
mod filtering;
mod log;
pub mod replay;
mod rows;
mod seen;

pub use case::{Case, CaseWorker};
pub use decision::Decision;
pub use filtering::{FilterRow, FilterVerdict};
pub(crate) use filtering::{FilterStep, Kept};
pub use log::{DecisionLog, Totals};
pub use rows::{
    CandidateRow, DecisionDetail, DecisionSummary, HoldEnd, HoldRow, ModelRow, OutcomeRow, ReadRow, SessionRow,
};
