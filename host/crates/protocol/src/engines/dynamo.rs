//! Dynamo's frontend, as of 1.6. It is a router itself, with one or more backends behind it.
//!
//! Its models are owned by `nvidia`, as are those of NVIDIA's other servers. Those would ignore or refuse a salt in
//! `nvext`, so only its metrics identify it.

use super::dialect::Dialect;
use super::features::{Features, PriorityScale};
use super::habits::{Habits, OutputIds};
use super::routes::{Inference, Routes};
use crate::gauges::{CacheSize, Figures, HitCounters, LoadReport, Sample, Series, count, samples, total};
use crate::reply::StreamUsage;

/// This field overrides a top-level `cache_salt`, which `/v1/responses` and `/v1/messages` do not read at all.
const SALT: &[&str] = &["nvext", "cache_salt"];

/// Dynamo answers a chat or a completion that has a top-level `priority` with 400.
const ROUTES: Routes = Routes {
    inference: &[
        Inference::at("/v1/chat/completions").salt_at(SALT),
        Inference::at("/v1/completions").salt_at(SALT),
        Inference::at("/v1/responses").salt_at(SALT),
        Inference::at("/v1/messages").salt_at(SALT),
        Inference::at("/v1/embeddings"),
        Inference::at("/v1/rerank"),
        Inference::at("/v1/classify").salt(),
        Inference::at("/v1/pooling").salt(),
    ],
    utility: &[
        "/v1/messages/count_tokens",
        "/v1/responses/input_tokens",
        "/v1/audio/speech",
        "/v1/images/generations",
        "/v1/images/edits",
        "/v1/videos",
    ],
    reads: &["/live"],
    ..Routes::NONE
};

pub static DYNAMO: Dialect = Dialect {
    name: "dynamo",
    routes: ROUTES,
    features: Features {
        priorities: Some(PriorityScale { ordinary: 0, is_lowest_first: false, is_required: false }),
        ..Features::PLAIN
    },
    stream_usage: StreamUsage::Continuous,
    continuation: Some(Habits {
        completion_limit: None,
        output_ids: OutputIds::InNvext,
        text_lags_tokens: true,
        trims_messages: true,
        lasting_penalties: &[],
        aborts_at_exit: false,
    }),
    salt_header: Some("x-tenant-id"),
    priority_header: Some("x-dynamo-request-priority"),
    reserved_fields: &[
        &["nvext", "backend_instance_id"],
        &["nvext", "prefill_worker_id"],
        &["nvext", "decode_worker_id"],
        &["nvext", "dp_rank"],
        &["nvext", "prefill_dp_rank"],
        &["nvext", "routing_constraints"],
        &["nvext", "router"],
        &["nvext", "agent_hints", "priority"],
        &["nvext", "agent_hints", "strict_priority"],
        &["nvext", "agent_hints", "latency_sensitivity"],
        // Tokens that take the place of the prompt.
        &["nvext", "token_data"],
        // An address that the backend writes to.
        &["nvext", "metadata_upload"],
    ],
    reserved_headers: &[
        "x-dynamo-worker-instance-id",
        "x-dynamo-prefill-instance-id",
        "x-dynamo-dp-rank",
        "x-dynamo-prefill-dp-rank",
        "x-dynamo-request-priority",
        "x-dynamo-request-strict-priority",
        "x-dynamo-meta-*",
        "x-worker-instance-id",
        "x-prefill-instance-id",
        "x-dp-rank",
        "x-prefill-dp-rank",
        "x-data-parallel-rank",
    ],
    metric_prefix: "dynamo_frontend",
    read_metrics: Some(load),
    ..Dialect::PLAIN
};

/// The frontend's lines of a page, each with the rest of its name.
struct Metrics<'a>(Vec<(&'a [u8], Sample<'a>)>);

impl<'a> Metrics<'a> {
    /// None stands for a line that is malformed.
    fn series(&self, name: &str) -> impl Iterator<Item = Option<Series<'a>>> {
        self.0.iter().filter(move |(own, _)| *own == name.as_bytes()).map(|(_, sample)| sample.parse())
    }

    /// The sum over all models. A model has no series before its first request, so no series means 0.
    fn sum(&self, name: &str) -> Option<f64> {
        self.series(name).try_fold(0.0, |sum, series| total(sum + total(series?.value)?))
    }

    /// The value of the only series. None if there are several models.
    fn only(&self, name: &str) -> Option<f64> {
        let mut all = self.series(name);
        let first = all.next()??;
        all.next().is_none().then_some(first.value)
    }
}

fn load(page: &[u8]) -> LoadReport {
    let own = samples(page).filter_map(|sample| Some((DYNAMO.own_metric(sample.name())?, sample)));
    let metrics = Metrics(own.collect());

    // Older releases have only the second name.
    let has_active = metrics.series("active_requests").next().is_some();
    let active = metrics.sum(if has_active { "active_requests" } else { "inflight_requests" });
    // A request is queued until its first token, and is active all the while.
    let waiting = metrics.sum("queued_requests").map(|queued| queued.min(active.unwrap_or(queued)));
    let running = active.map(|active| active - waiting.unwrap_or(0.0));

    let figures = Figures {
        running: running.and_then(count),
        waiting: waiting.and_then(count),
        cache: cache_size(&metrics).unwrap_or_default(),
        hit_counters: if running == Some(0.0) { hits(&metrics).unwrap_or_default() } else { HitCounters::default() },
        ..Figures::default()
    };
    LoadReport { ranks: [(None, figures)].into(), ..LoadReport::default() }
}

/// The blocks are those of one backend. A backend has a series of its own once it has served a request, but that
/// names no model. `/health` is no help: it also lists the backends of other frontends.
fn cache_size(metrics: &Metrics) -> Option<CacheSize> {
    let blocks = metrics.only("model_total_kv_blocks")?;
    let block_tokens = metrics.only("model_kv_cache_block_size")?;
    let served = metrics.series("worker_last_input_sequence_tokens").flatten();
    let backends = served.filter(|series| series.label("worker_type") != Some("prefill")).count().max(1);
    Some(CacheSize::of_blocks(blocks * backends as f64, block_tokens))
}

/// A prompt counts at its first token, and its cached tokens at its last. So the two sums cover the same requests
/// only while none is running. Some backends never report cached tokens.
fn hits(metrics: &Metrics) -> Option<HitCounters> {
    let asked = metrics.sum("input_sequence_tokens_sum")?;
    let found = metrics.sum("cached_tokens_sum")?;
    (metrics.sum("cached_tokens_count")? > 0.0).then(|| HitCounters::of_totals(asked, found))
}
