//! Runs a policy and its filters on made-up traffic in virtual time, as `pointsman policy check` does.
//!
//! A tour of fleets, with every kind of request, looks for faults. Then a long run on one fleet looks
//! for leaks. Chance is seeded, so a fault comes back on the next run.

mod fleets;
mod probe;
mod report;
mod requests;
mod trial;

use std::time::{Duration, Instant};

use pointsman_core::fleet::Pool;

use fleets::Shape;
pub use report::{Counts, Findings, FleetResult, Memory, Report, SeenFault};
pub use trial::Subject;
use trial::Trial;

const REQUESTS_PER_FLEET: usize = 400;
/// The long run ends once memory has stood still for its latter half, within these bounds.
const SOAK_REQUESTS: std::ops::Range<usize> = 20_000..200_000;
const SOAK_FLEET: Shape = Shape { workers: 8, pool: Pool::Regular, uneven: false };

pub fn run(subject: &Subject, max_time: Duration, limit_bytes: usize) -> anyhow::Result<Report> {
    let mut trial = Trial::start(subject)?;
    let started = Instant::now();
    let mut fleets = Vec::new();
    for (turn, shape) in (1..).zip(fleets::TOUR) {
        let deadline = started + max_time / 3 * turn / fleets::TOUR.len() as u32;
        fleets.push(trial.run(*shape, requests::KINDS, deadline, |sent, _| sent < REQUESTS_PER_FLEET)?);
    }

    // Memory never shrinks, so a leak could hide in the room that the tour's huge prompts left.
    trial.restart()?;
    let mut sizes = Vec::new();
    fleets.push(trial.run(SOAK_FLEET, requests::EVERYDAY_KINDS, started + max_time, |sent, bytes| {
        sizes.push(bytes);
        sent < SOAK_REQUESTS.start || (sent < SOAK_REQUESTS.end && bytes > sizes[sent / 2])
    })?);
    let memory = Memory::of(&sizes, trial.peak_bytes, limit_bytes);
    let filters = subject.filters.iter().map(|filter| filter.name.clone()).collect();
    Ok(Report { policy: subject.policy.name.clone(), filters, fleets, memory, findings: trial.findings })
}
