//! One shard of the prefix index: a radix tree without pointers.
//!
//! A block's hash covers everything before it, so a run of blocks is found by its first hash alone, and matched by
//! binary search. A run lists the workers that hold it, each with a stamp. A worker that holds a run also holds those
//! before it, with stamps at least as new, so its depth along a prompt is a binary search too.

use lru::LruCache;
use smallvec::{SmallVec, smallvec};

use crate::cache::horizon::Stamp;
use crate::types::Slot;

/// A run's list node, table entry and allocator slack, with the table half empty.
const RUN_OVERHEAD_BYTES: usize = 160;

#[derive(Clone, Copy, Debug)]
pub struct Holder {
    pub slot: Slot,
    pub stamp: Stamp,
}

#[derive(Debug)]
pub struct Run {
    pub hashes: Box<[u64]>,
    /// Sorted by slot.
    pub holders: SmallVec<[Holder; 1]>,
    /// The number of the insertion that last used it.
    used: u64,
}

impl Run {
    pub fn bytes(&self) -> usize {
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

    pub fn stamp(&self, slot: Slot) -> Option<Stamp> {
        self.position(slot).ok().map(|at| self.holders[at].stamp)
    }

    /// How many leading blocks this run has in common with `hashes`, whose first it is known to share.
    pub fn shared_with(&self, hashes: &[u64]) -> usize {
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

/// A run on a prompt's way, with the blocks of the prompt that it matches.
pub struct Step<'t> {
    pub run: &'t Run,
    pub start: usize,
    pub end: usize,
}

/// A run that a prompt has been entered in.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub key: u64,
    /// Where the run ends in the prompt, in blocks.
    pub end: u32,
    /// The stamp that the worker had on the run before.
    pub earlier: Option<Stamp>,
}

pub type Stretches = SmallVec<[Stretch; 2]>;

pub struct Tree {
    /// Using a prompt touches its runs from last to first, so the least recent run is always a leaf.
    pub runs: LruCache<u64, Run>,
    pub bytes: usize,
}

impl Default for Tree {
    fn default() -> Self {
        Self { runs: LruCache::unbounded(), bytes: 0 }
    }
}

impl Tree {
    pub fn path(&self, hashes: &[u64]) -> SmallVec<[Step<'_>; 8]> {
        let mut path = SmallVec::new();
        let mut start = 0;
        while let Some(run) = hashes.get(start).and_then(|hash| self.runs.peek(hash)) {
            let end = start + run.shared_with(&hashes[start..]);
            path.push(Step { run, start, end });
            start = end;
        }
        path
    }

    /// Makes the worker a holder of the whole prompt. `number` counts the insertions into all shards.
    pub fn insert(&mut self, hashes: &[u64], holder: Holder, number: u64) -> Stretches {
        let mut stretches = Stretches::new();
        let mut depth = 0;
        while let Some(rest @ [key, ..]) = hashes.get(depth..) {
            let (blocks, earlier) = self.join(rest, holder, number).unwrap_or_else(|| {
                self.put(Run { hashes: rest.into(), holders: smallvec![holder], used: number });
                (rest.len(), None)
            });
            depth += blocks;
            stretches.push(Stretch { key: *key, end: depth as u32, earlier });
        }
        for stretch in stretches.iter().rev() {
            self.runs.promote(&stretch.key);
        }
        stretches
    }

    /// Adds the holder to the run that starts `hashes`, cut to the part that they share. Returns the
    /// length of that part and the holder's earlier stamp on it.
    fn join(&mut self, hashes: &[u64], holder: Holder, number: u64) -> Option<(usize, Option<Stamp>)> {
        let run = self.runs.peek_mut(&hashes[0])?;
        let bytes_before = run.bytes();
        let shared = run.shared_with(hashes);
        run.used = number;

        let mut tail = None;
        if shared < run.hashes.len() {
            tail = Some(Run { hashes: run.hashes[shared..].into(), holders: run.holders.clone(), used: number });
            run.hashes = run.hashes[..shared].into();
        }
        let earlier = match run.position(holder.slot) {
            Ok(at) => {
                let earlier = run.holders[at].stamp;
                // Two threads may enter their prompts in the other order than they were stamped.
                run.holders[at].stamp = earlier.max(holder.stamp);
                Some(earlier)
            }
            Err(at) => {
                run.holders.insert(at, holder);
                None
            }
        };
        self.bytes = self.bytes + run.bytes() - bytes_before;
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

    /// If the run still has that holder's stamp, gives it the earlier one, or with none takes the holder out.
    pub fn restamp(&mut self, key: u64, holder: Holder, earlier: Option<Stamp>) {
        let Some(run) = self.runs.peek_mut(&key) else { return };
        let Some(at) = run.position(holder.slot).ok().filter(|&at| run.holders[at].stamp == holder.stamp) else {
            return;
        };
        match earlier {
            Some(earlier) => run.holders[at].stamp = earlier,
            None => {
                run.holders.remove(at);
            }
        }
    }

    pub fn oldest(&self) -> Option<&Run> {
        self.runs.peek_lru().map(|(_, run)| run)
    }

    /// The number of the insertion that last used the oldest run, or the highest number if the tree is empty.
    pub fn oldest_use(&self) -> u64 {
        self.oldest().map_or(u64::MAX, |run| run.used)
    }

    pub fn drop_oldest(&mut self) {
        if let Some((_, run)) = self.runs.pop_lru() {
            self.bytes -= run.bytes();
        }
    }
}
