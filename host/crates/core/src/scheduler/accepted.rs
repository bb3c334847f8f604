//! Stands in for a policy when the choice has been made elsewhere, and is only to be booked.

use std::sync::Arc;

use crate::counters::Sample;
use crate::policy::{Evaluation, Fault, Outcome, Policy, Snapshot, Verdict};
use crate::types::Position;

/// It is shown one worker.
pub struct Accepted;

impl Policy for Accepted {
    fn select(&mut self, _: &Arc<Snapshot>) -> Evaluation {
        Evaluation::of(Ok(Verdict::Route { position: Position(0), branch: "served_instead".to_owned() }))
    }

    fn observes(&self) -> bool {
        false
    }

    fn finished(&mut self, _: Outcome) -> Result<Vec<Sample>, Fault> {
        Ok(Vec::new())
    }

    fn memory_bytes(&self) -> usize {
        0
    }
}
