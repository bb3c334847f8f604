//! Loads the tokenizers that flags name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use pointsman_core::cluster::Cluster;

use crate::config::about::about;
use crate::config::options::TokenOptions;
use crate::metrics::Metrics;
use crate::tokenize::{Hub, Tokenizer, Tokenizers};

/// A large vocabulary takes about 100 MiB.
const MAX_TOKENIZERS: usize = 256;

impl TokenOptions {
    pub async fn load(
        &self,
        cluster: &Arc<Cluster>,
        metrics: &Metrics,
        cache_dir: Option<PathBuf>,
    ) -> anyhow::Result<Tokenizers> {
        let default_source = self.tokenizer_path.as_ref().map(|source| &*source.0).filter(|source| !source.is_empty());
        if self.chat_template.is_some() && default_source.is_none() {
            tracing::warn!("--chat-template has no effect without --tokenizer-path");
        }
        // If a model is named twice, the last one counts.
        let sources: BTreeMap<_, _> = self.model_tokenizer.iter().cloned().collect();
        let templates: BTreeMap<_, _> = self.model_chat_template.iter().cloned().collect();
        if let Some(model) = templates.keys().find(|model| !sources.contains_key(*model)) {
            bail!(about("--model-chat-template").because(format!("the model {model} has no tokenizer of its own")));
        }
        if default_source.is_none() && sources.is_empty() {
            return Ok(Tokenizers::default());
        }

        let mut different: HashSet<_> =
            sources.iter().map(|(model, source)| (&*source.0, templates.get(model).map(Path::new))).collect();
        different.extend(default_source.map(|source| (source, self.chat_template.as_deref())));
        ensure!(different.len() <= MAX_TOKENIZERS, "there are over {MAX_TOKENIZERS} different tokenizers");

        let hub = Hub::from_environment(cache_dir);
        let mut loaded = HashMap::new();
        let mut load = async |source: &str, template: Option<&Path>| {
            let key = (source.to_owned(), template.map(Path::to_owned));
            if !loaded.contains_key(&key) {
                loaded.insert(key.clone(), Arc::new(Tokenizer::load(&hub, source, template).await?));
            }
            anyhow::Ok(loaded[&key].clone())
        };
        let default = match default_source {
            Some(source) => Some(load(source, self.chat_template.as_deref()).await.context(about("--tokenizer-path"))?),
            None => None,
        };
        let mut by_model = HashMap::new();
        for (model, source) in sources {
            let tokenizer = load(&source.0, templates.get(&model).map(Path::new)).await;
            let tokenizer = tokenizer.with_context(|| about("--model-tokenizer").says(&model))?;
            by_model.insert(model, tokenizer);
        }
        Tokenizers::new(cluster.clone(), metrics, default, by_model)
    }
}
