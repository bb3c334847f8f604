//! vLLM, as of 0.36.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use serde_json::Value;

use super::conversion::Conversion;
use super::dialect::{Condition, Conditions, Control, Description, Dialect, Page, json};
use super::features::{Features, PriorityScale};
use super::habits::{Habits, OutputIds};
use super::routes::{Inference, Routes};
use crate::gauges::{CacheSize, HostCache, MAX_ADAPTERS, Metric, PromptTokens, Series, unescape};
use crate::kv_events::{Endpoint, EventSource};
use crate::prompt::{Edit, Prompt, Route, top_level_field};
use crate::reply::StreamUsage;

const MAX_ADAPTER_NAME_BYTES: usize = 512;
/// Of several offloading tiers, the one in host memory.
const HOST_TIER: &str = "0:primary";

const ROUTES: Routes = Routes {
    inference: &[
        Inference::at("/v1/chat/completions").salt().priority(),
        Inference::at("/v1/completions").salt().priority(),
        Inference::at("/v1/responses").salt().priority(),
        Inference::at("/v1/messages").salt(),
        Inference::at("/inference/v1/generate").salt().priority(),
        Inference::at("/v1/chat/completions/batch").salt().priority(),
        Inference::at("/cohere/v2/chat").priority(),
        Inference::at("/v1/embeddings").salt().priority(),
        Inference::at("/v2/embed").priority(),
        Inference::at("/v1/rerank").salt().priority(),
        Inference::at("/v2/rerank").salt().priority(),
        Inference::at("/rerank").salt().priority(),
        Inference::at("/v1/score").salt().priority(),
        Inference::at("/score").salt().priority(),
        Inference::at("/pooling").salt().priority(),
        Inference::at("/classify").salt().priority(),
        Inference::at("/generative_scoring").salt().priority(),
        Inference::at("/v1/systemone").salt().priority(),
        Inference::at("/v1/decisions").salt(),
        Inference::at("/invocations").salt().priority().wrapper(),
    ],
    utility: &[
        "/tokenize",
        "/detokenize",
        "/v1/messages/count_tokens",
        "/v1/audio/transcriptions",
        "/v1/audio/translations",
        "/v1/chat/completions/render",
        "/v1/completions/render",
        "/v1/messages/render",
        "/v1/responses/render",
        "/cohere/v2/chat/render",
        "/v1/chat/completions/derender",
        "/v1/completions/derender",
        "/ping",
    ],
    reads: &[
        "/ping",
        "/health_generate",
        "/version",
        "/load",
        "/tokenizer_info",
        "/inference/v1/render_fingerprint",
        "/is_sleeping",
        "/is_paused",
        "/weight_info",
        "/get_world_size",
        "/v1/fault_tolerance/status",
    ],
    stored: &["/v1/responses/{id}", "/v1/responses/{id}/cancel"],
};

