//! Reserves room for the sessions that have waited longer than a request, so that each gets its turn in time.
//!
//! A waiting session is *due* when it nears the hold limit, or has waited as long as [`PATIENCE`] allows.

use pointsman_sdk::{Request, Workers, fold};

/// When many sessions near the hold limit together, they are let in early enough to take only this share of the fleet's
/// prefill rate.
const BURST_SHARE: f64 = 0.8;
/// A session waits at most this many times as long as the fleet would need to prefill all waiting sessions. Taking
/// turns then costs little, and waiting longer would gain little.
const PATIENCE: f64 = 12.0;

pub struct Ahead {
    /// Whether any session has waited longer than this request.
    pub has_older: bool,
    /// For each worker, the tokens of the older sessions that are due there.
    pub reserved: Vec<f64>,
}

impl Ahead {
    pub fn of(request: &Request, workers: &Workers) -> Self {
        let mut reserved = vec![0.0; workers.count() as usize];
        let waited_ms = workers.waiting_ms();
        let held_ms = request.held_ms();
        let older = waited_ms.partition_point(|waited_ms| *waited_ms > held_ms);
        if older == 0 {
            return Self { has_older: false, reserved };
        }

        let tokens = workers.waiting_tokens();
        let rate = fold(&workers.prefill_rate(), 0.0, |a, b| a + b);
        let limit_ms = held_ms + request.hold_left_ms();
        let mut due = due_tokens(&tokens, &waited_ms, limit_ms, rate);
        for (tokens, worker) in tokens.into_iter().zip(workers.waiting_workers()).take(older) {
            if due <= 0.0 {
                break;
            }
            due -= tokens;
            reserved[worker as usize] += tokens;
        }
        Self { has_older: true, reserved }
    }
}

/// The tokens that must have room made for them now, if the fleet prefills `rate` of them in a millisecond.
fn due_tokens(tokens: &[f64], waited_ms: &[f64], limit_ms: f64, rate: f64) -> f64 {
    let longest_ms = limit_ms.min(PATIENCE * tokens.iter().sum::<f64>() / rate);
    let mut older_tokens = 0.0;
    let mut due = 0.0_f64;
    for (tokens, waited_ms) in tokens.iter().zip(waited_ms) {
        let left_ms = longest_ms - waited_ms;
        let needed_now = if left_ms > 0.0 {
            // The part of the older sessions that the fleet could not prefill before this session's time is up.
            older_tokens - rate * BURST_SHARE * left_ms
        } else {
            older_tokens + tokens
        };
        due = due.max(needed_now);
        older_tokens += tokens;
    }
    due
}
