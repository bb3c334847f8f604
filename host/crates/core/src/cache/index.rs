//! The prefix index: which workers were sent which prompt prefixes, as hashes only.
//!
//! It is a radix tree without pointers. A block's hash covers everything before it, so a run of blocks
//! is found by its first hash alone, and matched by binary search. A run lists the workers that hold
//! it, each with a [`Horizon`] stamp. A worker that holds a run also holds those before it, with stamps
//! at least as new, so its depth along a prompt is a binary search too.

#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;

use lru::LruCache;
use smallvec::{SmallVec, smallvec};

use super::horizon::{Horizon, Stamp};
use crate::types::{BySlot, Slot, Tokens};

/// A run's list node, table entry and allocator slack, with the table half empty.
const RUN_OVERHEAD_BYTES: usize = 160;
/// Less than this is within the error of turning text into tokens, and teaches nothing.
const LEAST_TELLING_TOKENS: f64 = 256.0;
/// Retracted prompts that are remembered, for those that were sent after them and may be retracted too.
const MAX_RETRACTED: NonZeroUsize = NonZeroUsize::new(4096).expect("it is above zero");

#[derive(Clone, Copy, Debug)]
struct Holder {
    slot: Slot,
    stamp: Stamp,
}

#[derive(Debug)]
struct Run {
    hashes: Box<[u64]>,
    /// Sorted by slot.
    holders: SmallVec<[Holder; 1]>,
}

impl Run {
    fn bytes(&self) -> usize {
        let spilled = if self.holders.spilled() { self.holders.capacity() * size_of::<Holder>() } else { 0 };
        // Allocators round sizes up by as much as an eighth.
        RUN_OVERHEAD_BYTES + (size_of_val(&*self.hashes) + spilled) * 9 / 8
    }

    fn position(&self, slot: Slot) -> Result<usize, usize> {
        match self.holders.get(slot.index()) {
            Some(holder) if holder.slot == slot => Ok(slot.index()),
            _ => self.holders.binary_search_by_key(&slot, |holder| holder.slot),
        }
    }

    fn stamp(&self, slot: Slot) -> Option<Stamp> {
        self.position(slot).ok().map(|at| self.holders[at].stamp)
    }

    /// How many leading blocks this run has in common with `hashes`, whose first it is known to share.
    fn shared_with(&self, hashes: &[u64]) -> usize {
        let (mut same, mut most) = (1, self.hashes.len().min(hashes.len()));
        let mut probe = most;
        while same < most {
            if self.hashes[probe - 1] == hashes[probe - 1] {
                same = probe
            } else {
                most = probe - 1
            }
            probe = (same + most).div_ceil(2);
        }
        same
    }
}

/// The oldest part of a prompt that its worker had been sent before. The reply's usage says whether
/// it was still cached, and so how far back that worker's cache reaches.
#[derive(Clone, Copy, Debug, Default)]
struct Guess {
    /// Where the part starts and ends, as shares of the prompt.
    from: f64,
    to: f64,
    age: f64,
}

/// For each stretch of a prompt, where it ends in blocks and the stamp that the worker had on it.
type Stamps = SmallVec<[(u32, Option<Stamp>); 3]>;

/// What one prompt changed in the index.
#[derive(Debug, Default)]
pub struct Insertion {
    pub stamp: Stamp,
    guess: Guess,
    before: Stamp,
    replaced: Stamps,
    /// The key of the prompt's last run, and the stamp that the worker had on that run before.
    last_run: Option<(u64, Option<Stamp>)>,
}

/// What became of a prompt, in tokens.
#[derive(Clone, Copy)]
pub struct Found {
    pub prompt: f64,
    /// What was believed cached, and what the engine says was.
    pub predicted: f64,
    pub cached: f64,
    /// The other requests that its worker had in flight when it was sent.
    pub beside: f64,
}

