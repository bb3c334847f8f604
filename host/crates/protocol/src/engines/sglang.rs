//! SGLang, from 0.5.16 to 1.0.1.

mod cache;

use std::collections::BTreeMap;

use memchr::memmem;
use serde_json::Value;

use super::conversion::{Conversion, is_before};
use super::dialect::{Condition, Conditions, Control, Description, Dialect, Page, json};
use super::features::{CacheReport, Features, PriorityScale};
use super::habits::{Habits, OutputIds};
use super::routes::{Inference, Routes};
use crate::gauges::{CacheSize, Figures, LoadReport, Metric, count, share};
use crate::kv_events::{Endpoint, EventSource};
use crate::prompt::{Document, Edit, Prompt};
use crate::reply::StreamUsage;

/// Before this release, `/generate` keeps prefixes apart only by `extra_key`.
const GENERATE_TAKES_SALT_SINCE: [u32; 3] = [0, 5, 18];

/// The lists of jobs, `GET /v1/videos` and `GET /v1/meshes`, show every client's, so they are no plain reads.
const ROUTES: Routes = Routes {
    inference: &[
        Inference::at("/v1/chat/completions").salt().priority(),
        Inference::at("/v1/completions").salt().priority(),
        Inference::at("/v1/responses").salt().priority(),
        Inference::at("/v1/messages").salt(),
        Inference::at("/generate").salt().priority(),
        Inference::at("/api/chat"),
        Inference::at("/api/generate"),
        Inference::at("/v1/embeddings").priority(),
        Inference::at("/v2/embed").priority(),
        Inference::at("/encode").priority(),
        Inference::at("/v1/classify").priority(),
        Inference::at("/classify").priority(),
        Inference::at("/v1/rerank"),
        Inference::at("/v1/score"),
        Inference::at("/v1/decisions"),
        Inference::at("/v1/systemone"),
        Inference::at("/invocations").salt().priority().wrapper(),
        Inference::at("/vertex_generate").salt_at(&["parameters", "cache_salt"]).wrapper(),
    ],
    utility: &[
        "/v1/tokenize",
        "/tokenize",
        "/v1/detokenize",
        "/detokenize",
        "/v1/messages/count_tokens",
        "/parse_function_call",
        "/separate_reasoning",
        "/api/show",
        "/open_session",
        "/close_session",
        "/v1/audio/transcriptions",
        "/v1/images/generations",
        "/v1/images/edits",
        "/v1/videos",
        "/v1/meshes",
    ],
    reads: &[
        "/",
        "/ping",
        "/ready",
        "/health_generate",
        "/model_info",
        "/get_model_info",
        "/v1/model_info",
        "/server_info",
        "/get_server_info",
        "/v1/loads",
        "/get_load",
        "/weight_version",
        "/get_weight_version",
        "/get_hicache_l3_cache_layout",
        "/v1/list_loras",
        "/api/tags",
    ],
    stored: &[
        "/v1/responses/{id}",
        "/v1/responses/{id}/cancel",
        "/v1/videos/{id}",
        "/v1/videos/{id}/content",
        "/v1/meshes/{id}",
        "/v1/meshes/{id}/content",
        "/v1/images/{id}/content",
    ],
};

/// `/vertex_generate` has the fields of `/generate` under `parameters`.
macro_rules! also_under_parameters {
    ($(&[$($key:literal),+],)*) => { &[$(&[$($key),+], &["parameters", $($key),+],)*] };
}

const RESERVED_FIELDS: &[&[&str]] = also_under_parameters![
    &["priority"],
    &["routed_dp_rank"],
    &["data_parallel_rank"],
    &["bootstrap_host"],
    &["bootstrap_port"],
    &["bootstrap_room"],
    &["bootstrap_pair_key"],
    &["decode_tp_size"],
    &["disagg_prefill_dp_rank"],
    &["kv_hints"],
    &["encoder_urls"],
    &["encoder_handoff"],
    &["need_wait_for_mm_inputs"],
    &["num_items_assigned"],
    &["http_worker_ipc"],
    &["custom_params", "supernode_peer"],
    &["sampling_params", "custom_params", "supernode_peer"],
];

/// Older releases have only `/get_server_info`.
const fn server_info<T>(read: fn(&[u8]) -> Option<T>) -> [Page<T>; 2] {
    [Page { route: "/server_info", read }, Page { route: "/get_server_info", read }]
}

