//! The two ways in which a worker is numbered.

use std::ops::{Deref, DerefMut, Index, IndexMut};

/// A small number that no other worker has while this one is referred to. The fleet's tables are indexed by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u32);

impl Slot {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A worker's place among the candidates of one decision, which is how a policy names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u32);

impl Position {
    /// The values of a column at these positions.
    pub fn pick(positions: &[Self], column: &[f64]) -> Vec<f64> {
        positions.iter().map(|position| column[position.index()]).collect()
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One value for each slot.
#[derive(Clone, Debug)]
pub struct BySlot<T>(Vec<T>);

impl<T> BySlot<T> {
    /// Makes sure that the slot has a value, and returns it.
    pub fn grow_to(&mut self, slot: Slot, fill: impl FnMut() -> T) -> &mut T {
        self.0.resize_with(self.0.len().max(slot.index() + 1), fill);
        &mut self.0[slot.index()]
    }

    pub fn get(&self, slot: Slot) -> Option<&T> {
        self.0.get(slot.index())
    }

    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        self.0.get_mut(slot.index())
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> + use<T> {
        (0..self.0.len() as u32).map(Slot)
    }
}

impl<T> Default for BySlot<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for BySlot<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for BySlot<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<T> Index<Slot> for BySlot<T> {
    type Output = T;

    fn index(&self, slot: Slot) -> &T {
        &self.0[slot.index()]
    }
}

impl<T> IndexMut<Slot> for BySlot<T> {
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.0[slot.index()]
    }
}
