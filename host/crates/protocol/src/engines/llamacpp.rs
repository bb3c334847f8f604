//! llama.cpp's server.

use super::conversion::Conversion;
use super::dialect::{Description, Dialect, Page, json};
use super::features::Features;
use super::habits::{Habits, OutputIds};
use super::routes::{Inference, Routes};
use crate::gauges::{CacheSize, Metric, PromptTokens};
use crate::reply::StreamUsage;
use crate::stored::{STREAM_LOOKUP_ROUTE, STREAM_ROUTE};

/// llama.cpp has no cache salt and no priorities. Its `/predict` wraps every route, so it is not listed.
const ROUTES: Routes = Routes {
    inference: &[
        Inference::at("/v1/chat/completions"),
        Inference::at("/chat/completions"),
        Inference::at("/v1/completions"),
        Inference::at("/completions"),
        Inference::at("/completion"),
        Inference::at("/v1/responses"),
        Inference::at("/responses"),
        Inference::at("/v1/messages"),
        Inference::at("/infill"),
        Inference::at("/v1/embeddings"),
        Inference::at("/embeddings"),
        Inference::at("/embedding"),
        Inference::at("/v1/rerank"),
        Inference::at("/v1/reranking"),
        Inference::at("/rerank"),
        Inference::at("/reranking"),
        Inference::at("/v1/systemone"),
    ],
    utility: &[
        "/tokenize",
        "/detokenize",
        "/apply-template",
        "/v1/chat/completions/input_tokens",
        "/chat/completions/input_tokens",
        "/v1/responses/input_tokens",
        "/responses/input_tokens",
        "/v1/messages/count_tokens",
        "/v1/audio/transcriptions",
        "/audio/transcriptions",
        "/v1/audio/speech",
        "/audio/speech",
        "/tts",
        STREAM_LOOKUP_ROUTE,
    ],
    reads: &["/v1/health", "/models", "/props", "/lora-adapters"],
    stored: &[STREAM_ROUTE, "/v1/stream/{id}"],
};

pub static LLAMACPP: Dialect = Dialect {
    name: "llamacpp",
    conversion: Conversion::LLAMACPP,
    description: &[Page { route: "/props", read: description }],
    routes: ROUTES,
    reserved_fields: &[&["id_slot"]],
    output_limit: Some(&["n_predict"]),
    stream_usage: StreamUsage::Timings,
    counts_one_choice: true,
    continuation: Some(Habits {
        completion_limit: None,
        output_ids: OutputIds::NotNeeded,
        text_lags_tokens: true,
        trims_messages: false,
        lasting_penalties: &["presence_penalty", "frequency_penalty", "repeat_penalty", "dry_multiplier"],
        aborts_at_exit: false,
    }),
    closes_after_stream: true,
    hangs_at_exit: true,
    metric_prefix: "llamacpp",
    metrics: &[
        ("requests_processing", |_| Some(Metric::Running)),
        ("requests_deferred", |_| Some(Metric::Waiting)),
        ("kv_cache_usage_ratio", |_| Some(Metric::KvUsage)),
        ("prompt_tokens_total", |_| Some(Metric::Prompt(PromptTokens::Computed))),
        // Only newer builds have it.
        ("prompt_tokens_cached_total", |_| Some(Metric::Prompt(PromptTokens::Found))),
    ],
    ..Dialect::PLAIN
};

/// `n_ctx` is what one slot can use. The page does not say whether several slots share that (`--kv-unified`).
/// Nor does it mention the prompt cache in host memory (`--cache-ram`), which has 8 GiB by default.
fn description(body: &[u8]) -> Option<Description> {
    let props = json(body)?;
    let context = props["default_generation_settings"]["n_ctx"].as_u64()?;
    let slots = props["total_slots"].as_u64()?;
    let on_gpu = CacheSize::on_gpu((slots == 1).then_some(context as f64));
    Some(Description {
        launch_name: None,
        conversion: Conversion::of_llamacpp(&props),
        features: Features::PLAIN,
        context: Some(context),
        cache: on_gpu.or(CacheSize::on_host(None)),
    })
}