pub static VLLM: Dialect = Dialect {
    name: "vllm",
    conversion: Conversion::VLLM,
    description: &[Page { route: "/version", read: description }],
    routes: ROUTES,
    // vLLM does not say whether it schedules by priority. If it does not, it ignores the number.
    features: Features {
        priorities: Some(PriorityScale { ordinary: 0, is_lowest_first: true, is_required: false }),
        ..Features::PLAIN
    },
    priority_header: Some("x-vllm-priority"),
    reserved_fields: &[
        &["priority"],
        &["kv_transfer_params"],
        &["ec_transfer_params"],
        &["vllm_xargs", "kv_transfer_params"],
        &["vllm_xargs", "ec_transfer_params"],
        &["sampling_params", "extra_args", "kv_transfer_params"],
        &["sampling_params", "extra_args", "ec_transfer_params"],
    ],
    stream_usage: StreamUsage::Continuous,
    continuation: Some(Habits {
        completion_limit: Some(16),
        output_ids: OutputIds::InChoice,
        text_lags_tokens: true,
        trims_messages: true,
        lasting_penalties: &["repetition_penalty"],
        aborts_at_exit: true,
    }),
    reserved_headers: &["x-vllm-priority", "x-data-parallel-rank"],
    conditions: &[
        ("/is_sleeping", |_, body| whole_engine(body, "is_sleeping", Condition::Asleep)),
        ("/is_paused", |_, body| whole_engine(body, "is_paused", Condition::Paused)),
        ("/v1/fault_tolerance/status", |_, body| faulted_ranks(body)),
    ],
    weight_version_route: Some("/weight_info"),
    metric_prefix: "vllm",
    metrics: &[
        ("num_requests_running", |_| Some(Metric::Running)),
        ("num_requests_waiting", |_| Some(Metric::Waiting)),
        ("kv_cache_usage_perc", |_| Some(Metric::KvUsage)),
        ("gpu_cache_usage_perc", |_| Some(Metric::KvUsage)),
        ("engine_sleep_state", |series| (series.label("sleep_state")? == "awake").then_some(Metric::Awake)),
        ("cache_config_info", cache_config),
        ("kv_offload_config_info", offload_config),
        // A request counts when it is first scheduled, and not again after a preemption.
        ("prefix_cache_queries_total", |_| Some(Metric::Prompt(PromptTokens::Asked))),
        ("prefix_cache_queries", |_| Some(Metric::Prompt(PromptTokens::Asked))),
        ("prefix_cache_hits_total", |_| Some(Metric::Prompt(PromptTokens::Found))),
        ("prefix_cache_hits", |_| Some(Metric::Prompt(PromptTokens::Found))),
        ("external_prefix_cache_hits_total", |_| Some(Metric::Prompt(PromptTokens::FoundOutside))),
        ("external_prefix_cache_hits", |_| Some(Metric::Prompt(PromptTokens::FoundOutside))),
        ("lora_requests_info", |_| Some(Metric::Adapters)),
    ],
    read_adapters: Some(adapters),
    rank_label: "engine",
    has_global_ranks: true,
    // vLLM tells the number of ranks nowhere else: its world size counts the ranks of other nodes too.
    metrics_list_ranks: true,
    event_sources: &[Page { route: "/kv_event_sources", read: event_sources }],
    flush_route: Some("/reset_prefix_cache"),
    controls: &[
        ("reset_prefix_cache", Control::FLUSH),
        ("update_weights", Control::UPDATE_PART),
        ("finish_weight_update", Control::END_UPDATE),
        ("reload_weights", Control::UPDATE),
        ("update_weight_version", Control::NAME_WEIGHTS),
        ("release_kv_cache_memory", Control::PAUSE_AND_FLUSH),
        ("sleep", Control::PAUSE_AND_FLUSH),
        // A pause clears the cache unless it is told not to.
        ("pause", Control::PAUSE_AND_FLUSH),
        ("wake_up", Control::RESUME),
        ("resume", Control::RESUME),
        ("abort_requests", Control::abort("request_ids", true)),
    ],
    ..Dialect::PLAIN
};

fn description(body: &[u8]) -> Option<Description> {
    let conversion = Conversion::of_vllm(&json(body)?);
    Some(Description {
        launch_name: None,
        conversion,
        features: VLLM.features,
        context: None,
        cache: CacheSize::default(),
    })
}

/// The size of the host cache is in GiB here, so this tells only that there is one.
fn cache_config(config: &Series) -> Option<Metric> {
    let blocks = || Some(CacheSize::of_blocks(config.number("num_gpu_blocks")?, config.number("block_size")?));
    let on_gpu = CacheSize::on_gpu(config.number("kv_cache_size_tokens")).or(blocks().unwrap_or_default());
    let offloads = config.number("kv_offloading_size").is_some_and(|gib| gib > 0.0);
    Some(Metric::Cache(CacheSize {
        host: offloads.then_some(HostCache::UnknownSize),
        is_off: config.label("enable_prefix_caching") == Some("False"),
        ..on_gpu
    }))
}

/// There is a series for each tier, from the rank's first step on.
fn offload_config(config: &Series) -> Option<Metric> {
    Some(Metric::Cache(match config.label("tier") {
        None | Some(HOST_TIER) => CacheSize::on_host(config.number("cpu_kv_cache_size_tokens")),
        Some(_) => CacheSize { has_storage: true, ..CacheSize::default() },
    }))
}

fn whole_engine(body: &[u8], key: &str, if_set: Condition) -> Option<Conditions> {
    let is_set = json(body)?[key].as_bool()?;
    Some(if is_set { Conditions::from([(None, if_set)]) } else { Conditions::new() })
}

