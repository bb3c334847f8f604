//! Keeps a warning that any client can cause from flooding the log.

use parking_lot::Mutex;
use pointsman_core::types::{Clock, Throttle};

/// Lets one warning through each minute.
#[derive(Debug)]
pub struct Occasional {
    clock: Clock,
    throttle: Mutex<Throttle>,
}

impl Default for Occasional {
    fn default() -> Self {
        Self { clock: Clock::real(), throttle: Mutex::new(Throttle::new(1.0 / 60.0, 1.0)) }
    }
}

impl Occasional {
    pub fn is_due(&self) -> bool {
        self.throttle.lock().admit(self.clock.now()).is_some()
    }
}
