//! Tells a lone fault from a guest that keeps faulting.

use std::collections::VecDeque;

use crate::types::{Millis, Time};

/// A guest keeps faulting once it has this many faults with no good call between them.
const FAULTS_IN_A_ROW: u32 = 5;
/// A policy also keeps faulting once it has this many faults within [`WINDOW`].
const FAULTS_IN_WINDOW: usize = 20;
const WINDOW: Millis = Millis(60_000.0);
/// The first wait before a guest that keeps faulting is tried again. The wait doubles each time.
const FIRST_BACKOFF: Millis = Millis(500.0);

#[derive(Default)]
pub struct RecentFaults {
    pub in_a_row: u32,
    /// Newest first.
    times: VecDeque<Time>,
    backoffs: i32,
}

impl RecentFaults {
    pub fn add(&mut self, now: Time) {
        self.forget_old(now);
        if self.times.is_empty() && self.in_a_row == 0 {
            self.backoffs = 0;
        }
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.times.truncate(FAULTS_IN_WINDOW - 1);
        self.times.push_front(now);
    }

    fn forget_old(&mut self, now: Time) {
        self.times.retain(|&at| now - at < WINDOW);
    }

    pub fn last(&self) -> Option<Time> {
        self.times.front().copied()
    }

    pub fn always_faults(&self) -> bool {
        self.in_a_row >= FAULTS_IN_A_ROW
    }

    pub fn keeps_faulting(&self) -> bool {
        self.always_faults() || self.times.len() >= FAULTS_IN_WINDOW
    }

    pub fn is_sound(&mut self, now: Time) -> bool {
        self.forget_old(now);
        self.in_a_row == 0 && !self.keeps_faulting()
    }

    pub fn next_backoff(&mut self, most: Millis) -> Millis {
        self.backoffs = self.backoffs.saturating_add(1);
        (FIRST_BACKOFF * 2f64.powi(self.backoffs - 1)).min(most)
    }
}
