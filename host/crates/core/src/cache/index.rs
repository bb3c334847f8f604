//! The prefix index: which workers were sent which prompt prefixes, as hashes only.
//!
//! A prompt's first hash chooses one of many shards, each a [`Tree`] with a lock of its own. That hash covers the model
//! and the cache group, so models, tenants and unrelated prompts are looked up and entered side by side. The shards share
//! one budget, and the least recently used run of any shard goes first.

mod horizons;
#[cfg(test)]
mod tests;
mod tree;

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use self::horizons::Horizons;
use self::tree::{Holder, Step, Stretch, Stretches, Tree};
use super::horizon::{Horizon, Stamp};
use crate::types::{BySlot, Slot, Tokens};

const SHARDS: usize = 64;
/// An insertion adds at most two runs. Dropping up to this many forgotten ones shrinks the index to what is in use.
const CLEANED_PER_INSERTION: usize = 4;
/// Less than this is within the error of turning text into tokens, and teaches nothing.
const LEAST_TELLING_TOKENS: f64 = 256.0;
/// Retracted prompts that are remembered, for those that were sent after them and may be retracted too.
const MAX_RETRACTED: NonZeroUsize = NonZeroUsize::new(4096).expect("it is above zero");

/// The oldest part of a prompt that its worker had been sent before. The reply's usage says whether
/// it was still cached, and so how far back that worker's cache reaches.
#[derive(Clone, Copy, Debug, Default)]
struct Guess {
    /// Where the part starts and ends, as shares of the prompt.
    from: f64,
    to: f64,
    age: f64,
}

impl Guess {
    /// `before` is the worker's horizon without this prompt.
    fn of(stretches: &[Stretch], before: &Horizon) -> Self {
        let blocks = stretches.last().map_or(0, |last| last.end);
        let share = |depth: u32| f64::from(depth) / f64::from(blocks);
        let mut guess = Self::default();
        let mut start = 0;
        for stretch in stretches {
            // A later prompt may have been entered first, and says nothing of what this one found.
            if let Some(stamp) = stretch.earlier.filter(|&stamp| stamp <= before.now && before.remembers(stamp)) {
                let age = before.age(stamp);
                let from = if age == guess.age { guess.from } else { share(start) };
                guess = Self { from, to: share(stretch.end), age };
            }
            start = stretch.end;
        }
        guess
    }
}

/// A prompt's place in the order of all that its worker has been sent.
#[derive(Clone, Copy)]
pub struct Stamped {
    slot: Slot,
    pub stamp: Stamp,
    before: Horizon,
}

/// What one prompt changed in the index.
pub struct Insertion {
    holder: Holder,
    /// The worker's stamp before this one.
    before: Stamp,
    guess: Guess,
    stretches: Stretches,
}

impl Insertion {
    /// The leading blocks that the worker had been sent before.
    pub fn kept_blocks(&self) -> u32 {
        self.stretches.iter().take_while(|stretch| stretch.earlier.is_some()).last().map_or(0, |last| last.end)
    }
}

