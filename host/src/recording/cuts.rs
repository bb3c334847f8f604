//! Cuts a prompt's fine blocks into the trace's blocks of 512 tokens.
//!
//! Only the reply says how many tokens a text had, and only for the whole of it. Cutting each prompt
//! evenly would cut a shared prefix at different places, and hide that it is shared. So a cut is
//! remembered, and only the new part of a prompt is divided by the tokens that are left.

use std::num::NonZeroUsize;

use lru::LruCache;

use pointsman_sim::trace::BLOCK_TOKENS;

/// 256 million tokens of distinct text, in about 30 MiB. Past it, a prefix may be cut anew and look new.
const MAX_CUTS: NonZeroUsize = NonZeroUsize::new(500_000).unwrap();

/// A trace block's length in fine blocks, by the hash of its first.
pub struct Cuts(LruCache<u64, usize>);

impl Cuts {
    pub fn new() -> Self {
        Self(LruCache::sparse(MAX_CUTS))
    }

    /// For each trace block, the hash that ends it. `fine` is not empty. `tokens_each` is known for token ids.
    pub fn ends(&mut self, fine: &[u64], tokens: u32, tokens_each: Option<usize>) -> Vec<u64> {
        let mut start = 0;
        let end_of = |done: u32| {
            let (left, tokens_left) = (fine.len() - start, tokens - done);
            let even = (left as f64 * f64::from(BLOCK_TOKENS) / f64::from(tokens_left)).round() as usize;
            let length = match tokens_each {
                Some(each) => BLOCK_TOKENS as usize / each,
                None if left == 0 || tokens_left <= BLOCK_TOKENS => left,
                None => *self.0.get_or_insert(fine[start], || even.max(1)),
            };
            start += length.min(left);
            fine[start - 1]
        };
        (0..tokens).step_by(BLOCK_TOKENS as usize).map(end_of).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_growing_chat_keeps_its_cuts_whatever_its_tokens_per_byte() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let (mut cuts, mut fine, mut tokens, mut before) = (Cuts::new(), Vec::new(), 0, vec![0]);
            for _ in 0..10 {
                let more = rng.u32(1..200);
                fine.extend((0..more).map(|_| rng.u64(..)));
                tokens += more * rng.u32(20..90);
                let ends = cuts.ends(&fine, tokens, None);
                assert_eq!(ends.len() as u32, tokens.div_ceil(BLOCK_TOKENS));
                assert_eq!(ends.last(), fine.last());
                // The block before a tiny last one may have taken all that was left.
                assert!(ends.starts_with(&before[..before.len().saturating_sub(2)]));
                before = ends;
            }
        }
    }

    #[test]
    fn token_ids_are_cut_exactly() {
        let fine: Vec<u64> = (1..=70).collect();
        assert_eq!(Cuts::new().ends(&fine, 1110, Some(16)), [32, 64, 70]);
    }
}
