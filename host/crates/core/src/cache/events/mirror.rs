//! One rank's blocks under the engine's own hashes, by which its events name parents and evictions.

use std::collections::hash_map::Entry;

use pointsman_protocol::kv_events::{Event, Stored};
use smallvec::SmallVec;

use super::chain::{ByHash, ENTRY_BYTES, Prefix, scramble, trim};
use super::holdings::Change;

/// Smaller blocks are marked only every so many tokens, or a lookup would take a step for each token.
const LEAST_STEP: usize = 16;
/// Cache groups and tiers can differ in block size. The largest are kept.
const MAX_STEPS: usize = 4;
/// Pairs of medium and group that are counted apart. Any more share the last count.
const MAX_PLACES: usize = 8;
const MAX_COPIES: u32 = 0xf;
/// Up to this many evictions prove nothing about a cache, however few blocks of it we know.
const LEAST_TURNOVER: usize = 1024;
/// The bit of [`Block::end`] that says that the block's mark is in the holdings.
const MARKED: u32 = 1 << 31;

/// The distances in tokens between a rank's marks, largest first.
pub type Steps = SmallVec<[usize; MAX_STEPS]>;

#[derive(Clone, Copy)]
struct Block {
    mark: u64,
    end: u32,
    /// Four bits for each place. vLLM can have the same block twice, and evicts each by itself.
    copies: u32,
}

impl Block {
    fn prefix(self) -> Prefix {
        Prefix { mark: self.mark, len: (self.end & !MARKED) as usize }
    }

    fn marked(self) -> Option<u64> {
        (self.end & MARKED != 0).then_some(self.mark)
    }

    /// The number of copies in the place whose count is at `shift`.
    fn copies_at(self, shift: usize) -> u32 {
        self.copies >> shift & MAX_COPIES
    }

    fn bytes(self) -> usize {
        ENTRY_BYTES * (1 + usize::from(self.marked().is_some()))
    }
}

/// What events have done to a mirror.
#[derive(Default)]
pub struct Update {
    pub changes: Vec<Change>,
    pub cleared: bool,
    /// Blocks that were left out because their parent is unknown.
    pub orphans: u64,
    /// Blocks that were left out for want of memory.
    pub refused: u64,
}

#[derive(Default)]
pub struct Mirror {
    blocks: ByHash<Block>,
    places: SmallVec<[u64; MAX_PLACES]>,
    pub steps: Steps,
    /// The mirror's own memory, and that of its marks in the holdings.
    pub bytes: usize,
    /// The engine has no block that the mirror lacks.
    pub complete: bool,
    /// Blocks evicted since the last sign of one that the mirror lacks.
    turnover: usize,
}

