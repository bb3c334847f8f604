//! The slices that have changed since a reader last took them, for the disk, the other replicas or their server.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Counters, Slice, SliceKey};
use crate::types::Signal;

pub(super) struct Pending {
    /// The feed also brings the slices that were merged in, and not only this gateway's own.
    pub includes_merged: bool,
    pub signal: Arc<Signal>,
    /// Never has more keys than the table has slices.
    pub changed: BTreeSet<SliceKey>,
}

pub struct Feed {
    pub(super) counters: Arc<Counters>,
    pub(super) number: usize,
}

impl Feed {
    /// If there are more than `most`, the signal is woken again.
    pub fn take(&self, most: usize) -> Vec<Slice> {
        self.counters.take_changed(self.number, most)
    }
}
