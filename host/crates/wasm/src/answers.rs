//! Checks what a policy or a filter has answered.

use pointsman_core::fleet::Pool;
use pointsman_core::policy::{Fault, Rejection, Snapshot, Verdict};
use pointsman_core::types::{Millis, Position};
use pointsman_protocol::text::clip;

use crate::host::{Decision, FilterAnswer, MAX_MESSAGE_BYTES, MAX_NAME_BYTES};

pub fn of_policy(decision: Decision, snapshot: &Snapshot) -> Result<Verdict, Fault> {
    let workers = snapshot.candidates.len();
    let pool = snapshot.pool;
    match decision {
        Decision::Route(choice) if choice.index as usize >= workers => {
            Err(Fault::bad_output(format!("it chose index {} of {workers} workers", choice.index)))
        }
        Decision::Route(mut choice) => {
            choice.branch.truncate(clip(&choice.branch, MAX_NAME_BYTES).len());
            Ok(Verdict::Route { position: Position(choice.index), branch: choice.branch })
        }
        Decision::Hold(number) => hold(number),
        Decision::Reject(refusal) => reject(refusal.status, &refusal.message, refusal.retry_after_ms),
        Decision::Skip if pool == Pool::Prefill => Ok(Verdict::Skip),
        Decision::Skip => {
            Err(Fault::bad_output(format!("it skipped the {} pool; only prefill can be skipped", pool.name())))
        }
    }
}

pub fn of_filter(answer: FilterAnswer, snapshot: &Snapshot) -> Result<Verdict, Fault> {
    let workers = snapshot.candidates.len();
    match answer {
        FilterAnswer::KeepAll => Ok(Verdict::Keep(None)),
        FilterAnswer::Keep(keeps) if keeps.len() == workers => Ok(Verdict::Keep(Some(keeps))),
        FilterAnswer::Keep(keeps) => {
            Err(Fault::bad_output(format!("its `keep` has {} values for {workers} workers", keeps.len())))
        }
        FilterAnswer::Hold(number) => hold(number),
        FilterAnswer::Reject(refusal) => reject(refusal.status, &refusal.message, refusal.retry_after_ms),
    }
}

fn hold(priority: f64) -> Result<Verdict, Fault> {
    if priority.is_nan() {
        return Err(Fault::bad_output("it held the request with NaN"));
    }
    Ok(Verdict::Hold { priority, line: None })
}

fn reject(status: u16, message: &str, retry_after_ms: Option<f64>) -> Result<Verdict, Fault> {
    if !(400..600).contains(&status) {
        return Err(Fault::bad_output(format!("it rejected with status {status}, which is not 400 to 599")));
    }
    if retry_after_ms.is_some_and(f64::is_nan) {
        return Err(Fault::bad_output("its retry-after-ms is NaN"));
    }
    let message = clip(message, MAX_MESSAGE_BYTES).to_owned();
    Ok(Verdict::Reject(Rejection::new(status, message, retry_after_ms.map(Millis))))
}
