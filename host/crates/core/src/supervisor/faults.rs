//! Tells a lone fault from a policy that keeps faulting.

use std::collections::VecDeque;

use crate::types::{Millis, Time};

/// A policy keeps faulting once it has this many faults with no good call between them,
const FAULTS_IN_A_ROW: u32 = 5;
/// or this many within the window.
const FAULTS_IN_WINDOW: usize = 20;
const WINDOW: Millis = Millis(60_000.0);
/// The first wait before such a policy is tried again. It doubles each time.
const FIRST_BACKOFF: Millis = Millis(500.0);

/// The fatal faults of one deployment since it went live.
#[derive(Default)]
pub struct RecentFaults {
    pub in_a_row: u32,
    times: VecDeque<Time>,
    backoffs: i32,
}

impl RecentFaults {
    pub fn add(&mut self, now: Time) {
        self.forget_old(now);
        if self.times.is_empty() && self.in_a_row == 0 {
            self.backoffs = 0;
        }
        self.in_a_row += 1;
        self.times.push_back(now);
    }

    fn forget_old(&mut self, now: Time) {
        self.times.retain(|&at| now - at < WINDOW);
    }

    pub fn keeps_faulting(&self) -> bool {
        self.in_a_row >= FAULTS_IN_A_ROW || self.times.len() >= FAULTS_IN_WINDOW
    }

    pub fn is_sound(&mut self, now: Time) -> bool {
        self.forget_old(now);
        self.in_a_row == 0 && !self.keeps_faulting()
    }

    pub fn next_backoff(&mut self, most: Millis) -> Millis {
        self.backoffs += 1;
        (FIRST_BACKOFF * 2f64.powi(self.backoffs - 1)).min(most)
    }
}
