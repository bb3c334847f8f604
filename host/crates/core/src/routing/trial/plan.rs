//! When each arm is on.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::types::Millis;

/// The share of a block that is left out at its start.
const WASHOUT: f64 = 0.25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// From a request's arrival to its last byte.
    #[default]
    Total,
    /// From a request's arrival to its first token, or for a whole reply to its end.
    Ttft,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub block_secs: f64,
    /// An even number.
    pub blocks: usize,
    pub measure: Measure,
    pub seed: u64,
}

impl Plan {
    pub const DEFAULT_BLOCK_SECS: f64 = 60.0;
    pub const DEFAULT_BLOCKS: usize = 20;

    /// An odd number of blocks is rounded up.
    pub fn new(block_secs: f64, blocks: usize, measure: Measure, seed: u64) -> Result<Self, &'static str> {
        if !(0.05..=86_400.0).contains(&block_secs) {
            return Err("block_secs must be from 0.05 to 86400");
        }
        if !(4..=512).contains(&blocks) {
            return Err("blocks must be from 4 to 512");
        }
        Ok(Self { block_secs, blocks: blocks.next_multiple_of(2), measure, seed })
    }

    pub fn block(&self) -> Millis {
        Millis::from_secs(self.block_secs)
    }

    pub fn duration(&self) -> Millis {
        self.block() * self.blocks as f64
    }

    /// The part of a block that comes after its washout.
    pub(super) fn measured(&self) -> Millis {
        self.block() * (1.0 - WASHOUT)
    }

    /// The block that is on so long after the start, and whether it is past its washout.
    pub fn block_at(&self, elapsed: Millis) -> Option<(usize, bool)> {
        let position = elapsed.0 / self.block().0;
        (0.0..self.blocks as f64).contains(&position).then(|| (position as usize, position.fract() >= WASHOUT))
    }

    /// Whether the candidate is on in that block.
    pub fn is_candidate_block(&self, block: usize) -> bool {
        let pair = (block / 2) as u64;
        xxhash_rust::xxh3::xxh3_64_with_seed(&pair.to_le_bytes(), self.seed) % 2 == block as u64 % 2
    }
}