/// The stamp that the worker had on that block before the prompt of these stretches.
fn earlier_stamp(stretches: &[Stretch], block: usize) -> Option<Stamp> {
    stretches.iter().find(|stretch| stretch.end as usize > block)?.earlier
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

/// The answer to a lookup. The next lookup reuses it, so that a large fleet costs no allocation.
#[derive(Default)]
pub struct Depths {
    /// The leading blocks that each worker is believed to have.
    pub blocks: BySlot<u32>,
    /// Where there are any, the stamp on the last of them.
    pub stamps: BySlot<Stamp>,
}

/// Locks are taken in the order of the fields.
pub struct PrefixIndex {
    shards: [Mutex<Tree>; SHARDS],
    retracted: Mutex<LruCache<(Slot, Stamp), Stretches>>,
    horizons: Horizons,
    /// Each shard's [`Tree::oldest_use`].
    oldest_uses: [AtomicU64; SHARDS],
    insertions: AtomicU64,
    initial_capacity: f64,
    bytes: AtomicUsize,
    budget: usize,
    /// The part of the budget that blocks known from KV events have.
    lent: AtomicUsize,
}

fn shard_of(first_hash: u64) -> usize {
    first_hash as usize % SHARDS
}

impl PrefixIndex {
    /// `capacity` is the tokens that a worker is taken to cache until its replies show otherwise.
    pub fn new(budget: usize, capacity: Tokens) -> Self {
        Self {
            shards: std::array::from_fn(|_| Mutex::default()),
            retracted: Mutex::new(LruCache::sparse(MAX_RETRACTED)),
            horizons: Horizons::default(),
            oldest_uses: std::array::from_fn(|_| AtomicU64::new(u64::MAX)),
            insertions: AtomicU64::new(0),
            initial_capacity: capacity.as_f64(),
            bytes: AtomicUsize::new(0),
            budget,
            lent: AtomicUsize::new(0),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn capacity(&self, slot: Slot) -> f64 {
        self.horizons.all()[slot].get().capacity
    }

    pub fn has_learned_capacity(&self, slot: Slot) -> bool {
        self.capacity(slot) != self.initial_capacity
    }

    /// Keeps this much of the budget free from now on.
    pub fn leave_room(&self, bytes: usize) {
        self.lent.store(bytes, Relaxed);
        self.evict();
    }

    /// Readies a slot for a worker of which nothing is known.
    pub fn reset(&self, slot: Slot) {
        self.horizons.add(slot);
        self.horizons.change(slot, |horizon| horizon.capacity = self.initial_capacity);
        self.forget(slot);
    }

    /// The worker's cache is empty.
    pub fn forget(&self, slot: Slot) {
        self.horizons.change(slot, Horizon::clear);
    }

    /// None for an empty prompt.
    fn tree_of(&self, hashes: &[u64]) -> Option<MutexGuard<'_, Tree>> {
        Some(self.shards[shard_of(*hashes.first()?)].lock())
    }

    pub fn lookup(&self, hashes: &[u64], depths: &mut Depths) {
        let tree = self.tree_of(hashes);
        let horizons = self.horizons.all();
        depths.blocks.clear();
        depths.blocks.resize(horizons.len(), 0);
        depths.stamps.resize(horizons.len(), Stamp::default());

        let Some(tree) = tree else { return };
        let path = tree.path(hashes);
        let Some((first, rest)) = path.split_first() else { return };
        for &Holder { slot, stamp } in &first.run.holders {
            let horizon = horizons[slot].get();
            if !horizon.believes(stamp) {
                continue;
            }
            let holds = |step: &Step<'_>| step.run.stamp(slot).is_some_and(|stamp| horizon.believes(stamp));
            // Most workers share only the system prompt, so the second run settles them.
            (depths.blocks[slot], depths.stamps[slot]) = if rest.first().is_some_and(holds) {
                let deepest = &path[rest.partition_point(holds)];
                (deepest.end as u32, deepest.run.stamp(slot).unwrap_or_default())
            } else {
                (first.end as u32, stamp)
            };
        }
    }

    /// None if no earlier prompt starts as this one does.
    pub fn fork(&self, hashes: &[u64]) -> Option<Fork> {
        let tree = self.tree_of(hashes)?;
        let last = tree.path(hashes).pop()?;
        Some(Fork { depth: last.end, branch_end: *last.run.hashes.last()? })
    }

    /// Counts a prompt that goes to a worker, which has to compute `new_tokens` of it. This takes no shard's lock.
    pub fn stamp(&self, slot: Slot, new_tokens: Tokens) -> Stamped {
        self.horizons.change(slot, |horizon| {
            let before = *horizon;
            horizon.now.0 += new_tokens.0.max(1);
            Stamped { slot, stamp: horizon.now, before }
        })
    }

    pub fn insert(&self, hashes: &[u64], Stamped { slot, stamp, before }: Stamped) -> Insertion {
        // One prompt may not push out everything else.
        let hashes = &hashes[..hashes.len().min(self.budget / 4 / size_of::<u64>())];
        let holder = Holder { slot, stamp };
        let mut stretches = Stretches::new();
        if let Some(&first) = hashes.first() {
            let shard = shard_of(first);
            let mut tree = self.shards[shard].lock();
            let bytes_before = tree.bytes;
            stretches = tree.insert(hashes, holder, self.insertions.fetch_add(1, Relaxed));
            self.note_change(shard, &tree, bytes_before);
        }
        self.evict();
        Insertion { holder, before: before.now, guess: Guess::of(&stretches, &before), stretches }
    }

    fn note_change(&self, shard: usize, tree: &Tree, bytes_before: usize) {
        // The sum wraps round to the right figure when the tree has shrunk.
        self.bytes.fetch_add(tree.bytes.wrapping_sub(bytes_before), Relaxed);
        self.oldest_uses[shard].store(tree.oldest_use(), Relaxed);
    }

    /// Drops the least recent runs while over budget, and then a few that no worker can still have.
    fn evict(&self) {
        let mut cleaned = 0;
        loop {
            let is_over_budget = self.bytes() + self.lent.load(Relaxed) > self.budget;
            if !is_over_budget && cleaned == CLEANED_PER_INSERTION {
                return;
            }
            let shard = (0..SHARDS).min_by_key(|&shard| self.oldest_uses[shard].load(Relaxed)).unwrap_or_default();
            // Cleaning is not worth a wait.
            let tree = if is_over_budget { Some(self.shards[shard].lock()) } else { self.shards[shard].try_lock() };
            let Some(mut tree) = tree else { return };
            let Some(oldest) = tree.oldest() else { return };
            if !is_over_budget {
                let horizons = self.horizons.all();
                if oldest.holders.iter().any(|holder| horizons[holder.slot].get().remembers(holder.stamp)) {
                    return;
                }
                cleaned += 1;
            }
            let bytes_before = tree.bytes;
            tree.drop_oldest();
            self.note_change(shard, &tree, bytes_before);
        }
    }

    /// Takes back a prompt that the worker refused or failed. What it held before, or was sent since, stays.
    pub fn retract(&self, hashes: &[u64], insertion: &Insertion) {
        let Holder { slot, stamp } = insertion.holder;
        let mut tree = self.tree_of(hashes);
        let mut retracted = self.retracted.lock();
        if let Some(tree) = &mut tree {
            let starts: SmallVec<[usize; 8]> = tree.path(hashes).iter().map(|step| step.start).collect();
            for start in starts {
                let mut earlier = earlier_stamp(&insertion.stretches, start);
                while let Some(stretches) = earlier.and_then(|stamp| retracted.peek(&(slot, stamp))) {
                    earlier = earlier_stamp(stretches, start);
                }
                tree.restamp(hashes[start], insertion.holder, earlier);
            }
        }
        self.horizons.change(slot, |horizon| {
            // The prompt's tokens have pushed nothing out of the cache, unless later stamps already count them.
            if horizon.now == stamp {
                horizon.now = Stamp(insertion.before.0 + 1);
            } else {
                retracted.put((slot, stamp), insertion.stretches.clone());
            }
        });
    }

    /// Takes back only a prompt's last run, which needs none of its hashes. Returns the run's key, if it was new there.
    pub fn retract_last_run(&self, insertion: &Insertion) -> Option<u64> {
        let (first, last) = (insertion.stretches.first()?, insertion.stretches.last()?);
        self.shards[shard_of(first.key)].lock().restamp(last.key, insertion.holder, last.earlier);
        last.earlier.is_none().then_some(last.key)
    }

    /// Takes back another replica's prompt, of which only the `kept` blocks are known to have been there before.
    /// `hashes` may also be just the key of its last run, which does not tell the shard.
    pub fn retract_tail(&self, hashes: &[u64], slot: Slot, kept: usize) {
        let shards = match *hashes {
            [] | [_] => &self.shards[..],
            [first, ..] => std::slice::from_ref(&self.shards[shard_of(first)]),
        };
        for shard in shards {
            let mut tree = shard.lock();
            let path = tree.path(hashes);
            let stamp = path.last().and_then(|last| last.run.stamp(slot));
            let starts: Vec<_> = path.into_iter().map(|step| step.start).filter(|&start| start >= kept).collect();
            let Some(stamp) = stamp else { continue };
            for start in starts {
                tree.restamp(hashes[start], Holder { slot, stamp }, None);
            }
        }
    }

    /// Learns from an engine's report of a prompt's cached tokens.
    pub fn confirm(&self, insertion: &Insertion, found: Found) {
        let guess = insertion.guess;
        let (from, to) = (guess.from * found.prompt, guess.to * found.prompt);
        if to - from < LEAST_TELLING_TOKENS {
            return;
        }
        self.horizons.change(insertion.holder.slot, |horizon| {
            if found.cached > from.midpoint(to) {
                horizon.learn_hit(guess.age);
            } else {
                // Requests in flight take their room whether or not their tokens were new.
                horizon.learn_miss(guess.age.max(found.beside));
                // What was wrongly believed cached has been computed again, and has pushed out as much.
                horizon.now.0 += (found.predicted - found.cached).max(0.0) as u64;
            }
        });
    }
}
