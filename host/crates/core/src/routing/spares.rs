//! More instances of a stateless guest, so that a request need not wait while the first decides another.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::policy::{Deployment, Policy};
use crate::types::{Budget, Share};

/// Each spare has a memory of its own. Past this, a request waits for the first instance.
const MAX_SPARES: usize = 15;
/// A built-in's spare is started by a thread that also relays streams, and longer settings take milliseconds to read.
const MAX_BUILTIN_SETTINGS_BYTES: usize = 64 << 10;

pub struct Spares {
    idle: Mutex<Vec<Spare>>,
    /// None if the guest may have no spares.
    places: Option<Arc<Budget>>,
    lost_places: Mutex<Vec<Share>>,
}

pub struct Spare {
    pub instance: Box<dyn Policy>,
    _place: Share,
}

impl Spares {
    pub fn new(deployment: &Deployment) -> Self {
        let starts_slowly =
            deployment.program.is_builtin() && deployment.settings.json().len() > MAX_BUILTIN_SETTINGS_BYTES;
        Self {
            idle: Mutex::default(),
            places: (!starts_slowly).then(|| Budget::new(MAX_SPARES)),
            lost_places: Mutex::default(),
        }
    }

    pub fn are_allowed(&self) -> bool {
        self.places.is_some()
    }

    /// An idle spare, or else a new one from `start`. None at the limit. A start that fails uses up a place for good.
    pub fn take(&self, start: impl FnOnce() -> Option<Box<dyn Policy>>) -> Option<Spare> {
        if let Some(spare) = self.idle.lock().pop() {
            return Some(spare);
        }
        let place = self.places.as_ref()?.take(1)?;
        let Some(instance) = start() else {
            self.lost_places.lock().push(place);
            return None;
        };
        Some(Spare { instance, _place: place })
    }

    pub fn put(&self, spare: Spare) {
        self.idle.lock().push(spare);
    }
}