pub static SGLANG: Dialect = Dialect {
    name: "sglang",
    default_model: Some("default"),
    names_adapters_by_base: true,
    renames_model: true,
    conversion: Conversion::SGLANG,
    description: &server_info(description),
    routes: ROUTES,
    features: Features { cache_report: CacheReport::Off, ..Features::PLAIN },
    reserved_fields: RESERVED_FIELDS,
    stream_usage: StreamUsage::Continuous,
    continuation: Some(Habits {
        completion_limit: Some(16),
        output_ids: OutputIds::InChoice,
        text_lags_tokens: false,
        trims_messages: false,
        lasting_penalties: &[],
        aborts_at_exit: false,
    }),
    reserved_headers: &["x-override-*", "x-sgl-supernode-peer", "x-data-parallel-rank"],
    health_waits_for_token: true,
    conditions: &[("/ready", readiness)],
    weight_version_route: Some("/model_info"),
    metric_prefix: "sglang",
    metrics: &[
        ("num_running_reqs", |_| Some(Metric::Running)),
        ("num_queue_reqs", |_| Some(Metric::Waiting)),
        ("token_usage", |_| Some(Metric::KvUsage)),
        ("max_total_num_tokens", |series| Some(Metric::Cache(CacheSize::on_gpu(Some(series.value))))),
        ("hicache_host_total_tokens", |series| Some(Metric::Cache(CacheSize::on_host(Some(series.value))))),
        ("realtime_tokens_total", cache::prompt_tokens),
    ],
    // SGLang's own routes are current, while its metrics are set only now and then.
    load_routes: &["/v1/loads", "/get_load", "/metrics"],
    load_route_without_kv_usage: Some("/get_load"),
    read_loads: loads,
    rank_count: &server_info(|body| rank_count(&json(body)?)),
    // One name or the other, by version. `/generate` reads no header for it.
    rank_fields: &[&["routed_dp_rank"], &["data_parallel_rank"]],
    event_sources: &server_info(event_sources),
    flush_route: Some("/flush_cache"),
    controls: &[
        ("flush_cache", Control::FLUSH),
        ("update_weights_from_disk", Control::UPDATE),
        ("update_weights*", Control::UPDATE_PART),
        ("plugin_weight_update", Control::UPDATE_PART),
        ("end_weight_update", Control::END_UPDATE),
        ("update_weight_version", Control::NAME_WEIGHTS),
        ("release_memory*", Control::PAUSE_AND_FLUSH),
        ("resume_memory*", Control::RESUME),
        ("pause_generation", Control::PAUSE),
        ("continue_generation", Control::RESUME),
        ("abort_request", Control::abort("rid", false)),
    ],
    ..Dialect::PLAIN
};

fn description(body: &[u8]) -> Option<Description> {
    let info = json(body).filter(Value::is_object)?;
    Some(Description {
        launch_name: info["served_model_name"].as_str().map(str::to_owned),
        cache: cache::size(&info),
        conversion: Conversion::of_sglang(&info),
        features: features(&info),
        context: None,
    })
}

fn features(info: &Value) -> Features {
    let priorities = PriorityScale {
        ordinary: info["default_priority_value"].as_i64().unwrap_or(0),
        is_lowest_first: info["schedule_low_priority_values_first"] == true,
        is_required: true,
    };
    Features {
        cache_report: if info["enable_cache_report"] == true { CacheReport::On } else { CacheReport::Off },
        priorities: (info["enable_priority_scheduling"] == true).then_some(priorities),
        streams_increments: info["incremental_streaming_output"] == true,
        has_radix_sessions: info["enable_session_radix_cache"] == true,
        generate_salt_field: is_before(info, &GENERATE_TAKES_SALT_SINCE).then_some(&["extra_key"]),
    }
}

/// A 503 does not say whether the engine is paused or has made no token lately. Either way, it queues requests.
fn readiness(status: u16, _: &[u8]) -> Option<Conditions> {
    match status {
        200 => Some(Conditions::new()),
        503 => Some(Conditions::from([(None, Condition::Paused)])),
        _ => None,
    }
}

/// Before `attn_dp_size` existed, `dp_size` counted attention ranks too.
fn rank_count(info: &Value) -> Option<u32> {
    let ranks = info["dp_size"].as_u64()?.saturating_mul(info["attn_dp_size"].as_u64().unwrap_or(1));
    Some(u32::try_from(ranks).unwrap_or(u32::MAX))
}

/// Reads `/v1/loads` or `/get_load`.
fn loads(body: &[u8]) -> Option<LoadReport> {
    let body = json(body)?;
    let mut report = LoadReport::default();
    for entry in body.get("loads").unwrap_or(&body).as_array()? {
        let figures = rank_figures(entry);
        let rank = entry["dp_rank"].as_u64().and_then(|rank| rank.try_into().ok());
        if figures != Figures::default()
            && let Some(place) = report.rank(rank)
        {
            *place = figures;
        }
    }
    (body.get("loads").is_some() || !report.ranks.is_empty()).then_some(report)
}

fn rank_figures(entry: &Value) -> Figures {
    let number = |key: &str| entry[key].as_f64();
    let waiting = number("num_waiting_reqs").and_then(count);
    let total = || number("num_reqs").or(number("num_total_reqs"));
    let running = number("num_running_reqs").or_else(|| Some(total()? - waiting.unwrap_or(0.0)));
    let used = || Some(number("num_used_tokens")? / number("max_total_num_tokens")?);
    Figures {
        running: running.and_then(count),
        waiting,
        kv_usage: number("token_usage").or_else(used).and_then(share),
        cache: CacheSize::on_gpu(number("max_total_num_tokens")),
        hit_counters: cache::hits(entry),
        ..Figures::default()
    }
}

