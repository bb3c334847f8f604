//! Every worker's [`Horizon`], kept so that reading one never waits for a change to another.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::cache::horizon::{Horizon, Stamp};
use crate::types::{BySlot, Slot};

/// A reader may see a change half made. That misjudges one lookup, as it would have a moment earlier.
#[derive(Default)]
pub struct SharedHorizon {
    now: AtomicU64,
    floor: AtomicU64,
    capacity_bits: AtomicU64,
}

impl SharedHorizon {
    pub fn get(&self) -> Horizon {
        Horizon {
            now: Stamp(self.now.load(Relaxed)),
            floor: Stamp(self.floor.load(Relaxed)),
            capacity: f64::from_bits(self.capacity_bits.load(Relaxed)),
        }
    }

    fn set(&self, horizon: Horizon) {
        self.now.store(horizon.now.0, Relaxed);
        self.floor.store(horizon.floor.0, Relaxed);
        self.capacity_bits.store(horizon.capacity.to_bits(), Relaxed);
    }
}

#[derive(Default)]
pub struct Horizons {
    /// Locked for writing only to add a slot.
    by_slot: RwLock<BySlot<SharedHorizon>>,
    changing: Mutex<()>,
}

impl Horizons {
    pub fn all(&self) -> RwLockReadGuard<'_, BySlot<SharedHorizon>> {
        self.by_slot.read()
    }

    pub fn add(&self, slot: Slot) {
        self.by_slot.write().grow_to(slot, SharedHorizon::default);
    }

    pub fn change<T>(&self, slot: Slot, change: impl FnOnce(&mut Horizon) -> T) -> T {
        let _changing = self.changing.lock();
        let shared = &self.all()[slot];
        let mut horizon = shared.get();
        let result = change(&mut horizon);
        shared.set(horizon);
        result
    }
}
