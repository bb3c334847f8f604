//! Names changes without a clock, and tells one that has been removed from one that has never been seen.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// How many processes that have made changes are remembered. Past this the oldest is forgotten. Its pushes that were
/// rolled back or dropped from the history could then come back from a state folder that has not been used since.
const MAX_WRITERS: usize = 4096;

/// Names a change. One that was made in knowledge of another sorts after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id {
    pub revision: u64,
    /// Chosen at random by each process.
    pub writer: u64,
}

impl Id {
    /// Stands for pushes that were replaced and are no longer kept.
    pub const FORGOTTEN: Self = Self { revision: 0, writer: 0 };
}

/// For each writer, the revision of the last of its changes that has been taken in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Seen(BTreeMap<u64, u64>);

impl Seen {
    /// 0 until anything has been changed.
    pub fn revision(&self) -> u64 {
        self.0.values().copied().max().unwrap_or(0)
    }

    pub fn has(&self, id: Id) -> bool {
        self.0.get(&id.writer).is_some_and(|revision| *revision >= id.revision)
    }

    pub fn add(&mut self, id: Id) {
        let known = self.0.entry(id.writer).or_default();
        *known = id.revision.max(*known);
    }

    pub fn merge(&self, other: &Self) -> Self {
        let mut merged = self.clone();
        for (&writer, &revision) in &other.0 {
            merged.add(Id { revision, writer });
        }
        merged
    }

    /// The writers of the changes that are still `kept` stay.
    pub fn forget_old_writers(&mut self, kept: impl Iterator<Item = Id>) {
        if self.0.len() <= MAX_WRITERS {
            return;
        }
        let needed: BTreeSet<_> = kept.map(|id| id.writer).collect();
        // The pushes of version 1 have revision 0, and can be met again for as long as the server has their record.
        let idle = self.0.iter().filter(|(writer, revision)| **revision > 0 && !needed.contains(writer));
        let mut idle: Vec<_> = idle.map(|(&writer, &revision)| Id { revision, writer }).collect();
        idle.sort_unstable();
        for id in &idle[..idle.len().saturating_sub(MAX_WRITERS)] {
            self.0.remove(&id.writer);
        }
    }
}
