//! Consistent hashing: from a request to a key, and from a key to its order of preference among workers.

use crate::Request;

const CHARACTERS_PER_TOKEN: u32 = 4;

/// XXH3, which is the same on every replica and after every restart.
#[inline(never)]
pub fn hash(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

/// The hash of the prompt's first `token_count` tokens or, if it has no tokens, of four times as many
/// characters. None for an empty prompt. Prompts with different cache salts, such as two tenants', share no
/// prefix, so they get different keys.
pub fn prompt_key(request: &Request, token_count: u32) -> Option<u64> {
    let salt = match request.field("/cache_salt") {
        Some(salt) if salt != "null" => hash(salt.as_bytes()),
        _ => 0,
    };

    let tokens = request.tokens(token_count);
    if !tokens.is_empty() {
        let bytes: Vec<[u8; 4]> = tokens.into_iter().map(u32::to_le_bytes).collect();
        return Some(hash(bytes.as_flattened()) ^ salt);
    }

    let text = request.text(token_count.saturating_mul(CHARACTERS_PER_TOKEN));
    (!text.is_empty()).then(|| hash(text.as_bytes()) ^ salt)
}

/// Weighted rendezvous hashing: a score per worker, highest for the key's first choice.
///
/// The order of two workers does not depend on the others, so adding or removing one moves only its
/// own keys. Each worker comes first for a share of the keys in proportion to its weight.
pub fn rendezvous(key: u64, ids: Vec<u64>, weights: &[f64]) -> Vec<f64> {
    let mut scores: Vec<f64> = ids.into_iter().map(|id| uniform(key ^ id)).collect();
    // Among equal weights the logarithm would not change the order.
    if weights.iter().any(|&weight| weight != weights[0]) {
        for (score, weight) in scores.iter_mut().zip(weights) {
            *score = weight / -score.ln();
        }
    }
    scores
}

/// The [`highest`] of [`rendezvous`], for when the scores are not wanted. Workers of weight 0 are passed over.
pub fn first_choice(key: u64, ids: &[u64], weights: &[f64]) -> usize {
    let mut first = 0;
    let mut best = 0.0;
    for (index, (id, &weight)) in ids.iter().zip(weights).enumerate() {
        let draw = uniform(key ^ id);
        // -ln(x) is at least 1 - x, which rules out all but a few workers without a logarithm.
        if weight > best * (1.0 - draw) {
            let score = weight / -draw.ln();
            if score > best {
                first = index;
                best = score;
            }
        }
    }
    first
}

/// The position of the highest score, the first on a tie, so that replicas agree.
pub fn highest(scores: &[f64]) -> usize {
    let mut first = 0;
    let mut best = f64::NEG_INFINITY;
    for (index, &score) in scores.iter().enumerate() {
        if score > best {
            first = index;
            best = score;
        }
    }
    first
}

/// Scatters `bits` to a number strictly between 0 and 1.
pub(crate) fn uniform(bits: u64) -> f64 {
    let mixed = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    // A signed conversion is one instruction. Setting the low bit rules out 0.
    ((mixed >> 11) as i64 | 1) as f64 / (1_u64 << 53) as f64
}
