//! Cuts text where a tokenizer treats both sides apart, so that the ids of the pieces add up to those of the whole.
//!
//! There are two such places. One is just before an added token, such as the mark of a turn: the tokenizer splits
//! there before it does anything else. The token stays at the head of its piece, so a rule for the very start of
//! the text (Metaspace's `first`) does not fire. The other is before a space between two words, if the tokenizer
//! never joins words. Cuts are chosen from left to right, so text that is appended leaves the earlier ones alone.

use tokenizers::{
    AddedToken, ModelWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Tokenizer,
};

/// What a space is in the vocabularies of SentencePiece and of byte-level BPE.
const SPACES: [char; 3] = [' ', '▁', 'Ġ'];
/// Texts to try a tokenizer on. Each has a cut at its last space.
const PROBES: [&str; 3] = ["it is of the", "We saw\n 12 cats, and a dog's\n\n", "é<x y>"];

/// The least length of a piece, in bytes, by the kind of cut that ends it.
#[derive(Clone, Copy)]
pub struct Spacing {
    pub at_token: usize,
    pub at_word: usize,
}

impl Default for Spacing {
    /// A shorter piece would cost as much in bookkeeping as in ids. The end of a growing text is tokenized again.
    fn default() -> Self {
        Self { at_token: 128, at_word: 1024 }
    }
}

pub struct Cutter {
    /// The added tokens that are looked for in the raw text, in the order of their bytes.
    tokens: Vec<AddedToken>,
    starts_token: [bool; 256],
    keeps_words_apart: bool,
    spacing: Spacing,
}

impl Cutter {
    pub fn new(tokenizer: &Tokenizer, spacing: Spacing) -> Self {
        let mut tokens: Vec<_> = tokenizer.get_added_tokens_decoder().into_values().collect();
        let keeps_words_apart = !tokens.iter().any(touches_words) && keeps_words_apart(tokenizer);
        tokens.retain(|token| !token.normalized && !token.content.is_empty());
        tokens.sort_by(|a, b| a.content.cmp(&b.content));
        let mut starts_token = [false; 256];
        for token in &tokens {
            starts_token[usize::from(token.content.as_bytes()[0])] = true;
        }
        Self { tokens, starts_token, keeps_words_apart, spacing }
    }

    pub fn pieces<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let bytes = text.as_bytes();
        let mut pieces = Vec::new();
        let mut start = 0;
        // Where the last token ended, and whether it counts only if no word follows.
        let mut at = 0;
        let mut looks_ahead = false;
        loop {
            let found = self.next_token(bytes, at);
            let gap = &bytes[..found.map_or(bytes.len(), |(position, _)| position)];
            while let Some(cut) = self.word_cut(gap, (start + self.spacing.at_word).max(at + 1)) {
                pieces.push(&text[start..cut]);
                start = cut;
            }

            let Some((position, token)) = found else { break };
            // A token with `lstrip` takes in the white space before it.
            let cut = if token.lstrip { at + text[at..position].trim_end().len() } else { position };
            // White space may have been taken in by the token before.
            let is_sure = !token.single_word && !token.content.starts_with(char::is_whitespace);
            if is_sure && !(looks_ahead && cut == at) && cut >= start + self.spacing.at_token {
                pieces.push(&text[start..cut]);
                start = cut;
            }
            at = position + token.content.len();
            looks_ahead = token.single_word;
        }
        pieces.push(&text[start..]);
        pieces
    }

    /// The next added token and its position: the leftmost, and of those the longest, as the tokenizer finds them.
    fn next_token(&self, bytes: &[u8], mut at: usize) -> Option<(usize, &AddedToken)> {
        loop {
            at += bytes[at..].iter().position(|&byte| self.starts_token[usize::from(byte)])?;
            let mut candidates = &self.tokens[..];
            let mut longest = None;
            for (depth, byte) in bytes[at..].iter().enumerate() {
                let order = |token: &AddedToken| token.content.as_bytes().get(depth).cmp(&Some(byte));
                candidates = &candidates[candidates.partition_point(|token| order(token).is_lt())..];
                candidates = &candidates[..candidates.partition_point(|token| order(token).is_eq())];
                let Some(shortest) = candidates.first() else { break };
                if shortest.content.len() == depth + 1 {
                    longest = Some(shortest);
                }
            }
            match longest {
                Some(token) => return Some((at, token)),
                None => at += 1,
            }
        }
    }

    /// The first space from `from` on that has a letter on either side.
    fn word_cut(&self, bytes: &[u8], from: usize) -> Option<usize> {
        if !self.keeps_words_apart {
            return None;
        }
        let rest = bytes.get(from - 1..)?;
        let is_cut = |three: &[u8]| matches!(three, [b'a'..=b'z', b' ', b'a'..=b'z']);
        rest.windows(3).position(is_cut).map(|offset| from + offset)
    }
}

fn bridges_words(token: &str) -> bool {
    token.match_indices(SPACES).any(|(at, _)| token[..at].ends_with(|c: char| c.is_ascii_alphabetic()))
}

fn touches_words(token: &AddedToken) -> bool {
    let core = token.content.trim_matches(SPACES);
    let is_letter = |c: char| c.is_ascii_alphabetic();
    core.is_empty() && token.content.chars().count() == 1 && (token.lstrip || token.rstrip || token.single_word)
        || core.starts_with(is_letter)
        || core.ends_with(is_letter)
        || bridges_words(&token.content)
}

/// True of BPE that splits text into words first, or has no token that spans two, unless it adds a space of its own.
fn keeps_words_apart(tokenizer: &Tokenizer) -> bool {
    let ModelWrapper::BPE(model) = tokenizer.get_model() else { return false };
    let ids = |text: &str| tokenizer.encode_fast(text, false).ok().map(|encoding| encoding.get_ids().to_vec());
    let adds_up = |probe: &str, cut: usize| Some(ids(probe)? == [ids(&probe[..cut])?, ids(&probe[cut..])?].concat());
    let splits = |probe: &str, cut: usize| {
        let mut text = PreTokenizedString::from(probe);
        tokenizer.get_pre_tokenizer()?.pre_tokenize(&mut text).ok()?;
        let splits = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        Some(splits.iter().any(|(_, (start, _), _)| *start == cut))
    };
    let holds = |check: &dyn Fn(&str, usize) -> Option<bool>| {
        PROBES.iter().all(|probe| probe.rfind(' ').and_then(|cut| check(probe, cut)) == Some(true))
    };

    // A normalizer may take away the spaces that the pre-tokenizer would split at.
    let mut sample = tokenizers::NormalizedString::from(PROBES[0]);
    let keeps_spaces = tokenizer.get_normalizer().is_none_or(|normalizer| {
        tokenizers::Normalizer::normalize(normalizer, &mut sample).is_ok() && sample.get() == PROBES[0]
    });
    let never_joins = || !model.ignore_merges && !model.get_vocab().keys().any(|token| bridges_words(token));
    holds(&adds_up) && (keeps_spaces && holds(&splits) || never_joins())
}
