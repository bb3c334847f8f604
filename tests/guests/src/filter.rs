//! The same scripts as a filter, which reads `x-filter-script`. Where the policy would route, it keeps all workers.

use crate::Scripted;
pub use crate::exports::pointsman::routing::filter::Refusal;
use crate::exports::pointsman::routing::filter::{self, Verdict};
use crate::pointsman::routing::host::{Request, Workers};

#[allow(dead_code, reason = "only the policy chooses a worker")]
pub struct Choice {
    pub index: u32,
    pub branch: String,
}

pub enum Decision {
    Route(#[allow(dead_code, reason = "only the policy chooses a worker")] Choice),
    Hold(f64),
    Reject(Refusal),
    Skip,
}

pub trait Guest {
    fn configure(settings: String) -> Result<(), String>;
    fn select(request: &Request, workers: &Workers) -> Result<Decision, String>;
}

impl filter::Guest for Scripted {
    fn configure(settings: String) -> Result<(), String> {
        <Self as Guest>::configure(settings)
    }

    fn apply(request: &Request, workers: &Workers) -> Result<Verdict, String> {
        Ok(match Self::select(request, workers)? {
            Decision::Route(_) | Decision::Skip => Verdict::KeepAll,
            Decision::Hold(number) => Verdict::Hold(number),
            Decision::Reject(refusal) => Verdict::Reject(refusal),
        })
    }
}
