//! A hash of a prefix of tokens that can be carried on from any position, so that it suits any block size.
//!
//! The hash leaves out the model's name. A rank has one base model, whichever of its names a request uses.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Tokens are weighed by position and summed, which the CPU does side by side, and the sum is
/// scrambled after this many.
const ROUND: usize = 16;

/// Drawn afresh by each process, so that nobody can write prompts that collide.
static WEIGHTS: LazyLock<[u64; ROUND]> = LazyLock::new(|| {
    let random = RandomState::new();
    std::array::from_fn(|at| random.hash_one(at) | 1)
});

/// A bijection in which every bit depends on every other.
pub fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}

#[derive(Clone, Copy)]
pub struct Prefix {
    pub mark: u64,
    /// In tokens.
    pub len: usize,
}

impl Prefix {
    /// The start of every prompt with this adapter and salt. Either may be empty.
    pub fn root(adapter: &[u8], salt: &[u8]) -> Self {
        Self { mark: xxh3_64_with_seed(salt, xxh3_64_with_seed(adapter, WEIGHTS[0])), len: 0 }
    }

    /// This prefix, followed by `tokens`.
    pub fn then(mut self, mut tokens: &[u32]) -> Self {
        while !tokens.is_empty() {
            let weights = &WEIGHTS[self.len % ROUND..];
            let (round, rest) = tokens.split_at(tokens.len().min(weights.len()));
            let weighed = round.iter().zip(weights).map(|(&token, weight)| weight.wrapping_mul(u64::from(token) + 1));
            self.mark = self.mark.wrapping_add(weighed.fold(0, u64::wrapping_add));
            if round.len() == weights.len() {
                self.mark = scramble(self.mark);
            }
            self.len += round.len();
            tokens = rest;
        }
        self
    }
}

/// A table whose keys are hashes already.
pub type ByHash<T> = foldhash::HashMap<u64, T>;

/// What a table with entries of 24 bytes takes for each, just after it has doubled.
pub const ENTRY_BYTES: usize = 64;

/// Gives back the memory of a table that has emptied, so that [`ENTRY_BYTES`] stays about true.
pub fn trim<T>(table: &mut ByHash<T>) {
    if table.len() * 3 + 8 < table.capacity() {
        table.shrink_to_fit();
    }
}
