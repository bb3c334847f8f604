//! Tells from a batch's number whether it is the next, a repeat, past a gap, or from a restarted engine.

use std::collections::VecDeque;

use xxhash_rust::xxh3::xxh3_64;

/// How many recent batches are known by their content, which has a timestamp and so differs after a restart.
const REMEMBERED: usize = 256;

#[derive(Debug, PartialEq)]
pub enum Order {
    Next,
    Repeat,
    /// The batch's number has been used, by another batch.
    Restart,
    /// The batch's number was used too long ago to say by which batch.
    Old,
    Gap,
}

#[derive(Default)]
pub struct Sequence {
    pub next: u64,
    /// The digests of the batches just before `next`, newest first.
    digests: VecDeque<u64>,
}

impl Sequence {
    pub fn classify(&self, number: u64, payload: &[u8]) -> Order {
        if number > self.next {
            return Order::Gap;
        }
        if number == self.next {
            return Order::Next;
        }
        match self.digests.get((self.next - number - 1) as usize) {
            Some(&digest) if digest == xxh3_64(payload) => Order::Repeat,
            Some(_) => Order::Restart,
            None => Order::Old,
        }
    }

    pub fn take(&mut self, number: u64, payload: &[u8]) {
        self.digests.truncate(if number == self.next { REMEMBERED - 1 } else { 0 });
        self.digests.push_front(xxh3_64(payload));
        self.next = number.saturating_add(1);
    }
}
