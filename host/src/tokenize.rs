//! Turns a request's text into the token ids that its engine will see.
//!
//! `chat` shapes the messages as vLLM does, `template` renders them as transformers does, and `encoder` tokenizes
//! the result in `pieces`, most of which an earlier turn has left in the `cache`. All that runs on the `pool`.
//! Whatever goes wrong is a [`Fallback`]: it is counted, and the request is routed on its text.

mod cache;
mod chat;
mod dump;
mod encoder;
mod fallback;
mod files;
mod hub;
mod pieces;
mod pool;
mod python;
mod tags;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod values;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts};

pub use cache::Cache;
use fallback::Fallback;
pub use hub::{Hub, HubId};
use pool::Pool;
pub use tokenizer::Tokenizer;
use tokenizer::Tokens;

use crate::fleet::{self, Model};
use crate::prompt::{Prompt, Route};
use crate::routing::Router;
use crate::throttle::Throttle;

/// Of a body, and of the text that a template makes of it. About two million tokens.
const MAX_PROMPT_BYTES: usize = 8 << 20;
const SECONDS: &[f64] = &[1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];

/// The default has no tokenizer, no thread and no metric.
#[derive(Default)]
pub struct Tokenizers(Option<Service>);

struct Service {
    router: Arc<Router>,
    default: Option<Arc<Tokenizer>>,
    by_model: HashMap<String, Arc<Tokenizer>>,
    pool: Pool,
    cache: Arc<Cache>,
    seconds: Histogram,
    encoded: IntCounter,
    reused: IntCounter,
    fallbacks: IntCounterVec,
    /// One for each reason, so that a common one does not hide another.
    warnings: Mutex<HashMap<&'static str, Throttle>>,
}

impl Tokenizers {
    pub fn new(
        router: Arc<Router>,
        default: Option<Arc<Tokenizer>>,
        by_model: HashMap<String, Arc<Tokenizer>>,
    ) -> anyhow::Result<Self> {
        let seconds = HistogramOpts::new("pointsman_tokenize_duration_seconds", "Time to wait for a prompt's tokens");
        let seconds = router.metrics.register(Histogram::with_opts(seconds.buckets(SECONDS.into()))?)?;
        let tokens = Opts::new("pointsman_tokenize_tokens_total", "Tokens of prompts, by where they came from");
        let tokens = router.metrics.register(IntCounterVec::new(tokens, &["source"])?)?;
        let fallbacks = Opts::new("pointsman_tokenize_fallbacks_total", "Requests routed on their text, by reason");
        let fallbacks = router.metrics.register(IntCounterVec::new(fallbacks, &["reason"])?)?;
        let [encoded, reused] = ["tokenizer", "cache"].map(|source| tokens.with_label_values(&[source]));
        let (pool, cache, warnings) = (Pool::for_this_machine()?, Arc::default(), Mutex::default());
        Ok(Self(Some(Service {
            router,
            default,
            by_model,
            pool,
            cache,
            seconds,
            encoded,
            reused,
            fallbacks,
            warnings,
        })))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Gives the prompt its tokens, or leaves it as it is.
    pub async fn apply(&self, route: Route, model: &str, prompt: &mut Prompt) {
        let generates = !matches!(route, Route::Embeddings | Route::Rerank | Route::TokenGenerate | Route::Other);
        let Some(service) = self.0.as_ref().filter(|_| generates && prompt.total_tokens() == 0) else { return };
        let started = Instant::now();
        match service.tokens(route, model, prompt).await {
            Ok(Tokens { first, total, reused }) => {
                service.seconds.observe(started.elapsed().as_secs_f64());
                service.encoded.inc_by(total.saturating_sub(reused) as u64);
                service.reused.inc_by(reused as u64);
                prompt.set_tokens(first, total);
            }
            Err(fallback) => service.count(&fallback, model),
        }
    }
}

impl Service {
    async fn tokens(&self, route: Route, model: &str, prompt: &Prompt) -> Result<Tokens, Fallback> {
        let tokenizer = self.own_tokenizer(model).or(self.default.as_ref()).ok_or(Fallback::NoTokenizer)?.clone();
        if matches!(route, Route::Responses | Route::Messages) {
            return Err(Fallback::Route);
        } else if prompt.has_media() {
            return Err(Fallback::Media);
        } else if prompt.document().bytes().len() > MAX_PROMPT_BYTES {
            return Err(Fallback::TooLarge);
        }
        let (document, cache) = (prompt.document().clone(), self.cache.clone());
        self.pool.run(move || tokenizer.tokens(route, document.root(), &cache)).await?
    }

    /// The one given for this name, or for another name of the same weights, or for an adapter's base model.
    fn own_tokenizer(&self, name: &str) -> Option<&Arc<Tokenizer>> {
        let own = self.by_model.get(name);
        if own.is_some() || self.by_model.is_empty() {
            return own;
        }
        let roster = self.router.fleet.roster();
        let serving = fleet::Pool::ALL.into_iter().find_map(|pool| roster.candidates(name, pool, &[]))?;
        let models = serving.workers.first()?.models();
        let named = |name: &str| models.iter().find(|model| names(model).any(|known| known == name));
        let model = named(name)?;
        let parent = model.card["parent"].as_str();
        let base = parent.and_then(named).unwrap_or(model);
        // vLLM lists each of its served names as a model, with the path of the weights as `root`.
        let root = base.card["root"].as_str();
        let twins = models.iter().filter(|other| root.is_some() && other.card["root"].as_str() == root);
        let mut related = names(model).chain(parent).chain(names(base)).chain(twins.flat_map(names)).chain(root);
        related.find_map(|name| self.by_model.get(name))
    }

    fn count(&self, fallback: &Fallback, model: &str) {
        let reason = fallback.reason();
        self.fallbacks.with_label_values(&[reason]).inc();
        let now_ms = self.router.clock.now_ms();
        let admitted = self.warnings.lock().entry(reason).or_insert(Throttle::new(1.0 / 600.0, 1.0)).admit(now_ms);
        if let Some(unlogged) = admitted {
            let (requests, cause) = (unlogged + 1, fallback.to_string());
            tracing::warn!(model, reason, cause, requests, "a prompt is not tokenized, and is routed on its text");
        }
    }
}

fn names(model: &Model) -> impl Iterator<Item = &str> {
    [&model.id].into_iter().chain(&model.aliases).map(|name| &**name)
}
