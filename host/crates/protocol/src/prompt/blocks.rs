//! Hashes a prompt in chained blocks, so that equal hashes mean equal prefixes.

use xxhash_rust::xxh3::xxh3_64;

use super::shapes::Content;

/// vLLM's default block size.
const BLOCK_TOKENS: usize = 16;
/// About 32 tokens of English, and the longest input of xxh3's fastest tier.
const BLOCK_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// Each hash depends on its block and on the hash before. The last may be of a partial block.
    pub hashes: Vec<u64>,
    /// The prompt's length: in tokens when it has tokens, else in bytes.
    pub len: usize,
    /// A full block's length, in the same unit.
    pub block: usize,
}

impl Blocks {
    pub(super) fn of_text(content: &Content, body: &[u8], seed: u64) -> Blocks {
        if content.text.size() == 0 && !content.has_media {
            return Blocks { hashes: Vec::new(), len: 0, block: BLOCK_BYTES };
        }
        let hashes = Vec::with_capacity(content.text.stream_size().div_ceil(BLOCK_BYTES));
        let mut chain = Chain { hashes, last: seed ^ content.text_scope, partial: [0; BLOCK_BYTES], filled: 0 };
        content.text.stream(body, |bytes| chain.write(bytes));
        chain.finish()
    }

    pub(super) fn of_tokens(tokens: &[u32], seed: u64) -> Blocks {
        // The inverted seed keeps tokens apart from text that has the same bytes.
        let mut last = !seed;
        let hash = |block: &[u32]| {
            let mut words = [[0; 4]; BLOCK_TOKENS];
            for (word, token) in words.iter_mut().zip(block) {
                *word = token.to_le_bytes();
            }
            last = link(last, words[..block.len()].as_flattened());
            last
        };
        Blocks { hashes: tokens.chunks(BLOCK_TOKENS).map(hash).collect(), len: tokens.len(), block: BLOCK_TOKENS }
    }
}

/// The hash that follows `last`. Mixing `last` in afterwards, and not as xxh3's seed, lets the CPU work on
/// several blocks at once. The multiplier is odd, so chains that differ still do after an equal block.
#[inline(always)]
fn link(last: u64, block: &[u8]) -> u64 {
    (last.rotate_left(29) ^ xxh3_64(block)).wrapping_mul(0x9E37_79B1_85EB_CA87)
}

/// Hashes a stream of bytes. Only blocks that straddle two writes are copied.
struct Chain {
    hashes: Vec<u64>,
    last: u64,
    partial: [u8; BLOCK_BYTES],
    filled: usize,
}

impl Chain {
    #[inline]
    fn write(&mut self, mut bytes: &[u8]) {
        if self.filled > 0 {
            let (head, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.filled));
            self.partial[self.filled..][..head.len()].copy_from_slice(head);
            self.filled += head.len();
            if self.filled < BLOCK_BYTES {
                return;
            }
            self.hash_partial();
            bytes = rest;
        }
        let (blocks, tail) = bytes.as_chunks::<BLOCK_BYTES>();
        let mut last = self.last;
        self.hashes.extend(blocks.iter().map(|block| {
            last = link(last, block);
            last
        }));
        self.partial[..tail.len()].copy_from_slice(tail);
        self.last = last;
        self.filled = tail.len();
    }

    fn hash_partial(&mut self) {
        self.last = link(self.last, &self.partial[..self.filled]);
        self.hashes.push(self.last);
    }

    fn finish(mut self) -> Blocks {
        let len = self.hashes.len() * BLOCK_BYTES + self.filled;
        if self.filled > 0 {
            self.hash_partial();
        }
        Blocks { hashes: self.hashes, len, block: BLOCK_BYTES }
    }
}
