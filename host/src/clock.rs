//! Time as routing sees it: real in the gateway, stepped by hand in a simulation.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

/// A monotonic clock that counts milliseconds from its creation. Clones show the same time.
#[derive(Clone, Debug)]
pub enum Clock {
    Real(Instant),
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    pub fn real() -> Self {
        Self::Real(Instant::now())
    }

    /// A clock that stands at zero until it is advanced.
    pub fn stopped() -> Self {
        Self::Virtual(Arc::default())
    }

    pub fn is_real(&self) -> bool {
        matches!(self, Self::Real(_))
    }

    pub fn now_ms(&self) -> f64 {
        match self {
            Self::Real(origin) => origin.elapsed().as_secs_f64() * 1e3,
            Self::Virtual(bits) => f64::from_bits(bits.load(Ordering::Relaxed)),
        }
    }

    /// Moves a virtual clock forward to `ms`. A real clock moves by itself.
    pub fn advance_to(&self, ms: f64) {
        if let Self::Virtual(bits) = self {
            bits.store(ms.max(self.now_ms()).to_bits(), Ordering::Relaxed);
        }
    }
}
