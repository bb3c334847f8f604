//! The retry budget, which keeps a failing fleet from being sent every request several times over.
//!
//! Only wasted retries are charged: those of a request that failed in the end. So when one worker dies
//! with a thousand requests, all of them move, and when every worker fails, retrying all but stops.

use parking_lot::Mutex;

const RESERVE: f64 = 30.0;
const EARNED_PER_SECOND: f64 = 5.0;

/// Kept apart, so that one client's bad requests cannot use up what a crash or a busy worker needs.
#[derive(Clone, Copy)]
pub enum Trouble {
    Busy,
    Status,
    Transport,
}

#[derive(Default)]
struct Debt {
    retries: f64,
    at_ms: f64,
}

#[derive(Default)]
pub struct RetryBudget(Mutex<[Debt; 3]>);

impl RetryBudget {
    pub fn allows(&self, trouble: Trouble, now_ms: f64) -> bool {
        self.add(trouble, 0.0, now_ms) < RESERVE
    }

    pub fn wasted(&self, trouble: Trouble, retries: usize, now_ms: f64) {
        self.add(trouble, retries as f64, now_ms);
    }

    /// A retry that saved its request pays for one that did not.
    pub fn saved(&self, trouble: Trouble, now_ms: f64) {
        self.add(trouble, -1.0, now_ms);
    }

    fn add(&self, trouble: Trouble, retries: f64, now_ms: f64) -> f64 {
        let debt = &mut self.0.lock()[trouble as usize];
        let earned = (now_ms - debt.at_ms).max(0.0) / 1e3 * EARNED_PER_SECOND;
        *debt = Debt { retries: ((debt.retries - earned).max(0.0) + retries).clamp(0.0, RESERVE * 1.2), at_ms: now_ms };
        debt.retries
    }
}
