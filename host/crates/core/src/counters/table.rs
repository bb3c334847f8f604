//! All counters, with this gateway's slices and those that it has heard of.

use std::collections::{BTreeSet, HashMap, VecDeque, hash_map};
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::feed::{Feed, Pending};
use super::{Counter, LONGEST_WINDOW, Slice, SliceKey};
use crate::types::{Budget, Clock, Millis, Share, Signal};

/// Past this many, a new counter reads as infinite. No tenant can take all of them.
pub const MAX_COUNTERS: usize = 250_000;
/// Replicas can fill their tables at the same time, and then hear of each other's.
const MAX_MERGED_COUNTERS: usize = 4 * MAX_COUNTERS;
/// So that no one call pays for all the slices that expire at the same moment.
const SWEPT_AT_ONCE: usize = 128;
const COPIED_AT_ONCE: usize = 1024;
/// An amount may be on its way to other replicas for the rest of its period, and for the next.
const PERIOD_MS: u64 = 20;

/// What a rule has read of a counter in one decision.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Recorded {
    pub name: String,
    pub window_ms: u64,
    /// None if there was no room for the counter.
    pub total: Option<f64>,
    /// Until it would have fallen far enough, if that was asked.
    pub wait_ms: Option<f64>,
}

pub struct Counters {
    clock: Clock,
    room: Arc<Budget>,
    table: Mutex<Table>,
    other_replicas: AtomicUsize,
    /// For a replay, which knows no keys.
    recorded: Vec<Recorded>,
}

#[derive(Default)]
struct Table {
    /// Tells this run of the gateway from all others.
    run: u64,
    by_id: HashMap<u128, Entry>,
    /// Every slice, the first to expire first.
    keys: BTreeSet<SliceKey>,
    feeds: Vec<Pending>,
}

struct Entry {
    /// In the order of their keys.
    slices: VecDeque<Slice>,
    recent: Recent,
    _room: Share,
}

/// What this gateway has added in one period, and in the period before.
#[derive(Clone, Copy, Default)]
struct Recent {
    period: u64,
    amount: f64,
    before: f64,
}

impl Recent {
    fn at(self, now_ms: u64) -> Self {
        let period = now_ms / PERIOD_MS;
        match period.saturating_sub(self.period) {
            0 => self,
            1 => Self { period, amount: 0.0, before: self.amount },
            _ => Self { period, ..Self::default() },
        }
    }
}

impl Entry {
    fn live(&self, now_ms: u64) -> impl Iterator<Item = &Slice> {
        self.slices.iter().skip_while(move |slice| slice.key.expires_ms <= now_ms)
    }

    fn total(&self, now_ms: u64) -> f64 {
        self.live(now_ms).fold(0.0, |total, slice| total + slice.amount())
    }

    fn position(&self, key: SliceKey) -> Result<usize, usize> {
        self.slices.binary_search_by_key(&key, |slice| slice.key)
    }
}

impl Table {
    fn sweep(&mut self, now_ms: u64) {
        for _ in 0..SWEPT_AT_ONCE {
            let Some(key) = self.keys.first().copied().filter(|key| key.expires_ms <= now_ms) else { return };
            self.keys.pop_first();
            for feed in &mut self.feeds {
                feed.changed.remove(&key);
            }
            if let Some(entry) = self.by_id.get_mut(&key.counter) {
                entry.slices.pop_front();
                if entry.slices.is_empty() {
                    self.by_id.remove(&key.counter);
                }
            }
        }
    }

    /// Makes the slice if it is new. None if its counter is new too, and gets no `room`.
    fn slice(&mut self, key: SliceKey, room: impl FnOnce() -> Option<Share>) -> Option<&mut Slice> {
        let entry = match self.by_id.entry(key.counter) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(new) => {
                new.insert(Entry { slices: VecDeque::with_capacity(1), recent: Recent::default(), _room: room()? })
            }
        };
        let at = match entry.position(key) {
            Ok(at) => at,
            Err(at) => {
                entry.slices.insert(at, Slice { key, added: 0.0, returned: 0.0 });
                self.keys.insert(key);
                at
            }
        };
        entry.slices.get_mut(at)
    }

    fn get(&self, key: SliceKey) -> Option<Slice> {
        let entry = self.by_id.get(&key.counter)?;
        entry.slices.get(entry.position(key).ok()?).copied()
    }

    fn note_change(&mut self, key: SliceKey, is_merged: bool) {
        for feed in self.feeds.iter_mut().filter(|feed| feed.includes_merged || !is_merged) {
            feed.changed.insert(key);
            feed.signal.wake();
        }
    }
}

impl Counters {
    pub fn new(clock: Clock) -> Arc<Self> {
        Self::recorded(clock, Vec::new())
    }

    /// For a replay: a counter that is among the `recorded` reads as it did in that decision.
    pub(crate) fn recorded(clock: Clock, recorded: Vec<Recorded>) -> Arc<Self> {
        Arc::new(Self {
            clock,
            room: Budget::new(MAX_COUNTERS),
            table: Mutex::default(),
            other_replicas: 0.into(),
            recorded,
        })
    }

    /// Call before anything is added. No other gateway, and no other run of this one, may have the same number.
    pub fn set_run(&self, run: u64) {
        self.table.lock().run = run;
    }

    pub(crate) fn set_other_replicas(&self, count: usize) {
        self.other_replicas.store(count, Relaxed);
    }

    pub fn count(&self) -> usize {
        self.room.used()
    }

    /// Locks the table, and then reads the Unix time.
    fn lock(&self) -> (MutexGuard<'_, Table>, u64) {
        (self.table.lock(), self.clock.unix_ms(self.clock.now()))
    }

