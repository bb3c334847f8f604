//! A number of tokens.

use derive_more::{Add, AddAssign, Display, Sub, SubAssign, Sum};

/// Whole, so that adding counts and then subtracting them leaves exactly zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Add, AddAssign, Sub, SubAssign, Sum, Display)]
pub struct Tokens(pub u64);

impl Tokens {
    pub const ZERO: Self = Self(0);

    /// Rounds down.
    pub fn from_f64(count: f64) -> Self {
        Self(count as u64)
    }

    pub fn as_f64(self) -> f64 {
        // Through a signed number, which is one instruction.
        self.0.cast_signed() as f64
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl From<usize> for Tokens {
    fn from(count: usize) -> Self {
        Self(count as u64)
    }
}
