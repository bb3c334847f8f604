//! Tokens per byte of a model's prompts, and per picture, sound or video, learned from the usage in its replies.
//!
//! Bytes vary less than characters across languages: about four to a token in English, three in Chinese. The size of
//! a file says little about its tokens, and a link has none, so media are counted by the item.

use pointsman_protocol::prompt::{MediaKind, Prompt};

use crate::types::Tokens;

/// In a shorter prompt the chat template outweighs the text.
const LEAST_BYTES: f64 = 200.0;
/// Each reply fades the earlier ones by this much, so about the last 50 count.
const FADE: f64 = 0.98;

/// By [`MediaKind`]: a picture of a megapixel, half a minute of sound, and a short clip.
const FIRST_MEDIA_TOKENS: [f64; MediaKind::COUNT] = [1000.0, 750.0, 4000.0];
const MEDIA_TOKENS: std::ops::RangeInclusive<f64> = 16.0..=500_000.0;
/// One reply corrects at most this share of the error in the media's tokens.
const MEDIA_STEP: f64 = 0.25;
/// One reply counts as at most this many times off, so that stored context or an odd item moves little.
const MAX_SURPRISE: f64 = 4.0;
/// The usual error in the estimate for text. Beside a long text, the usage says little about a picture.
const TEXT_ERROR: f64 = 0.1;

/// What a prompt's tokens are estimated from.
#[derive(Clone, Copy, Default)]
pub struct PromptSize {
    /// Token ids, which leave nothing of the text to estimate.
    ids: usize,
    text_bytes: usize,
    media: [u32; MediaKind::COUNT],
}

impl PromptSize {
    /// None if all of the prompt's tokens are known.
    pub fn of(prompt: &Prompt) -> Option<Self> {
        let size = Self { ids: prompt.total_tokens(), text_bytes: prompt.text_bytes(), media: prompt.media_counts() };
        (size.ids == 0 || !prompt.media().is_empty()).then_some(size)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenRatio {
    tokens: f64,
    bytes: f64,
    media_tokens: [f64; MediaKind::COUNT],
}

impl Default for TokenRatio {
    fn default() -> Self {
        Self { tokens: 16.0, bytes: 64.0, media_tokens: FIRST_MEDIA_TOKENS }
    }
}

impl TokenRatio {
    pub fn tokens(&self, size: &PromptSize) -> Tokens {
        Tokens::from_f64(self.of_text(size) + self.of_media(size).iter().sum::<f64>())
    }

    pub fn per_item(&self, kind: MediaKind) -> f64 {
        self.media_tokens[kind as usize].round()
    }

    pub fn bytes_per_token(&self) -> f64 {
        self.bytes / self.tokens
    }

    pub fn has_learned_text(&self) -> bool {
        self.bytes != Self::default().bytes
    }

    fn of_text(&self, size: &PromptSize) -> f64 {
        match size.ids {
            0 => (size.text_bytes as f64 * self.tokens / self.bytes).ceil(),
            ids => ids as f64,
        }
    }

    fn of_media(&self, size: &PromptSize) -> [f64; MediaKind::COUNT] {
        std::array::from_fn(|kind| f64::from(size.media[kind]) * self.media_tokens[kind].round())
    }

    /// The engine has counted `tokens` in a prompt of that size.
    pub fn learn(&mut self, size: &PromptSize, tokens: f64) {
        if size.media != [0; MediaKind::COUNT] {
            return self.learn_media(size, tokens);
        }
        let bytes = size.text_bytes as f64;
        // Outside this range the usage counts something other than the text, such as stored context.
        if bytes >= LEAST_BYTES && (bytes / 32.0..=bytes * 2.0).contains(&tokens) {
            self.tokens = self.tokens * FADE + tokens;
            self.bytes = self.bytes * FADE + bytes;
        }
    }

    /// What the text does not explain is the media's, and each kind takes its share of the correction.
    fn learn_media(&mut self, size: &PromptSize, tokens: f64) {
        let text = self.of_text(size);
        let by_kind = self.of_media(size);
        let expected: f64 = by_kind.iter().sum();
        let surprise = ((tokens - text) / expected).clamp(1.0 / MAX_SURPRISE, MAX_SURPRISE);
        let noise = if size.ids == 0 { text * TEXT_ERROR } else { 0.0 };
        let trust = expected.powi(2) / (expected.powi(2) + noise.powi(2));
        for (per_item, part) in self.media_tokens.iter_mut().zip(by_kind) {
            let step = MEDIA_STEP * trust * part / expected;
            *per_item = (*per_item * (1.0 + (surprise - 1.0) * step)).clamp(*MEDIA_TOKENS.start(), *MEDIA_TOKENS.end());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_media_learns_its_own_weight_from_mixed_prompts() {
        let (mut rng, mut ratio, truth) = (fastrand::Rng::with_seed(2), TokenRatio::default(), [256, 3000, 20_000]);
        for _ in 0..400 {
            let media = [rng.u32(..3), rng.u32(..2), u32::from(rng.u8(..5) == 0)];
            let size = PromptSize { ids: 0, text_bytes: rng.usize(200..8000), media };
            let of_media: u32 = media.iter().zip(truth).map(|(count, each)| count * each).sum();
            ratio.learn(&size, size.text_bytes as f64 / 3.0 + f64::from(of_media));
        }
        for (learned, each) in ratio.media_tokens.into_iter().zip(truth) {
            assert!((learned / f64::from(each) - 1.0).abs() < 0.1, "{learned} for {each}");
        }
        assert!((ratio.bytes_per_token() - 3.0).abs() < 0.1);
    }
}