/// The ranks have their numbers across all nodes, as in the metrics.
fn faulted_ranks(body: &[u8]) -> Option<Conditions> {
    let status = json(body)?;
    let rank = |engine: &Value| Some((u32::try_from(engine["id"].as_u64()?).ok()?, engine["status"] == "healthy"));
    let ranks: BTreeMap<_, _> = status["engines"].as_array()?.iter().filter_map(rank).collect();
    let first = ranks.keys().next().copied().unwrap_or(0);

    let mut faulted = Conditions::new();
    for (rank, is_healthy) in &ranks {
        if !is_healthy {
            faulted.insert(Some(rank - first), Condition::Faulted);
        }
    }
    if !ranks.is_empty() && faulted.len() == ranks.len() {
        faulted.insert(None, Condition::Faulted);
    }
    Some(faulted)
}

/// vLLM has a series for each set of adapters that it has worked with, whose value is when it last did.
/// An idle adapter stays loaded until its place is needed, so earlier sets fill the places that are left.
fn adapters(mut series: Vec<Series>) -> Vec<String> {
    series.retain(|series| series.value.is_finite());
    series.sort_by(|a, b| b.value.total_cmp(&a.value));
    let Some(newest) = series.first() else { return Vec::new() };
    let places = newest.label("max_lora").and_then(|places| places.parse().ok()).unwrap_or(0).min(MAX_ADAPTERS);

    let mut loaded = Vec::new();
    let mut seen = HashSet::new();
    for (age, series) in series.iter().enumerate() {
        let most = if age == 0 { MAX_ADAPTERS } else { places };
        for name in series.label("running_lora_adapters").unwrap_or_default().split(',').map(str::trim) {
            if loaded.len() >= most {
                break;
            }
            if (1..=MAX_ADAPTER_NAME_BYTES).contains(&name.len()) && seen.insert(name) {
                loaded.push(unescape(name));
            }
        }
    }
    loaded
}

/// The answer is keyed by global rank. Under hybrid balancing, a node's first rank is addressed as 0.
fn event_sources(body: &[u8]) -> Option<BTreeMap<u32, EventSource>> {
    let answer = json(body)?;
    let configs: BTreeMap<u32, &Value> =
        answer.as_object()?.iter().filter_map(|(rank, config)| Some((rank.parse().ok()?, config))).collect();
    let first = *configs.keys().next()?;
    let source = |(rank, config): (u32, &Value)| {
        let is_on = config["enable_kv_cache_events"] != false && config["publisher"] != "null";
        if !is_on {
            return None;
        }
        let events = Endpoint::from_json(&config["endpoint"])?;
        Some((rank - first, EventSource { events, replay: Endpoint::from_json(&config["replay_endpoint"]) }))
    };
    Some(configs.into_iter().filter_map(source).collect())
}

/// The prefill/decode handoff: prefill runs first, and its reply tells decode where to fetch the cache.
pub mod handoff {
    use super::{Bytes, Edit, Prompt, Route, top_level_field};

    const TRANSFER: &[&str] = &["kv_transfer_params"];
    const REMOTE_DECODE: &str = r#"{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,"remote_host":null,"remote_port":null}"#;

    /// A cache is handed to one consumer, and prefill's reply describes one prompt.
    pub fn is_possible(prompt: &Prompt) -> bool {
        prompt.samples() == 1 && prompt.batch().is_none_or(|prompts| prompts <= 1)
    }

    pub fn prefill_edits(route: Route, prompt: &Prompt) -> Vec<Edit<'static>> {
        let mut edits = vec![
            Edit::Set(&["stream"], "false"),
            Edit::Remove(&["stream_options"]),
            Edit::Remove(&["min_tokens"]),
            Edit::Set(TRANSFER, REMOTE_DECODE),
        ];
        match route {
            // Only decode's reply is the client's to come back to.
            Route::Responses => edits.extend([
                Edit::Set(&["max_output_tokens"], "1"),
                Edit::Set(&["store"], "false"),
                Edit::Remove(&["background"]),
            ]),
            Route::TokenGenerate => {
                edits.push(Edit::Set(&["sampling_params", "max_tokens"], "1"));
                edits.push(Edit::Remove(&["sampling_params", "min_tokens"]));
            }
            _ => edits.push(Edit::Set(&["max_tokens"], "1")),
        }
        if prompt.has_key("max_completion_tokens") {
            edits.push(Edit::Set(&["max_completion_tokens"], "1"));
        }
        edits
    }

    /// The object is opaque: its fields vary with the connector and its version.
    pub fn transfer_params(prefill_reply: Bytes) -> Option<String> {
        top_level_field(prefill_reply, TRANSFER[0]).filter(|json| json != "null")
    }

    pub fn decode_edit(transfer_params: &str) -> Edit<'_> {
        Edit::Set(TRANSFER, transfer_params)
    }
}
