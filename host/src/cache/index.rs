//! The prefix index: which workers were sent which prompt prefixes, as hashes only.
//!
//! It is a radix tree without pointers. A block's hash covers everything before it, so a run of blocks
//! is found by its first hash alone, and matched by binary search. A run lists the workers that hold
//! it, each with a [`Horizon`] stamp. A worker that holds a run also holds those before it, with stamps
//! at least as new, so its depth along a prompt is a binary search too.

#[cfg(test)]
mod tests;

use lru::LruCache;
use smallvec::{SmallVec, smallvec};

use super::horizon::Horizon;

/// A run's list node, table entry and allocator slack, with the table half empty.
const RUN_OVERHEAD_BYTES: usize = 160;
/// Less than this is within the error of turning text into tokens, and teaches nothing.
const LEAST_TELLING_TOKENS: f64 = 256.0;

#[derive(Clone, Copy, Debug)]
struct Holder {
    slot: usize,
    stamp: f64,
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

    fn position(&self, slot: usize) -> Result<usize, usize> {
        match self.holders.get(slot) {
            Some(holder) if holder.slot == slot => Ok(slot),
            _ => self.holders.binary_search_by_key(&slot, |holder| holder.slot),
        }
    }

    fn stamp(&self, slot: usize) -> Option<f64> {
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
pub struct Guess {
    /// Where the part starts and ends, as shares of the prompt.
    from: f64,
    to: f64,
    age: f64,
}

pub struct PrefixIndex {
    /// Using a prompt touches its runs from last to first, so the least recent run is always a leaf.
    runs: LruCache<u64, Run>,
    horizons: Vec<Horizon>,
    initial_capacity: f64,
    bytes: usize,
    budget: usize,
    /// The part of the budget that blocks known from KV events have.
    lent: usize,
}

impl PrefixIndex {
    /// `capacity` is the tokens that a worker is taken to cache until its replies show otherwise.
    pub fn new(budget: usize, capacity: f64) -> Self {
        let runs = LruCache::unbounded();
        Self { runs, horizons: Vec::new(), initial_capacity: capacity, bytes: 0, budget, lent: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn capacity(&self, slot: usize) -> f64 {
        self.horizons[slot].capacity
    }

    /// The stamp on the prompt that the worker was sent last.
    pub fn stamp(&self, slot: usize) -> f64 {
        self.horizons[slot].now
    }

    /// Keeps this much of the budget free from now on.
    pub fn leave_room(&mut self, bytes: usize) {
        self.lent = bytes;
        self.evict();
    }

    /// Readies a slot for a worker of which nothing is known.
    pub fn reset(&mut self, slot: usize) {
        self.horizons.resize(self.horizons.len().max(slot + 1), Horizon::new(self.initial_capacity));
        self.horizons[slot].capacity = self.initial_capacity;
        self.forget(slot);
    }

    /// The worker's cache is empty.
    pub fn forget(&mut self, slot: usize) {
        self.horizons[slot].clear();
    }

    /// Sets `depths[slot]` to the number of leading blocks that each worker is believed to have.
    pub fn lookup(&self, hashes: &[u64], depths: &mut Vec<u32>) {
        self.find(hashes, depths, |_, _| {});
    }

    /// Also sets `stamps[slot]`, where the depth is not zero, to the stamp on the last of those blocks.
    pub fn lookup_with_stamps(&self, hashes: &[u64], depths: &mut Vec<u32>, stamps: &mut Vec<f64>) {
        stamps.resize(self.horizons.len(), 0.0);
        self.find(hashes, depths, |slot, run| stamps[slot] = run.stamp(slot).unwrap_or_default());
    }

    fn find(&self, hashes: &[u64], depths: &mut Vec<u32>, mut ends_in: impl FnMut(usize, &Run)) {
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
    pub fn insert(&mut self, hashes: &[u64], slot: usize, new_tokens: f64) -> Guess {
        // One prompt may not push out everything else.
        let hashes = &hashes[..hashes.len().min(self.budget / 4 / size_of::<u64>())];
        let before = self.horizons[slot];
        self.horizons[slot].now += new_tokens;
        let holder = Holder { slot, stamp: self.horizons[slot].now };

        let mut guess = Guess::default();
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
                let age = before.now - stamp;
                let from = if age == guess.age { guess.from } else { share(depth) };
                guess = Guess { from, to: share(depth + blocks), age };
            }
            depth += blocks;
        }
        for key in path.iter().rev() {
            self.runs.promote(key);
        }
        self.evict();
        guess
    }

    /// Adds the holder to the run that starts `hashes`, cut to the part that they share. Returns the
    /// length of that part and the holder's earlier stamp on it.
    fn join(&mut self, hashes: &[u64], holder: Holder) -> Option<(usize, Option<f64>)> {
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

    /// Learns from the engine's report that it had `cached` of the prompt's `prompt` tokens.
    pub fn confirm(&mut self, slot: usize, guess: Guess, prompt: f64, cached: f64) {
        let (from, to) = (guess.from * prompt, guess.to * prompt);
        if to - from >= LEAST_TELLING_TOKENS {
            self.horizons[slot].learn(guess.age, cached > from.midpoint(to));
        }
    }
}