/// Newer versions describe their publisher. All repeat their `--kv-events-config`, which alone names the replay.
fn event_sources(body: &[u8]) -> Option<BTreeMap<u32, EventSource>> {
    let info = json(body)?;
    let config: Value = serde_json::from_str(info["kv_events_config"].as_str().unwrap_or_default()).unwrap_or_default();
    let told = &info["kv_events"];
    let described = || format!("{}:{}", told["endpoint_host"].as_str()?, told["endpoint_port_base"]).parse().ok();
    // With no wildcard the engine connects to that address, and does not listen on it.
    let configured = || {
        let events: Endpoint = config["endpoint"].as_str().unwrap_or("tcp://*:5557").parse().ok()?;
        (config["publisher"] == "zmq" && events.is_wildcard()).then_some(events)
    };
    let Some(events) = described().or_else(configured) else { return Some(BTreeMap::new()) };

    let replay = Endpoint::from_json(&config["replay_endpoint"]);
    let size = rank_count(told).max(rank_count(&info)).unwrap_or(1).min(u16::MAX.into());
    let source = |rank| {
        let replay = replay.as_ref().and_then(|replay| replay.of_rank(rank));
        Some((rank, EventSource { events: events.of_rank(rank)?, replay }))
    };
    Some((0..size).map_while(source).collect())
}

/// The prefill/decode handoff: both legs are sent at once, and meet in a room on prefill's bootstrap port.
pub struct Handoff {
    /// The JSON of `bootstrap_host`, `bootstrap_port` and `bootstrap_room`: lists, for a batch.
    bootstrap: [String; 3],
    prefill_rank: Option<String>,
    decode_rank: Option<String>,
}

impl Handoff {
    /// `ranks` are those of prefill and decode. `random` draws the rooms.
    pub fn new(prompt: &Prompt, host: &str, port: Option<u16>, ranks: [Option<u32>; 2], random: fn() -> u64) -> Self {
        /// A longer batch gets a single room too, so that its lists do not outgrow its prompts.
        const MAX_LISTED_ROOMS: usize = 65_536;
        // The engine repeats a list for each sample, rooms and all. From a single room it counts up.
        let listed = prompt.batch().filter(|&items| items <= MAX_LISTED_ROOMS && prompt.samples() == 1);
        let each = |value: &dyn Fn() -> Value| match listed {
            Some(items) => Value::from_iter((0..items).map(|_| value())).to_string(),
            None => value().to_string(),
        };
        // Older engines join host and port with a colon, and newer ones take either spelling.
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        // Counting up must not pass 2^63.
        let room = || (random() % (i64::MAX as u64 - u64::from(u32::MAX))).into();
        let [prefill_rank, decode_rank] = ranks.map(|rank| rank.map(|rank| rank.to_string()));
        Self {
            bootstrap: [each(&|| host.as_str().into()), each(&|| port.into()), each(&room)],
            prefill_rank,
            decode_rank,
        }
    }

    pub fn prefill_edits(&self) -> Vec<Edit<'_>> {
        self.edits(self.prefill_rank.as_deref())
    }

    pub fn decode_edits(&self) -> Vec<Edit<'_>> {
        self.edits(self.decode_rank.as_deref())
    }

    fn edits<'a>(&'a self, own_rank: Option<&'a str>) -> Vec<Edit<'a>> {
        let [host, port, room] = &self.bootstrap;
        let mut edits = vec![
            Edit::Set(&["bootstrap_host"], host),
            Edit::Set(&["bootstrap_port"], port),
            Edit::Set(&["bootstrap_room"], room),
        ];
        edits.extend(own_rank.map(|rank| Edit::Set(&["routed_dp_rank"], rank)));
        // Prefill needs it too, or it takes the room modulo its ranks for its own rank.
        edits.extend(self.prefill_rank.as_deref().map(|rank| Edit::Set(&["disagg_prefill_dp_rank"], rank)));
        edits
    }

    /// Only prefill has the prompt's log-probabilities.
    pub fn wants_logprobs(prompt: &Prompt) -> bool {
        prompt.field("/return_logprob").is_some_and(|value| value.contains("true"))
    }

    /// SGLang has sent status 200 before it looks at a request, so it refuses or aborts one with an ordinary event or
    /// result. `reply` is a stream as far as it has come, or a whole reply.
    pub fn has_failed(reply: &[u8], is_stream: bool) -> bool {
        let is_failure = |result: &[u8]| {
            let result = result.trim_ascii_start();
            result.starts_with(br#"{"error""#) || (memmem::find(result, b"\"abort\"").is_some() && is_abort(result))
        };
        if is_stream {
            reply.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data:")).any(is_failure)
        } else {
            is_failure(reply)
        }
    }
}

fn is_abort(result: &[u8]) -> bool {
    let Ok(document) = Document::parse(bytes::Bytes::copy_from_slice(result)) else { return false };
    let root = document.root();
    root.elements_and_self().any(|result| {
        let choices = result.get("choices").into_iter().flat_map(|choices| choices.elements());
        let mut reasons =
            choices.map(|choice| choice.get("finish_reason")).chain([result.pointer("/meta_info/finish_reason/type")]);
        reasons.any(|reason| reason.is_some_and(|reason| reason.is("abort")))
    })
}
