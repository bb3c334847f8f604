//! Time as routing sees it: real in the gateway, stepped by hand in a simulation.

use std::cmp::Ordering;
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

/// A span of time, which may be negative. The WIT counts in fractions of milliseconds, and so does this.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, PartialOrd, derive_more::Add, derive_more::AddAssign, derive_more::Sub,
)]
pub struct Millis(pub f64);

impl Millis {
    pub const ZERO: Self = Self(0.0);

    pub const fn from_secs(seconds: f64) -> Self {
        Self(seconds * 1e3)
    }

    pub fn as_secs(self) -> f64 {
        self.0 / 1e3
    }

    /// A negative span gives zero.
    pub fn to_duration(self) -> Duration {
        Duration::try_from_secs_f64(self.as_secs().max(0.0)).unwrap_or(Duration::MAX)
    }

    pub fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    pub fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }
}

impl From<Duration> for Millis {
    fn from(duration: Duration) -> Self {
        Self::from_secs(duration.as_secs_f64())
    }
}

impl Mul<f64> for Millis {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0 * factor)
    }
}

/// A moment on a [`Clock`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Time(f64);

impl Time {
    pub const START: Self = Self(0.0);
    pub const NEVER: Self = Self(f64::INFINITY);

    /// So many milliseconds after the clock's start.
    pub const fn from_ms(ms: f64) -> Self {
        Self(ms)
    }

    pub fn as_ms(self) -> f64 {
        self.0
    }
}

impl Ord for Time {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Time {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Time {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Time {}

impl Add<Millis> for Time {
    type Output = Self;

    fn add(self, span: Millis) -> Self {
        Self(self.0 + span.0)
    }
}

impl Sub<Millis> for Time {
    type Output = Self;

    fn sub(self, span: Millis) -> Self {
        Self(self.0 - span.0)
    }
}

impl Sub for Time {
    type Output = Millis;

    fn sub(self, earlier: Self) -> Millis {
        Millis(self.0 - earlier.0)
    }
}

/// A monotonic clock that starts at its creation. Clones show the same time.
#[derive(Clone, Debug)]
pub enum Clock {
    Real { start: Instant, unix_ms: u64 },
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    pub fn real() -> Self {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self::Real { start: Instant::now(), unix_ms }
    }

    /// A clock that stands at its start until it is advanced.
    pub fn stopped() -> Self {
        Self::Virtual(Arc::default())
    }

    pub fn now(&self) -> Time {
        match self {
            Self::Real { start, .. } => Time::START + start.elapsed().into(),
            Self::Virtual(bits) => Time(f64::from_bits(bits.load(Relaxed))),
        }
    }

    /// Converts `time` to Unix time. A virtual clock starts at 0.
    pub fn unix_ms(&self, time: Time) -> u64 {
        let start = if let Self::Real { unix_ms, .. } = self { *unix_ms } else { 0 };
        start + time.as_ms() as u64
    }

    /// Moves a virtual clock forward. A real clock moves by itself.
    pub fn advance_to(&self, time: Time) {
        if let Self::Virtual(bits) = self {
            bits.store(time.max(self.now()).0.to_bits(), Relaxed);
        }
    }

    pub fn advance_by(&self, span: Millis) {
        self.advance_to(self.now() + span);
    }
}
