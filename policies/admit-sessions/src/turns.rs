//! How much room must be made for the sessions that wait, if each is to get its turn in time.

use pointsman_sdk::{Request, Workers, fold};

/// When many reach the hold limit together, they are let in early enough to take only this share of the fleet's prefill.
const BURST_SHARE: f64 = 0.8;

/// For each worker, the tokens of the sessions whose turn has come and that have waited longer than `than_ms`.
pub fn wanted(request: &Request, workers: &Workers, than_ms: f64, patience: f64) -> Vec<f64> {
    let mut wanted = vec![0.0; workers.count() as usize];
    let tokens = workers.waiting_tokens();
    if tokens.is_empty() {
        return wanted;
    }
    let waited_ms = workers.waiting_ms();
    let rate = fold(&workers.prefill_rate(), 0.0, |a, b| a + b);
    let limit_ms = request.held_ms() + request.hold_left_ms();
    let longest_ms = limit_ms.min(patience * tokens.iter().sum::<f64>() / rate);

    let (mut ahead, mut due) = (0.0, 0.0_f64);
    for (tokens, waited_ms) in tokens.iter().zip(&waited_ms) {
        let left_ms = longest_ms - waited_ms;
        let needed = if left_ms > 0.0 { ahead - rate * BURST_SHARE * left_ms } else { ahead + tokens };
        due = due.max(needed);
        ahead += tokens;
    }
    for ((tokens, waited_ms), worker) in tokens.into_iter().zip(waited_ms).zip(workers.waiting_workers()) {
        if due <= 0.0 || waited_ms <= than_ms {
            break;
        }
        due -= tokens;
        wanted[worker as usize] += tokens;
    }
    wanted
}
