//! Which workers hold the block that ends each marked prefix.

use std::collections::hash_map::Entry;

use super::chain::{ByHash, Prefix, scramble, trim};
use crate::types::Slot;

/// A table stops lookups while it doubles, so none may be large.
const SHARDS: usize = 1024;

#[derive(Clone, Copy)]
pub enum Change {
    Add(u64),
    Remove(u64),
}

enum Holders {
    One(u32),
    Many(Box<SlotList>),
}

struct SlotList {
    /// Sorted. A slot is here once for each of its blocks that has this mark.
    slots: Vec<u32>,
    signature: u64,
}

fn signature(slot: u32) -> u64 {
    scramble(u64::from(slot) + 1)
}

impl Holders {
    fn slots(&self) -> &[u32] {
        match self {
            Self::One(slot) => std::slice::from_ref(slot),
            Self::Many(list) => &list.slots,
        }
    }

    /// Equal for equal holders, which saves comparing them.
    fn signature(&self) -> u64 {
        match self {
            Self::One(slot) => signature(*slot),
            Self::Many(list) => list.signature,
        }
    }

    fn add(&mut self, slot: u32) {
        if let Self::One(first) = *self {
            *self = Self::Many(Box::new(SlotList { slots: vec![first], signature: signature(first) }));
        }
        if let Self::Many(list) = self {
            list.slots.insert(list.slots.partition_point(|&other| other < slot), slot);
            list.signature = list.signature.wrapping_add(signature(slot));
        }
    }

    /// Returns whether no holder is left.
    fn remove(&mut self, slot: u32) -> bool {
        let Ok(at) = self.slots().binary_search(&slot) else { return false };
        let Self::Many(list) = self else { return true };
        list.slots.remove(at);
        list.signature = list.signature.wrapping_sub(signature(slot));
        if let [last] = list.slots[..] {
            *self = Self::One(last);
        } else if list.slots.len() * 4 < list.slots.capacity() {
            list.slots.shrink_to_fit();
        }
        false
    }
}

pub struct Holdings {
    shards: Box<[ByHash<Holders>]>,
}

impl Default for Holdings {
    fn default() -> Self {
        Self { shards: (0..SHARDS).map(|_| ByHash::default()).collect() }
    }
}

fn shard(mark: u64) -> usize {
    (mark >> 32) as usize % SHARDS
}

impl Holdings {
    pub fn apply(&mut self, slot: Slot, changes: &[Change]) {
        for &change in changes {
            match change {
                Change::Add(mark) => match self.shards[shard(mark)].entry(mark) {
                    Entry::Occupied(mut holders) => holders.get_mut().add(slot.0),
                    Entry::Vacant(entry) => {
                        entry.insert(Holders::One(slot.0));
                    }
                },
                Change::Remove(mark) => {
                    let table = &mut self.shards[shard(mark)];
                    if let Entry::Occupied(mut holders) = table.entry(mark)
                        && holders.get_mut().remove(slot.0)
                    {
                        holders.remove();
                        trim(table);
                    }
                }
            }
        }
    }

    fn holders(&self, mark: u64) -> Option<&Holders> {
        self.shards[shard(mark)].get(&mark)
    }

    pub fn holds(&self, slot: Slot, mark: u64) -> bool {
        self.holders(mark).is_some_and(|holders| holders.slots().binary_search(&slot.0).is_ok())
    }

    /// Tells `found` of each slot that holds leading blocks of `step` tokens, and how many tokens they have.
    ///
    /// An engine can evict from the middle of a prefix, so every block is looked up. The workers are
    /// gone through only where the holders change. Returns the longest prefix that any of them holds.
    pub fn lookup(
        &self,
        mut prefix: Prefix,
        tokens: &[u32],
        step: usize,
        mut found: impl FnMut(Slot, usize),
    ) -> Prefix {
        // The slots that hold every block so far.
        let mut matching = Vec::new();
        let mut last_signature = None;
        for block in tokens.chunks_exact(step) {
            let longer = prefix.then(block);
            let Some(holders) = self.holders(longer.mark) else { break };
            let signature = holders.signature();
            match last_signature {
                None => matching.extend_from_slice(holders.slots()),
                Some(last) if last == signature => {}
                Some(_) => {
                    for slot in matching.extract_if(.., |slot| holders.slots().binary_search(slot).is_err()) {
                        found(Slot(slot), prefix.len);
                    }
                    if matching.is_empty() {
                        return prefix;
                    }
                }
            }
            last_signature = Some(signature);
            prefix = longer;
        }

        for slot in matching {
            found(Slot(slot), prefix.len);
        }
        prefix
    }
}
