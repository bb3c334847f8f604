//! Turns text into ids, tokenizing only the pieces that the cache lacks.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use serde_json::{Value, json};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::cache::Cache;
use super::fallback::Fallback;
use super::pieces::{Cutter, Spacing};

/// Text with no place to cut takes some hundred times its size in memory while it is tokenized.
const MAX_PIECE_BYTES: usize = 1 << 20;
/// The last piece is the one that grows from turn to turn, so keeping a long one would keep each of its versions.
const MAX_KEPT_TAIL_BYTES: usize = 4096;

pub struct Encoder {
    tokenizer: Tokenizer,
    cutter: Cutter,
    /// What `add_special_tokens` puts before the text.
    prefix: Vec<u32>,
    /// What `add_special_tokens` puts after the text.
    suffix: Vec<u32>,
    /// Keeps this tokenizer's pieces apart from another's.
    seed: u64,
}

pub struct Encoded {
    pub ids: Vec<u32>,
    /// How many came from the cache.
    pub reused: usize,
}

impl Encoder {
    pub fn new(mut tokenizer: Tokenizer, spacing: Spacing) -> anyhow::Result<Self> {
        tokenizer.with_padding(None).with_truncation(None).map_err(|cause| anyhow!(cause))?;
        let sample = tokenizer.encode("a", true).map_err(|cause| anyhow!(cause)).context("it cannot tokenize")?;
        let ids = sample.get_ids();
        let is_added = sample.get_special_tokens_mask();
        let before = is_added.iter().take_while(|&&added| added == 1).count();
        let after = is_added[before..].iter().rev().take_while(|&&added| added == 1).count();
        let prefix = ids[..before].to_vec();
        let suffix = ids[ids.len() - after..].to_vec();
        Ok(Self { cutter: Cutter::new(&tokenizer, spacing), tokenizer, prefix, suffix, seed: fastrand::u64(..) })
    }

    /// Requests share pieces only under one `salt`, or the time of one would tell what another tenant has sent.
    pub fn encode(&self, text: &str, adds_special_tokens: bool, salt: u64, cache: &Cache) -> Result<Encoded, Fallback> {
        let pieces = self.cutter.pieces(text);
        if pieces.iter().any(|piece| piece.len() > MAX_PIECE_BYTES) {
            return Err(Fallback::TooLarge);
        }

        let prefix: &[u32] = if adds_special_tokens { &self.prefix } else { &[] };
        let suffix: &[u32] = if adds_special_tokens { &self.suffix } else { &[] };
        let mut parts = vec![Arc::from(prefix)];
        let mut reused = 0;
        for (number, piece) in (1..).zip(&pieces) {
            let key = xxh3_128_with_seed(piece.as_bytes(), self.seed ^ salt);
            if let Some(ids) = cache.get(key) {
                reused += ids.len();
                parts.push(ids);
                continue;
            }
            let encoding = self.tokenizer.encode_fast(*piece, false).map_err(|_| Fallback::Tokenizer)?;
            let ids = Arc::<[u32]>::from(encoding.get_ids());
            if number < pieces.len() || piece.len() <= MAX_KEPT_TAIL_BYTES {
                cache.put(key, ids.clone());
            }
            parts.push(ids);
        }
        parts.push(suffix.into());
        Ok(Encoded { ids: parts.concat(), reused })
    }
}

/// Changes a `tokenizer.json` as transformers 5 does on reading `tokenizer_config.json` and `config.json`.
pub fn configure(tokenizer: &mut Tokenizer, config: &Value, model: &Value) -> tokenizers::Result<()> {
    // Other types of model name a class of their own, which keeps to the file.
    if model["model_type"].as_str().is_none_or(|kind| kind == "llama") {
        follow_class(tokenizer, config)?;
    }
    let listed = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let mut added: Vec<_> =
        listed.filter_map(|(id, entry)| Some((id.parse::<u32>().ok()?, added_token(entry)?))).collect();
    added.sort_by_key(|(id, _)| *id);
    tokenizer.add_tokens(added.into_iter().map(|(_, token)| token))?;
    Ok(())
}

/// These two classes build their own way of splitting text, whatever the file says.
fn follow_class(tokenizer: &mut Tokenizer, config: &Value) -> tokenizers::Result<()> {
    let splitter = serde_json::to_value(tokenizer.get_pre_tokenizer())?;
    let steps = &splitter["pretokenizers"];
    let replacement = match config["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast")) {
        Some("GPT2Tokenizer") if steps[0]["type"] == "Digits" && steps[1]["type"] == "ByteLevel" => steps[1].clone(),
        Some("LlamaTokenizer") if !splitter.to_string().contains("ByteLevel") => {
            tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
            let scheme = if config["legacy"] == true { "always" } else { "first" };
            let scheme = if config["add_prefix_space"] == false { "never" } else { scheme };
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false})
        }
        _ => return Ok(()),
    };
    tokenizer.with_pre_tokenizer(Some(serde_json::from_value::<PreTokenizerWrapper>(replacement)?));
    Ok(())
}

fn added_token(entry: &Value) -> Option<AddedToken> {
    let special = entry["special"] == true;
    let token = AddedToken::from(entry["content"].as_str()?, special);
    let token = token.lstrip(entry["lstrip"] == true).rstrip(entry["rstrip"] == true);
    Some(token.single_word(entry["single_word"] == true).normalized(entry["normalized"].as_bool().unwrap_or(!special)))
}
