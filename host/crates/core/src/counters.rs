//! What rules count: sums over sliding windows, which they read back, and metrics of their own.
//!
//! A counter is made of [`Slice`]s: what one run of one gateway has added in a sixtieth of the window. Only that run
//! changes a slice, and its two figures only grow. So slices from the disk and from other replicas can be merged in any
//! order and any number of times, and all who have seen the same ones have the same totals.

mod feed;
mod ledger;
mod rule_metrics;
mod slice;
mod table;
#[cfg(test)]
mod tests;

use sha2::{Digest, Sha256};

pub use feed::Feed;
pub use ledger::{Amount, Charge, Ledger, Spent};
pub use rule_metrics::{MetricKind, RuleMetrics, Sample, Series};
pub use slice::{Slice, SliceKey};
pub use table::{Counters, MAX_COUNTERS, Recorded};

use crate::types::Millis;

const SHORTEST_WINDOW: Millis = Millis(1_000.0);
pub const LONGEST_WINDOW: Millis = Millis(31.0 * 86_400_000.0);
const MAX_NAME_BYTES: usize = 64;
const SLICES_IN_WINDOW: u64 = 60;

#[derive(Clone, Debug)]
pub struct Counter {
    pub name: String,
    pub window_ms: u64,
    /// A digest of the name, the window and the key, which may be a client's and is not kept.
    id: u128,
}

impl Counter {
    pub fn new(name: String, key: &str, window: Millis) -> Result<Self, &'static str> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err("a counter's name has 1 to 64 bytes");
        }
        if !(SHORTEST_WINDOW..=LONGEST_WINDOW).contains(&window) {
            return Err("a counter's window is in milliseconds, from 1 second to 31 days");
        }
        let window_ms = window.0.round() as u64;
        let digest = Sha256::new_with_prefix(window_ms.to_le_bytes()).chain_update([name.len() as u8]);
        let digest = digest.chain_update(&name).chain_update(key).finalize();
        Ok(Self { name, window_ms, id: u128::from_le_bytes(digest.as_chunks().0[0]) })
    }

    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// When an amount that is added now leaves the window.
    fn expiry(&self, now_ms: u64) -> u64 {
        now_ms - now_ms % (self.window_ms / SLICES_IN_WINDOW) + self.window_ms
    }
}