impl Mirror {
    /// The mirror grows to at most `max_bytes`.
    pub fn apply(&mut self, events: &[Event<'_>], max_bytes: usize) -> Update {
        let mut update = Update::default();
        for event in events {
            match event {
                Event::Stored(stored) => self.store(stored, max_bytes, &mut update),
                Event::Removed { hashes, place } => self.remove(hashes, *place, &mut update),
                Event::Cleared => self.clear(&mut update),
            }
        }
        trim(&mut self.blocks);
        update
    }

    /// Something has happened in the engine that the mirror does not show.
    pub fn fall_behind(&mut self) {
        self.complete = false;
        self.turnover = 0;
    }

    fn clear(&mut self, update: &mut Update) {
        update.changes.extend(self.blocks.values().filter_map(|block| block.marked()).map(Change::Remove));
        *self = Self { steps: std::mem::take(&mut self.steps), complete: true, ..Self::default() };
        update.cleared = true;
    }

    /// Where a place's count is in [`Block::copies`].
    fn shift(&mut self, place: u64) -> usize {
        if !self.places.contains(&place) && self.places.len() < MAX_PLACES {
            self.places.push(place);
        }
        4 * self.places.iter().position(|&known| known == place).unwrap_or(MAX_PLACES - 1)
    }

    fn store(&mut self, stored: &Stored<'_>, max_bytes: usize, update: &mut Update) {
        let shift = self.shift(stored.place);
        let size = stored.block_size;
        // Unless the tokens fill the blocks exactly, there is no telling which are whose. Such an event only adds
        // copies of known blocks.
        let has_tokens =
            !stored.tokens.is_empty() && stored.hashes.len().checked_mul(size) == Some(stored.tokens.len());
        let step = LEAST_STEP.next_multiple_of(size.max(1));
        if has_tokens && !self.steps.contains(&step) {
            self.steps.insert(self.steps.partition_point(|&other| other > step), step);
            self.steps.truncate(MAX_STEPS);
        }

        let mut before = match stored.parent {
            None => Some(Prefix::root(stored.adapter, stored.salt)),
            Some(parent) => self.blocks.get(&parent).map(|block| block.prefix()),
        };
        // With `kv_cache_report_mode: "full"`, vLLM announces a request's cache hit again, from its first block on.
        // It would not compute a copy of blocks that it can hit.
        let is_held = |hash| self.blocks.get(hash).is_some_and(|block| block.copies_at(shift) > 0);
        let is_repeat = stored.parent.is_none() && stored.hashes.first().is_some_and(is_held);
        let max_copies = if is_repeat { 1 } else { MAX_COPIES };
        let left_out_before = update.orphans + update.refused;

        for (at, &hash) in stored.hashes.iter().enumerate() {
            let mut prefix = match before {
                Some(before) if has_tokens => Some(before.then(&stored.tokens[at * size..][..size])),
                _ => None,
            };
            if at >= stored.plain
                && let Some(prefix) = &mut prefix
            {
                prefix.mark = scramble(!prefix.mark ^ hash);
            }

            match (self.blocks.get_mut(&hash), prefix) {
                (Some(block), _) => {
                    if block.copies_at(shift) < max_copies {
                        block.copies += 1 << shift;
                    }
                    // Some versions of SGLang give equal tokens one hash under every salt. The latest counts.
                    if let Some(Prefix { mark, .. }) = prefix
                        && mark != block.mark
                    {
                        if let Some(old) = block.marked() {
                            update.changes.extend([Change::Remove(old), Change::Add(mark)]);
                        }
                        block.mark = mark;
                    }
                    prefix = Some(block.prefix());
                }
                (None, Some(Prefix { mark, len })) => {
                    let marked = if size >= LEAST_STEP || len.is_multiple_of(step) { MARKED } else { 0 };
                    let block = Block { mark, end: len as u32 & !MARKED | marked, copies: 1 << shift };
                    if self.bytes + block.bytes() <= max_bytes {
                        self.bytes += block.bytes();
                        self.blocks.insert(hash, block);
                        update.changes.extend(block.marked().map(Change::Add));
                    } else {
                        update.refused += 1;
                    }
                }
                (None, None) => update.orphans += u64::from(has_tokens),
            }
            before = prefix;
        }
        if update.orphans + update.refused > left_out_before {
            self.fall_behind();
        }
    }

    fn remove(&mut self, hashes: &[u64], place: u64, update: &mut Update) {
        let shift = self.shift(place);
        for &hash in hashes {
            let Entry::Occupied(mut entry) = self.blocks.entry(hash) else {
                self.turnover = 0;
                continue;
            };
            let block = entry.get_mut();
            if block.copies_at(shift) > 0 {
                block.copies -= 1 << shift;
            }
            if block.copies == 0 {
                self.bytes -= block.bytes();
                update.changes.extend(entry.remove().marked().map(Change::Remove));
                self.turnover += 1;
            }
        }
        // The whole cache has been replaced, and nothing unknown was evicted or built upon.
        self.complete |= self.turnover > self.blocks.len().max(LEAST_TURNOVER);
    }
}
