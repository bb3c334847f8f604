//! What a filter is shown of the requests that wait for a cache, so that it need keep no copy of the queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;

use super::snapshot::Snapshot;
use crate::cluster::accounting::Column;
use crate::types::{Millis, Position};

pub struct WaiterView {
    pub tokens: f64,
    pub waited: Millis,
    /// Where there is most room for the waiter, once the older ones have theirs.
    pub worker: Position,
}

impl Snapshot {
    /// The waiters that could go to any of the candidates, and whose priority is not lower than this request's.
    pub fn waiters(&self) -> Vec<WaiterView> {
        let Some(waiters) = &self.waiters else { return Vec::new() };
        let capacity = self.column(Column::KvCapacity);
        let resident = self.column(Column::ResidentTokens);
        let mut room: Vec<_> = capacity.iter().zip(&*resident).map(|(all, used)| (all - used) as i64).collect();
        let positions: HashMap<_, _> = self.candidates.ids.iter().zip(0..).collect();
        // For each set of candidates, those that it shares with this request, by their room when they were last looked at.
        let mut roomiest: HashMap<u64, BinaryHeap<(i64, Reverse<usize>)>> = HashMap::default();

        let mut views = Vec::new();
        for waiter in waiters.iter().filter(|waiter| waiter.priority >= self.request.caller.priority) {
            let shared = roomiest.entry(waiter.choices).or_insert_with(|| {
                let shared = waiter.candidates.ids.iter().filter_map(|id| positions.get(id));
                shared.map(|&at: &usize| (room[at], Reverse(at))).collect()
            });
            while let Some(mut top) = shared.peek_mut() {
                let (known, Reverse(at)) = *top;
                if known != room[at] {
                    top.0 = room[at];
                    continue;
                }
                room[at] -= waiter.tokens as i64;
                let waited = self.now - waiter.since;
                views.push(WaiterView { tokens: waiter.tokens, waited, worker: Position(at as u32) });
                break;
            }
        }
        views
    }
}
