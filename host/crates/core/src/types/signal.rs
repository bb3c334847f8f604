//! How the core tells its driver that there is work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use parking_lot::Mutex;

/// Any number of wakes before the driver next looks count as one.
#[derive(Default)]
pub struct Signal {
    is_set: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Signal {
    pub fn wake(&self) {
        let was_set = self.is_set.swap(true, Ordering::SeqCst);
        if !was_set && let Some(waker) = &*self.waker.lock() {
            waker.wake_by_ref();
        }
    }

    /// A driver sets a waker before it sleeps. It must then check the signal once more, or it could miss a wake.
    pub fn set_waker(&self, waker: &Waker) {
        *self.waker.lock() = Some(waker.clone());
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::SeqCst)
    }

    /// Whether the signal was woken since the last call.
    pub fn take(&self) -> bool {
        self.is_set.swap(false, Ordering::SeqCst)
    }
}
