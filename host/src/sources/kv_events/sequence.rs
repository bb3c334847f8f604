//! Tells from a batch's number whether it is the next, a repeat, past a gap, or from a restarted engine.

use std::collections::VecDeque;

use xxhash_rust::xxh3::xxh3_64;

/// Batches that are known by their content, which has a timestamp and so differs after a restart.
const REMEMBERED: usize = 256;

#[derive(Debug, PartialEq)]
pub enum Place {
    Next,
    Repeat,
    /// Its number has been used, by another batch.
    Restart,
    /// Its number was used too long ago to say by which batch.
    Old,
    Gap,
}

#[derive(Default)]
pub struct Sequence {
    pub next: u64,
    /// Of the batches just before `next`, newest first.
    digests: VecDeque<u64>,
}

impl Sequence {
    pub fn place(&self, number: u64, payload: &[u8]) -> Place {
        let Some(age) = self.next.checked_sub(number) else { return Place::Gap };
        match age.checked_sub(1).map(|back| self.digests.get(back as usize)) {
            None => Place::Next,
            Some(Some(&digest)) if digest == xxh3_64(payload) => Place::Repeat,
            Some(Some(_)) => Place::Restart,
            Some(None) => Place::Old,
        }
    }

    pub fn take(&mut self, number: u64, payload: &[u8]) {
        self.digests.truncate(if number == self.next { REMEMBERED - 1 } else { 0 });
        self.digests.push_front(xxh3_64(payload));
        self.next = number.saturating_add(1);
    }
}
