//! The flags for tokenizers, and loading them.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use clap::Args;

use super::values::pair;
use crate::routing::Router;
use crate::tokenize::{Hub, Tokenizer, Tokenizers};

/// A large vocabulary takes about 100 MiB.
const MAX_TOKENIZERS: usize = 256;

#[derive(Args, Clone)]
#[command(next_help_heading = "Tokens")]
pub struct TokenOptions {
    /// The tokenizer's folder or Hugging Face id
    #[arg(long, value_name = "DIR|ID")]
    pub tokenizer_path: Option<String>,
    /// A chat template to use in place of that one
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// The tokenizer of one model and its adapters, if not --tokenizer-path; repeatable
    #[arg(long, hide_short_help = true, value_parser = for_model, value_name = "MODEL=DIR|ID")]
    pub model_tokenizer: Vec<(String, String)>,
    /// A chat template to use in place of that tokenizer's; repeatable
    #[arg(long, hide_short_help = true, value_parser = for_model, value_name = "MODEL=FILE")]
    pub model_chat_template: Vec<(String, String)>,
    /// That of `--cache-dir`.
    #[arg(skip)]
    pub cache_dir: Option<PathBuf>,
}

fn for_model(text: &str) -> Result<(String, String), String> {
    pair(text).ok().filter(|(_, path)| !path.is_empty()).ok_or_else(|| "expected a model, `=` and a path".to_owned())
}

impl TokenOptions {
    pub async fn load(&self, router: &Arc<Router>) -> anyhow::Result<Tokenizers> {
        let default_source = self.tokenizer_path.as_deref().filter(|source| !source.is_empty());
        if self.chat_template.is_some() && default_source.is_none() {
            tracing::warn!("--chat-template has no effect without --tokenizer-path");
        }
        // Of a model that is named twice, the last counts.
        let sources: BTreeMap<_, _> = self.model_tokenizer.iter().cloned().collect();
        let templates: BTreeMap<_, _> = self.model_chat_template.iter().cloned().collect();
        if let Some(model) = templates.keys().find(|model| !sources.contains_key(*model)) {
            bail!("--model-chat-template: the model {model} has no tokenizer of its own");
        }
        if default_source.is_none() && sources.is_empty() {
            return Ok(Tokenizers::default());
        }

        let hub = Hub::from_environment(self.cache_dir.clone());
        let mut loaded = HashMap::new();
        let mut load = async |source: &str, template: Option<&Path>| {
            let key = (source.to_owned(), template.map(Path::to_owned));
            if !loaded.contains_key(&key) {
                ensure!(loaded.len() < MAX_TOKENIZERS, "there are over {MAX_TOKENIZERS} different tokenizers");
                loaded.insert(key.clone(), Arc::new(Tokenizer::load(&hub, source, template).await?));
            }
            Ok(loaded[&key].clone())
        };
        let default = match default_source {
            Some(source) => Some(load(source, self.chat_template.as_deref()).await.context("--tokenizer-path")?),
            None => None,
        };
        let mut by_model = HashMap::new();
        for (model, source) in sources {
            let tokenizer = load(&source, templates.get(&model).map(Path::new)).await;
            let tokenizer = tokenizer.with_context(|| format!("--model-tokenizer {model}"))?;
            by_model.insert(model, tokenizer);
        }
        Tokenizers::new(router.clone(), default, by_model)
    }
}
