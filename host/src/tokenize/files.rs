//! The few files of a model that say how it reads text.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::files::read_bounded;

pub const TOKENIZER: &str = "tokenizer.json";
pub const CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const MODEL_CONFIG: &str = "config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub const NAMES: [&str; 7] =
    [TOKENIZER, CONFIG, SPECIAL_TOKENS, MODEL_CONFIG, TEMPLATE, TOOL_TEMPLATE, PROCESSOR_TEMPLATE];

/// A vocabulary of 260,000 tokens takes 33 MB.
pub const MAX_FILE_BYTES: usize = 256 << 20;

/// The text of each file that the model has, by name.
#[derive(Default, Deserialize, Serialize)]
pub struct Files(BTreeMap<String, String>);

fn null_for_non_finite(line: &str) -> String {
    let value = line.trim_end_matches([',', '\r']);
    match [" -Infinity", " Infinity", " NaN"].into_iter().find(|word| value.ends_with(word)) {
        Some(word) => line.replace(word, " null"),
        None => line.to_owned(),
    }
}

impl Files {
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        let mut files = Self::default();
        // A link that leads nowhere is an error, and not a file that the model lacks.
        for name in NAMES.into_iter().filter(|name| folder.join(name).symlink_metadata().is_ok()) {
            files.insert(name, &read_bounded(&folder.join(name), MAX_FILE_BYTES as u64)?)?;
        }
        ensure!(files.text(TOKENIZER).is_some(), "there is no {TOKENIZER}; transformers' `save_pretrained` writes one");
        Ok(files)
    }

    pub fn insert(&mut self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!is_malformed, "{name} is not UTF-8 text");
        if text.starts_with("version https://git-lfs") {
            bail!("{name} is a Git LFS pointer; run `git lfs pull`");
        }
        self.0.insert(name.to_owned(), text.into_owned());
        Ok(())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn parse<T: DeserializeOwned>(&self, name: &str) -> anyhow::Result<T> {
        serde_json::from_str(self.text(name).unwrap_or("null")).with_context(|| format!("{name} is not valid"))
    }

    /// Null for a file that is missing. Python writes `Infinity` for a number, which is read as null.
    pub fn json(&self, name: &str) -> anyhow::Result<Value> {
        self.parse(name).or_else(|error| {
            let text: String = self.text(name).unwrap_or_default().lines().map(null_for_non_finite).collect();
            serde_json::from_str(&text).map_err(|_| error)
        })
    }
}
