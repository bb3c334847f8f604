//! Events that wait to be sent to the other replicas.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::message::ReplicaEvent;
use crate::types::{Signal, Time};

/// Past this, the oldest event is dropped.
const MAX_WAITING_BYTES: usize = 8 << 20;
/// A message takes no more events once it has this much.
const MESSAGE_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Outbox {
    /// Woken when there may be something to tell.
    pub signal: Arc<Signal>,
    waiting: Mutex<Waiting>,
    dropped: AtomicU64,
}

#[derive(Default)]
struct Waiting {
    records: VecDeque<Vec<u8>>,
    bytes: usize,
    last_placement: Time,
}

impl Waiting {
    fn pop(&mut self) -> Option<Vec<u8>> {
        let record = self.records.pop_front()?;
        self.bytes -= record.len();
        Some(record)
    }
}

impl Outbox {
    pub fn tell(&self, event: &ReplicaEvent<'_>, now: Time) {
        let record = event.encode();
        let mut waiting = self.waiting.lock();
        if matches!(event, ReplicaEvent::Placed { .. }) {
            waiting.last_placement = now;
        }
        waiting.bytes += record.len();
        waiting.records.push_back(record);
        while waiting.bytes > MAX_WAITING_BYTES && waiting.pop().is_some() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
        drop(waiting);
        self.signal.wake();
    }

    /// Appends events to a message, and says whether more are waiting.
    pub fn fill(&self, message: &mut Vec<u8>) -> bool {
        let start = message.len();
        let mut waiting = self.waiting.lock();
        while message.len() - start < MESSAGE_BYTES
            && let Some(record) = waiting.pop()
        {
            message.extend(record);
        }
        !waiting.records.is_empty()
    }

    pub fn last_placement(&self) -> Time {
        self.waiting.lock().last_placement
    }

    /// How many events were dropped since the last call.
    pub fn take_dropped(&self) -> u64 {
        self.dropped.swap(0, Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_that_cannot_be_sent_stay_within_the_limit() {
        let outbox = Outbox::default();
        let event = ReplicaEvent::Placed { worker: 0, uncached: 0, session: None, hashes: vec![7; 65_536].into() };
        (0..20).for_each(|_| outbox.tell(&event, Time::START));
        assert!(outbox.waiting.lock().bytes <= MAX_WAITING_BYTES && outbox.take_dropped() == 5);
    }
}
