//! Numbered things, such as rows or engines, in the order in which they are due.

use std::collections::BTreeSet;

/// Each entry is the bits of a time, which sort as the time does, and a number. Of equal times, the lower number is first.
#[derive(Default)]
pub struct Schedule(BTreeSet<(u64, usize)>);

impl Schedule {
    pub fn insert(&mut self, at_ms: f64, number: usize) {
        self.0.insert((at_ms.to_bits(), number));
    }

    pub fn remove(&mut self, at_ms: f64, number: usize) {
        self.0.remove(&(at_ms.to_bits(), number));
    }

    pub fn next_ms(&self) -> Option<f64> {
        self.0.first().map(|&(bits, _)| f64::from_bits(bits))
    }

    pub fn peek(&self) -> Option<usize> {
        self.0.first().map(|&(_, number)| number)
    }

    pub fn pop(&mut self) -> Option<usize> {
        self.0.pop_first().map(|(_, number)| number)
    }

    /// The last time, over the number of entries.
    pub fn mean_gap_ms(&self) -> f64 {
        self.0.last().map_or(0.0, |&(bits, _)| f64::from_bits(bits) / self.0.len() as f64)
    }

    /// Gives each entry a new time, worked out from its old one.
    pub fn shift(&mut self, new_ms: impl Fn(f64) -> f64) {
        self.0 = self.0.iter().map(|&(bits, number)| (new_ms(f64::from_bits(bits)).to_bits(), number)).collect();
    }
}
