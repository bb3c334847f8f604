//! Chooses a request's tokenizer, runs it, and counts what happens.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::{Model, ServedModel, Worker};
use pointsman_core::types::Throttle;
use pointsman_protocol::engines::Conversion;
use pointsman_protocol::prompt::{Prompt, Route};
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts};
use xxhash_rust::xxh3::xxh3_64;

use super::cache::Cache;
use super::fallback::{Fallback, MAX_PROMPT_BYTES};
use super::pool::Pool;
use super::tokenizer::{Tokenizer, Tokens};
use crate::metrics::Metrics;

const SECONDS: &[f64] = &[1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];

/// The default has no tokenizer, no thread and no metric.
#[derive(Default)]
pub struct Tokenizers(Option<Service>);

struct Service {
    cluster: Arc<Cluster>,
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
        cluster: Arc<Cluster>,
        metrics: &Metrics,
        default: Option<Arc<Tokenizer>>,
        by_model: HashMap<String, Arc<Tokenizer>>,
    ) -> anyhow::Result<Self> {
        let seconds = HistogramOpts::new("pointsman_tokenize_duration_seconds", "Time to wait for a prompt's tokens");
        let seconds = metrics.register(Histogram::with_opts(seconds.buckets(SECONDS.into()))?)?;
        let tokens = Opts::new("pointsman_tokenize_tokens_total", "Tokens of prompts, by where they came from");
        let tokens = metrics.register(IntCounterVec::new(tokens, &["source"])?)?;
        let fallbacks = Opts::new("pointsman_tokenize_fallbacks_total", "Requests routed on their text, by reason");
        let fallbacks = metrics.register(IntCounterVec::new(fallbacks, &["reason"])?)?;
        let [encoded, reused] = ["tokenizer", "cache"].map(|source| tokens.with_label_values(&[source]));
        Ok(Self(Some(Service {
            cluster,
            default,
            by_model,
            pool: Pool::for_this_machine()?,
            cache: Arc::default(),
            seconds,
            encoded,
            reused,
            fallbacks,
            warnings: Mutex::default(),
        })))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Gives the prompt its tokens, or leaves it as it is.
    pub async fn apply(&self, route: Route, model: &ServedModel, prompt: &mut Prompt) {
        let Some(service) = &self.0 else { return };
        let generates = route.generates() && route != Route::TokenGenerate;
        if !generates || prompt.total_tokens() > 0 {
            return;
        }

        let started = Instant::now();
        match service.tokens(route, model, prompt).await {
            Ok(Tokens { first, total, reused }) => {
                service.seconds.observe(started.elapsed().as_secs_f64());
                service.encoded.inc_by(total.saturating_sub(reused) as u64);
                service.reused.inc_by(reused as u64);
                prompt.set_tokens(first, total);
            }
            Err(fallback) => service.count(&fallback, &model.id),
        }
    }
}

impl Service {
    async fn tokens(&self, route: Route, model: &ServedModel, prompt: &Prompt) -> Result<Tokens, Fallback> {
        let worker = self.cluster.fleet().snapshot().typical_worker(model);
        let conversion = worker.as_ref().map_or(Conversion::PLAIN, |worker| worker.engine.state().conversion());
        let tokenizer = self.own_tokenizer(model, worker.as_deref()).or(self.default.as_ref());
        let tokenizer = tokenizer.ok_or(Fallback::NoTokenizer)?.clone();
        if prompt.has_media() {
            return Err(Fallback::Media);
        } else if prompt.document().bytes().len() > MAX_PROMPT_BYTES {
            return Err(Fallback::TooLarge);
        }

        let document = prompt.document().clone();
        let cache = self.cache.clone();
        let salt = prompt.cache_salt().or_else(|| Some(prompt.cache_group()?.salt(b"")));
        let salt = xxh3_64(salt.unwrap_or_default().as_bytes());
        self.pool.run(move || tokenizer.tokens(route, document.root(), conversion, salt, &cache)).await?
    }

    /// The tokenizer that is given for any name of the model or of its weights, or for an adapter's base model.
    fn own_tokenizer(&self, model: &ServedModel, worker: Option<&Worker>) -> Option<&Arc<Tokenizer>> {
        let own = model.known_as.iter().find_map(|name| self.by_model.get(&**name));
        if own.is_some() || self.by_model.is_empty() {
            return own;
        }
        let models = worker?.models();
        let listed = models.iter().find(|listed| listed.names().any(|name| *name == model.id))?;
        let weights = models.iter().filter(|other| other.primary == *listed.base.as_ref().unwrap_or(&listed.primary));
        let mut related = weights.flat_map(names).chain(listed.base.as_deref());
        related.find_map(|name| self.by_model.get(name))
    }

    fn count(&self, fallback: &Fallback, model: &str) {
        let reason = fallback.reason();
        self.fallbacks.with_label_values(&[reason]).inc();
        let now = self.cluster.now();
        let admitted = self.warnings.lock().entry(reason).or_insert(Throttle::new(1.0 / 600.0, 1.0)).admit(now);
        if let Some(unlogged) = admitted {
            let requests = unlogged + 1;
            let cause = fallback.to_string();
            tracing::warn!(model, reason, cause, requests, "a prompt is not tokenized, and is routed on its text");
        }
    }
}

/// The model's names, and the path of its weights.
fn names(model: &Model) -> impl Iterator<Item = &str> {
    model.names().map(|name| &**name).chain(model.card["root"].as_str())
}
