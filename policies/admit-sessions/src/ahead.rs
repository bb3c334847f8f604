//! How much room must be made for the sessions that have waited longer than a request, if each is to get its turn in time.

use pointsman_sdk::{Request, Workers, fold};

/// When many reach the hold limit together, they are let in early enough to take only this share of the fleet's prefill.
const BURST_SHARE: f64 = 0.8;
/// Sessions wait at most this many times the prefill of all who wait. Taking turns then costs little, and waiting longer
/// would gain little.
const PATIENCE: f64 = 12.0;

pub struct Ahead {
    pub has_any: bool,
    /// For each worker, the tokens of those whose turn has come.
    pub wanted: Vec<f64>,
}

impl Ahead {
    pub fn of(request: &Request, workers: &Workers) -> Self {
        let mut wanted = vec![0.0; workers.count() as usize];
        let waited_ms = workers.waiting_ms();
        let held_ms = request.held_ms();
        let older = waited_ms.partition_point(|waited_ms| *waited_ms > held_ms);
        if older == 0 {
            return Self { has_any: false, wanted };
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
            wanted[worker as usize] += tokens;
        }
        Self { has_any: true, wanted }
    }
}

/// The tokens that must have room made for them now, if the fleet prefills `rate` of them in a millisecond.
fn due_tokens(tokens: &[f64], waited_ms: &[f64], limit_ms: f64, rate: f64) -> f64 {
    let longest_ms = limit_ms.min(PATIENCE * tokens.iter().sum::<f64>() / rate);
    let (mut before, mut due) = (0.0, 0.0_f64);
    for (tokens, waited_ms) in tokens.iter().zip(waited_ms) {
        let left_ms = longest_ms - waited_ms;
        due = due.max(if left_ms > 0.0 { before - rate * BURST_SHARE * left_ms } else { before + tokens });
        before += tokens;
    }
    due
}
