//! Tokens per byte of a model's prompts, learned from the usage in its replies.
//!
//! Bytes vary less than characters across languages: about four to a token in English, three in Chinese.

use crate::types::Tokens;

/// In a shorter prompt the chat template outweighs the text.
const LEAST_BYTES: f64 = 200.0;
/// Each reply fades the earlier ones by this much, so about the last 50 count.
const FADE: f64 = 0.98;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenRatio {
    tokens: f64,
    bytes: f64,
}

impl Default for TokenRatio {
    fn default() -> Self {
        Self { tokens: 16.0, bytes: 64.0 }
    }
}

impl TokenRatio {
    pub fn tokens(&self, bytes: usize) -> Tokens {
        Tokens::from_f64((bytes as f64 * self.tokens / self.bytes).ceil())
    }

    pub fn bytes_per_token(&self) -> f64 {
        self.bytes / self.tokens
    }

    pub fn learn(&mut self, bytes: usize, tokens: f64) {
        let bytes = bytes as f64;
        // Outside this range the usage counts something other than the text, such as stored context.
        if bytes >= LEAST_BYTES && (bytes / 32.0..=bytes * 2.0).contains(&tokens) {
            self.tokens = self.tokens * FADE + tokens;
            self.bytes = self.bytes * FADE + bytes;
        }
    }
}
