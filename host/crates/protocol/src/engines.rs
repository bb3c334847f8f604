//! What differs between engines. Each has one file with its [`Dialect`], and the rest of the gateway asks that.
//!
//! To add an engine, write its file and list it in [`ALL`].

pub mod aborts;
mod conversion;
mod dialect;
mod dynamo;
mod features;
mod habits;
mod llamacpp;
mod logprobs;
mod routes;
pub mod sglang;
#[cfg(test)]
mod tests;
mod trtllm;
pub mod vllm;
pub mod weights;

pub use conversion::{Conversion, ReasoningParser, SglangSettings, TemplateCaps, VllmFrontend};
pub use dialect::{Condition, Conditions, Control, Description, Dialect, Page, Update};
pub use features::{CacheReport, Features, PriorityScale};
pub use habits::{Habits, OutputIds};
pub use logprobs::LogprobMerge;
pub use routes::Inference;

use crate::gauges::{LoadReport, Metric, samples};
use crate::percent;
use crate::prompt::Route;
use crate::text::matches_pattern;

/// In the order in which an engine that does not say what it is gets asked.
pub static ALL: [&Dialect; 6] =
    [&vllm::VLLM, &llamacpp::LLAMACPP, &trtllm::TRTLLM, &trtllm::TRITON, &sglang::SGLANG, &dynamo::DYNAMO];
/// The dialect of an engine that is not in [`ALL`].
pub static UNKNOWN: Dialect = Dialect::PLAIN;

/// Finds a dialect by the `owned_by` of an engine's models.
pub fn owned_by(owner: &str) -> &'static Dialect {
    ALL.into_iter().find(|dialect| dialect.name.eq_ignore_ascii_case(owner)).unwrap_or(&UNKNOWN)
}

/// `own`, and then the others, since a proxy in front of an engine can hide what it is.
pub fn starting_with(own: &'static Dialect) -> impl Iterator<Item = &'static Dialect> {
    [own].into_iter().chain(ALL.into_iter().filter(move |other| other.name != own.name))
}

/// Whether some engine lists the path for clients. Any engine will do, since a proxy in front can hide what one is.
pub fn is_harmless(path: &str, writes: bool) -> bool {
    ALL.iter().any(|dialect| dialect.routes.takes(path, writes))
}

fn is_inference(path: &str) -> bool {
    ALL.iter().any(|dialect| dialect.routes.inference_at(path).is_some())
}

/// Whether the path is an inference route that this engine is expected to have. An unknown engine is expected to have all.
pub fn should_serve(dialect: &Dialect, path: &str) -> bool {
    if dialect.name == UNKNOWN.name { is_inference(path) } else { dialect.routes.inference_at(path).is_some() }
}

impl Route {
    /// `path` has no query. The spellings without `/v1` are llama.cpp's.
    pub fn of(path: &str) -> Route {
        match &*percent::canonical(path) {
            "/v1/chat/completions" | "/chat/completions" => Route::Chat,
            "/v1/completions" | "/completions" | "/completion" => Route::Completions,
            "/v1/responses" | "/responses" => Route::Responses,
            "/v1/messages" => Route::Messages,
            "/v1/embeddings" | "/embeddings" | "/embedding" => Route::Embeddings,
            "/v1/rerank" | "/v2/rerank" | "/rerank" | "/v1/reranking" | "/reranking" => Route::Rerank,
            "/generate" => Route::Generate,
            "/inference/v1/generate" => Route::TokenGenerate,
            other if is_inference(other) => Route::OtherPrompt,
            _ => Route::Other,
        }
    }
}

/// What a request to this path does to an engine that accepts it.
pub fn control(path: &str) -> Control {
    let path = percent::decoded(path).unwrap_or_default();
    let last = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let routes = ALL.into_iter().flat_map(|dialect| dialect.controls);
    let mut known = routes.filter(|(pattern, _)| matches_pattern(pattern, last));
    known.next().map(|(_, control)| *control).unwrap_or_default()
}

/// Reads the answer to one of the dialects' `load_routes`. None if it is no engine's.
pub fn read_load(route: &str, body: &[u8]) -> Option<(&'static Dialect, LoadReport)> {
    if route.ends_with("/metrics") {
        return read_metrics(body);
    }
    let mut readers = ALL.into_iter().filter(|dialect| dialect.load_routes.contains(&route));
    readers.find_map(|dialect| Some((dialect, (dialect.read_loads)(body)?)))
}

/// Reads a page of Prometheus metrics. None if no line is an engine's.
fn read_metrics(page: &[u8]) -> Option<(&'static Dialect, LoadReport)> {
    let mut found = None;
    let mut report = LoadReport::default();
    let mut adapter_series = Vec::new();
    for sample in samples(page) {
        let owner = ALL.into_iter().find_map(|dialect| Some((dialect, dialect.own_metric(sample.name())?)));
        let Some((dialect, name)) = owner else { continue };
        let engine = found.get_or_insert(dialect);
        let Some((_, read)) = dialect.metrics.iter().find(|(known, _)| known.as_bytes() == name) else { continue };
        let Some(series) = sample.parse() else { continue };
        // Of two engines' names on one page, the first that has a gauge counts.
        if report.ranks.is_empty() {
            *engine = dialect;
        }
        if engine.name != dialect.name {
            continue;
        }
        match read(&series) {
            Some(Metric::Adapters) => adapter_series.push(series),
            Some(metric) => {
                let rank = series.label(dialect.rank_label).and_then(|rank| rank.parse().ok());
                report.add(rank, metric, series.value, dialect.has_series_per_model);
            }
            None => {}
        }
    }

    let dialect = found?;
    if let Some(read) = dialect.read_metrics {
        return Some((dialect, read(page)));
    }
    report.adapters = dialect.read_adapters.map(|read| read(adapter_series));
    report.has_global_ranks = dialect.has_global_ranks;
    Some((dialect, report))
}
