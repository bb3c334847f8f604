//! The retry budget, which keeps a failing fleet from being sent every request several times over.
//!
//! Only wasted retries are charged: those of a request that failed in the end. So when one worker dies
//! with a thousand requests, all of them move, and when every worker fails, retrying all but stops.

use parking_lot::Mutex;

use crate::types::Time;

/// Retries of a class stop while this many wasted ones are unpaid.
const RESERVE: f64 = 30.0;
const EARNED_PER_SECOND: f64 = 5.0;

/// Each class has a budget of its own, so that one client's bad requests cannot use up what a crash or a busy worker
/// needs.
#[derive(Clone, Copy, PartialEq)]
pub enum RetryClass {
    Busy,
    Status,
    Transport,
    Refusal,
}

#[derive(Default)]
struct Debt {
    retries: f64,
    at: Time,
}

#[derive(Default)]
pub struct RetryBudget {
    /// By [`RetryClass`].
    debts: Mutex<[Debt; 4]>,
}

impl RetryBudget {
    pub fn allows(&self, class: RetryClass, now: Time) -> bool {
        self.add(class, 0.0, now) < RESERVE
    }

    pub fn wasted(&self, class: RetryClass, retries: usize, now: Time) {
        self.add(class, retries as f64, now);
    }

    /// A retry that saved its request pays for one that did not.
    pub fn saved(&self, class: RetryClass, now: Time) {
        self.add(class, -1.0, now);
    }

    /// Adds to the class's debt, and returns the new debt.
    fn add(&self, class: RetryClass, retries: f64, now: Time) -> f64 {
        let debt = &mut self.debts.lock()[class as usize];
        let earned = (now - debt.at).as_secs().max(0.0) * EARNED_PER_SECOND;
        let unpaid = (debt.retries - earned).max(0.0);
        *debt = Debt { retries: (unpaid + retries).clamp(0.0, RESERVE * 1.2), at: now };
        debt.retries
    }
}
