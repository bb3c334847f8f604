//! One request of a trace, and the limits of the format.

/// The tokens that one of a line's `hash_ids` stands for.
pub const BLOCK_TOKENS: u32 = 512;
/// Of one prompt or one reply.
pub const MAX_TOKENS: u32 = 16_000_000;
pub const MAX_REQUESTS: u32 = 10_000_000;
/// Ends a line whose writing was cut short, so that what is appended after it can still be read.
pub const TORN_MARK: &str = " #torn";

/// One request.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub at_ms: f64,
    /// At least 1, like `output_tokens`.
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// One for each block of the prompt, the last perhaps partial. Equal ids mean equal prefixes.
    pub blocks: Box<[u64]>,
    pub session: Option<u64>,
}

/// The id of what `part` names when it comes after `before`.
pub fn chain(before: u64, part: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&part.to_le_bytes(), before)
}

/// Puts rows in order of arrival, with the first at time zero.
pub fn order(rows: &mut [Row]) {
    rows.sort_by(|a, b| a.at_ms.total_cmp(&b.at_ms));
    let origin_ms = rows.first().map_or(0.0, |row| row.at_ms);
    rows.iter_mut().for_each(|row| row.at_ms -= origin_ms);
}
