//! One request of a trace, and the limits of the format.

use std::collections::BTreeMap;

/// The tokens that one of a line's `hash_ids` usually stands for.
pub const BLOCK_TOKENS: u32 = 512;
/// The most tokens of one prompt or one reply.
pub const MAX_TOKENS: u32 = 16_000_000;
pub const MAX_REQUESTS: u32 = 10_000_000;

/// One request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub at_ms: f64,
    /// At least 1, like `output_tokens`.
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// One for each block of the prompt, the last perhaps partial. Equal ids mean equal prefixes.
    pub blocks: Box<[u64]>,
    pub block: Block,
    pub session: Option<u64>,
    /// From the end of the session's last reply, where that is known.
    pub pause_ms: Option<f64>,
    /// The request is sent after that pause, so `at_ms` is only a lower bound.
    pub follows_reply: bool,
    pub details: Option<Box<Details>>,
}

/// What one of a prompt's ids stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    /// A block of text has as many as the prompt's average gives.
    pub tokens: f32,
    /// The size of the text that is made up for the block.
    pub bytes: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    pub request_id: Option<String>,
    pub model: Option<String>,
    pub alias: Option<String>,
    pub tenant: Option<String>,
    pub priority: Option<i8>,
    pub is_streamed: Option<bool>,
    pub headers: BTreeMap<String, String>,
    pub measured: Option<Measured>,
}

/// What became of a recorded request. Times count from its arrival.
#[derive(Clone, Debug, PartialEq)]
pub struct Measured {
    pub worker: String,
    pub held_ms: f64,
    pub ttft_ms: Option<f64>,
    pub total_ms: f64,
    pub cached_tokens: Option<u32>,
}

impl Block {
    pub fn of_tokens(tokens: u32) -> Self {
        Self { tokens: tokens as f32, bytes: tokens * 4 }
    }

    /// How many blocks a prompt of that length has.
    pub fn count(self, tokens: u32) -> usize {
        (f64::from(tokens) / f64::from(self.tokens)).ceil() as usize
    }
}

impl Default for Block {
    fn default() -> Self {
        Self::of_tokens(BLOCK_TOKENS)
    }
}

impl Row {
    pub fn details(&self) -> &Details {
        static NONE: Details = Details {
            request_id: None,
            model: None,
            alias: None,
            tenant: None,
            priority: None,
            is_streamed: None,
            headers: BTreeMap::new(),
            measured: None,
        };
        self.details.as_deref().unwrap_or(&NONE)
    }
}

/// The id of what `part` names when it comes after `before`.
pub fn chain(before: u64, part: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&part.to_le_bytes(), before)
}

/// Puts rows in order of arrival, with the first at time zero.
pub fn order(rows: &mut [Row]) {
    rows.sort_by(|a, b| a.at_ms.total_cmp(&b.at_ms));
    let origin_ms = rows.first().map_or(0.0, |row| row.at_ms);
    for row in rows {
        row.at_ms -= origin_ms;
    }
}