    fn as_recorded(&self, counter: &Counter) -> Option<&Recorded> {
        self.recorded.iter().find(|row| row.name == counter.name && row.window_ms == counter.window_ms)
    }

    /// A new counter reads as infinite if the tenant's `account` has no room for it, so that a limit is never passed
    /// uncounted.
    pub fn total(&self, counter: &Counter, account: Option<u64>) -> f64 {
        if let Some(recorded) = self.as_recorded(counter) {
            return recorded.total.unwrap_or(f64::INFINITY);
        }
        let (mut table, now_ms) = self.lock();
        if let Some(entry) = table.by_id.get(&counter.id) {
            return entry.total(now_ms);
        }
        table.sweep(now_ms);
        if self.room.has_room(account, 1) { 0.0 } else { f64::INFINITY }
    }

    /// Estimates what other replicas have added and not yet told, taking each to be adding as fast as this one.
    pub fn unheard(&self, counter: &Counter) -> f64 {
        let others = self.other_replicas.load(Relaxed);
        if others == 0 {
            return 0.0;
        }
        let (table, now_ms) = self.lock();
        let recent = table.by_id.get(&counter.id).map(|entry| entry.recent.at(now_ms)).unwrap_or_default();
        others as f64 * (recent.amount + recent.before)
    }

    /// The time until the total falls to `at_most` if no more is added, or the whole window if it never can.
    pub fn wait(&self, counter: &Counter, at_most: f64) -> Millis {
        if let Some(wait_ms) = self.as_recorded(counter).and_then(|recorded| recorded.wait_ms) {
            return Millis(wait_ms);
        }
        if at_most < 0.0 {
            return Millis(counter.window_ms as f64);
        }
        let (table, now_ms) = self.lock();
        let Some(entry) = table.by_id.get(&counter.id) else { return Millis::ZERO };
        let mut staying = 0.0;
        for slice in entry.slices.iter().rev() {
            staying += slice.amount();
            if staying > at_most {
                return Millis(slice.key.expires_ms.saturating_sub(now_ms).min(counter.window_ms) as f64);
            }
        }
        Millis::ZERO
    }

    /// Returns the total before, and the slice that has the amount. None if there is no room for the counter.
    pub(super) fn add(&self, counter: &Counter, amount: f64, account: Option<u64>) -> Option<(f64, SliceKey)> {
        let (mut table, now_ms) = self.lock();
        table.sweep(now_ms);
        let key = SliceKey { expires_ms: counter.expiry(now_ms), counter: counter.id, run: table.run };
        let before = table.by_id.get(&counter.id).map_or(0.0, |entry| entry.total(now_ms));
        table.slice(key, || self.room.take_for(account, 1))?.added += amount;
        let recent = &mut table.by_id.get_mut(&counter.id)?.recent;
        *recent = recent.at(now_ms);
        recent.amount += amount;
        table.note_change(key, false);
        Some((before, key))
    }

    /// Does nothing once the slice has been swept.
    pub(super) fn give_back(&self, key: SliceKey, amount: f64) {
        let mut table = self.table.lock();
        if table.keys.contains(&key)
            && let Some(slice) = table.slice(key, || None)
        {
            slice.returned += amount;
            table.note_change(key, false);
        }
    }

    /// Enters a slice from the disk or from another replica.
    pub fn merge(&self, heard: Slice) {
        let (mut table, now_ms) = self.lock();
        table.sweep(now_ms);
        // The other's clock may be ahead.
        if !(now_ms + 1..now_ms + 2 * LONGEST_WINDOW.0 as u64).contains(&heard.key.expires_ms) {
            return;
        }
        let room = || (self.room.used() < MAX_MERGED_COUNTERS).then(|| self.room.overdraw(1));
        if let Some(known) = table.slice(heard.key, room)
            && (heard.added > known.added || heard.returned > known.returned)
        {
            known.added = known.added.max(heard.added);
            known.returned = known.returned.max(heard.returned);
            table.note_change(heard.key, true);
        }
    }

    /// The slices that have not expired. They are copied a few at a time, so that no request waits for all.
    pub fn slices(&self) -> impl Iterator<Item = Slice> {
        let now_ms = self.clock.unix_ms(self.clock.now());
        let mut last = SliceKey { expires_ms: now_ms, counter: u128::MAX, run: u64::MAX };
        let next_few = move || {
            let table = self.table.lock();
            let keys = table.keys.range((Bound::Excluded(last), Bound::Unbounded)).take(COPIED_AT_ONCE);
            let slices: Vec<_> = keys.filter_map(|key| table.get(*key)).collect();
            last = slices.last()?.key;
            Some(slices)
        };
        std::iter::from_fn(next_few).flatten()
    }

    /// Has every feed bring that slice again.
    pub fn repeat(&self, key: SliceKey) {
        let mut table = self.table.lock();
        if table.keys.contains(&key) {
            table.note_change(key, false);
        }
    }

    /// The changes from now on. `signal` is woken when there are any.
    pub fn feed(self: &Arc<Self>, signal: Arc<Signal>, includes_merged: bool) -> Feed {
        let mut table = self.table.lock();
        table.feeds.push(Pending { includes_merged, signal, changed: BTreeSet::new() });
        Feed { counters: self.clone(), number: table.feeds.len() - 1 }
    }

    pub(super) fn take_changed(&self, feed: usize, most: usize) -> Vec<Slice> {
        let mut table = self.table.lock();
        let Pending { changed, signal, .. } = &mut table.feeds[feed];
        let keys: Vec<_> = std::iter::from_fn(|| changed.pop_first()).take(most).collect();
        if !changed.is_empty() {
            signal.wake();
        }
        keys.into_iter().filter_map(|key| table.get(key)).collect()
    }
}