/// Where a prompt leaves all the earlier ones.
#[derive(Clone, Copy, Debug)]
pub struct Fork {
    /// The blocks before it; at least one.
    pub depth: usize,
    /// The last hash of the run that it leaves, which is the end of an earlier prompt or an earlier fork.
    pub branch_end: u64,
}

pub struct PrefixIndex {
    /// Using a prompt touches its runs from last to first, so the least recent run is always a leaf.
    runs: LruCache<u64, Run>,
    horizons: BySlot<Horizon>,
    retracted: LruCache<(Slot, Stamp), Stamps>,
    initial_capacity: f64,
    bytes: usize,
    budget: usize,
    /// The part of the budget that blocks known from KV events have.
    lent: usize,
}

impl Insertion {
    /// The leading blocks that the worker had been sent before.
    pub fn kept_blocks(&self) -> u32 {
        self.replaced.iter().take_while(|(_, earlier)| earlier.is_some()).last().map_or(0, |(end, _)| *end)
    }
}

impl PrefixIndex {
    /// `capacity` is the tokens that a worker is taken to cache until its replies show otherwise.
    pub fn new(budget: usize, capacity: Tokens) -> Self {
        let (runs, retracted) = (LruCache::unbounded(), LruCache::sparse(MAX_RETRACTED));
        Self {
            runs,
            retracted,
            horizons: BySlot::default(),
            initial_capacity: capacity.as_f64(),
            bytes: 0,
            budget,
            lent: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn capacity(&self, slot: Slot) -> f64 {
        self.horizons[slot].capacity
    }

    pub fn has_learned_capacity(&self, slot: Slot) -> bool {
        self.horizons[slot].capacity != self.initial_capacity
    }

    /// Keeps this much of the budget free from now on.
    pub fn leave_room(&mut self, bytes: usize) {
        self.lent = bytes;
        self.evict();
    }

    /// Readies a slot for a worker of which nothing is known.
    pub fn reset(&mut self, slot: Slot) {
        self.horizons.grow_to(slot, || Horizon::new(0.0)).capacity = self.initial_capacity;
        self.forget(slot);
    }

    /// The worker's cache is empty.
    pub fn forget(&mut self, slot: Slot) {
        self.horizons[slot].clear();
    }

    /// Sets `depths[slot]` to the number of leading blocks that each worker is believed to have.
    pub fn lookup(&self, hashes: &[u64], depths: &mut BySlot<u32>) {
        self.find(hashes, depths, |_, _| {});
    }

    /// Also sets `stamps[slot]`, where the depth is not zero, to the stamp on the last of those blocks.
    pub fn lookup_with_stamps(&self, hashes: &[u64], depths: &mut BySlot<u32>, stamps: &mut BySlot<Stamp>) {
        stamps.resize(self.horizons.len(), Stamp::default());
        self.find(hashes, depths, |slot, run| stamps[slot] = run.stamp(slot).unwrap_or_default());
    }

    fn find(&self, hashes: &[u64], depths: &mut BySlot<u32>, mut ends_in: impl FnMut(Slot, &Run)) {
        depths.clear();
        depths.resize(self.horizons.len(), 0);
        let mut path: SmallVec<[(&Run, usize); 16]> = SmallVec::new();
        let mut depth = 0;
        while let Some(run) = hashes.get(depth).and_then(|hash| self.runs.peek(hash)) {
            depth += run.shared_with(&hashes[depth..]);
            path.push((run, depth));
        }
        let Some(((first, _), rest)) = path.split_first() else { return };
        for &Holder { slot, stamp } in &first.holders {
            let horizon = &self.horizons[slot];
            let holds = |(run, _): &(&Run, usize)| run.stamp(slot).is_some_and(|stamp| horizon.believes(stamp));
            if horizon.believes(stamp) {
                // Most workers share only the system prompt, so the second run settles them.
                let deepest = if rest.first().is_some_and(holds) { rest.partition_point(holds) } else { 0 };
                depths[slot] = path[deepest].1 as u32;
                ends_in(slot, path[deepest].0);
            }
        }
    }

    /// Notes that a prompt went to a worker, which had to compute `new_tokens` of it.
    pub fn insert(&mut self, hashes: &[u64], slot: Slot, new_tokens: Tokens) -> Insertion {
        // One prompt may not push out everything else.
        let hashes = &hashes[..hashes.len().min(self.budget / 4 / size_of::<u64>())];
        let before = self.horizons[slot];
        self.horizons[slot].now.0 += new_tokens.0.max(1);
        let holder = Holder { slot, stamp: self.horizons[slot].now };

        let (mut guess, mut replaced) = (Guess::default(), Stamps::new());
        let mut path: SmallVec<[u64; 16]> = SmallVec::new();
        let mut depth = 0;
        while let Some(rest @ [key, ..]) = hashes.get(depth..) {
            path.push(*key);
            let Some((blocks, earlier)) = self.join(rest, holder) else {
                self.put(Run { hashes: rest.into(), holders: smallvec![holder] });
                break;
            };
            if let Some(stamp) = earlier.filter(|&stamp| before.remembers(stamp)) {
                let share = |blocks: usize| blocks as f64 / hashes.len() as f64;
                let age = before.age(stamp);
                let from = if age == guess.age { guess.from } else { share(depth) };
                guess = Guess { from, to: share(depth + blocks), age };
            }
            depth += blocks;
            replaced.push((depth as u32, earlier));
        }
        for key in path.iter().rev() {
            self.runs.promote(key);
        }
        self.evict();
        let was_there = replaced.last().filter(|_| replaced.len() == path.len()).and_then(|(_, earlier)| *earlier);
        let last_run = path.last().map(|key| (*key, was_there));
        Insertion { stamp: holder.stamp, guess, before: before.now, replaced, last_run }
    }

    /// Takes back a prompt that the worker refused or failed. What it held before, or was sent since, stays.
    pub fn retract(&mut self, hashes: &[u64], slot: Slot, insertion: &Insertion) {
        for (key, start) in self.path(hashes) {
            let stamp_on = |stamps: &Stamps| stamps.iter().find(|(end, _)| *end as usize > start).and_then(|it| it.1);
            let mut earlier = stamp_on(&insertion.replaced);
            while let Some(stamps) = earlier.and_then(|stamp| self.retracted.peek(&(slot, stamp))) {
                earlier = stamp_on(stamps);
            }
            self.restamp(key, Holder { slot, stamp: insertion.stamp }, earlier);
        }
        // Its tokens have pushed nothing out of the cache, unless later stamps already count them.
        if self.horizons[slot].now == insertion.stamp {
            self.horizons[slot].now = Stamp(insertion.before.0 + 1);
        } else {
            self.retracted.put((slot, insertion.stamp), insertion.replaced.clone());
        }
    }

    /// Takes back only a prompt's last run, which needs none of its hashes. Returns the run's key, if it was new there.
    pub fn retract_last_run(&mut self, slot: Slot, insertion: &Insertion) -> Option<u64> {
        let (key, earlier) = insertion.last_run?;
        self.restamp(key, Holder { slot, stamp: insertion.stamp }, earlier);
        earlier.is_none().then_some(key)
    }

    /// Takes back another replica's prompt, of which only the `kept` blocks are known to have been there before.
    pub fn retract_tail(&mut self, hashes: &[u64], slot: Slot, kept: usize) {
        let path = self.path(hashes);
        let Some(stamp) = path.last().and_then(|(key, _)| self.runs.peek(key)?.stamp(slot)) else { return };
        for (key, _) in path.into_iter().filter(|(_, start)| *start >= kept) {
            self.restamp(key, Holder { slot, stamp }, None);
        }
    }

    /// None if no earlier prompt starts as this one does.
    pub fn fork(&self, hashes: &[u64]) -> Option<Fork> {
        let (key, start) = *self.path(hashes).last()?;
        let run = self.runs.peek(&key)?;
        Some(Fork { depth: start + run.shared_with(&hashes[start..]), branch_end: *run.hashes.last()? })
    }

    /// The key of each run along a prompt, and the block at which it starts.
    fn path(&self, hashes: &[u64]) -> SmallVec<[(u64, usize); 16]> {
        let (mut path, mut depth) = (SmallVec::new(), 0);
        while let Some(run) = hashes.get(depth).and_then(|hash| self.runs.peek(hash)) {
            path.push((hashes[depth], depth));
            depth += run.shared_with(&hashes[depth..]);
        }
        path
    }

    /// If the run still has that holder's stamp, gives it the earlier one, or with none takes the holder out.
    fn restamp(&mut self, key: u64, holder: Holder, earlier: Option<Stamp>) {
        let Some(run) = self.runs.peek_mut(&key) else { return };
        match (run.position(holder.slot).ok().filter(|&at| run.holders[at].stamp == holder.stamp), earlier) {
            (Some(at), Some(earlier)) => run.holders[at].stamp = earlier,
            (Some(at), None) => _ = run.holders.remove(at),
            (None, _) => {}
        }
    }

    /// Adds the holder to the run that starts `hashes`, cut to the part that they share. Returns the
    /// length of that part and the holder's earlier stamp on it.
    fn join(&mut self, hashes: &[u64], holder: Holder) -> Option<(usize, Option<Stamp>)> {
        let run = self.runs.peek_mut(&hashes[0])?;
        let (bytes, shared) = (run.bytes(), run.shared_with(hashes));
        let tail = (shared < run.hashes.len()).then(|| {
            let tail = Run { hashes: run.hashes[shared..].into(), holders: run.holders.clone() };
            run.hashes = run.hashes[..shared].into();
            tail
        });
        let earlier = match run.position(holder.slot) {
            Ok(at) => Some(std::mem::replace(&mut run.holders[at], holder).stamp),
            Err(at) => {
                run.holders.insert(at, holder);
                None
            }
        };
        self.bytes = self.bytes + run.bytes() - bytes;
        if let Some(tail) = tail {
            self.put(tail);
        }
        Some((shared, earlier))
    }

    fn put(&mut self, run: Run) {
        self.bytes += run.bytes();
        if let Some(replaced) = self.runs.put(run.hashes[0], run) {
            self.bytes -= replaced.bytes();
        }
    }

    /// Drops the least recent runs while over budget, and a few that no worker can still have. An
    /// insert adds at most two, so the index shrinks to what is in use.
    fn evict(&mut self) {
        let mut spare = 4;
        while let Some((_, run)) = self.runs.peek_lru() {
            if self.bytes + self.lent <= self.budget {
                if spare == 0 || run.holders.iter().any(|holder| self.horizons[holder.slot].remembers(holder.stamp)) {
                    break;
                }
                spare -= 1;
            }
            self.bytes -= run.bytes();
            self.runs.pop_lru();
        }
    }

    /// Learns from an engine's report of a prompt's cached tokens.
    pub fn confirm(&mut self, slot: Slot, insertion: &Insertion, found: Found) {
        let (guess, horizon) = (insertion.guess, &mut self.horizons[slot]);
        let (from, to) = (guess.from * found.prompt, guess.to * found.prompt);
        if to - from < LEAST_TELLING_TOKENS {
            return;
        }
        if found.cached > from.midpoint(to) {
            horizon.learn_hit(guess.age);
        } else {
            // Requests in flight take their room whether or not their tokens were new.
            horizon.learn_miss(guess.age.max(found.beside));
            // What was wrongly believed cached has been computed again, and has pushed out as much.
            horizon.now.0 += (found.predicted - found.cached).max(0.0) as u64;
        }
    }
}
