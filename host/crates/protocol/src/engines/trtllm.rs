//! TensorRT-LLM, served by itself or by Triton.

use super::dialect::Dialect;
use super::routes::{Inference, Routes};
use crate::gauges::{Metric, Series};

pub static TRTLLM: Dialect = Dialect {
    name: "trtllm",
    routes: Routes {
        inference: &[
            Inference::at("/v1/chat/completions"),
            Inference::at("/v1/completions"),
            Inference::at("/v1/responses"),
        ],
        reads: &["/version", "/health_generate"],
        ..Routes::NONE
    },
    reserved_fields: &[&["disaggregated_params"]],
    metric_prefix: "trtllm",
    metrics: &[
        ("num_requests_running", |_| Some(Metric::Running)),
        ("num_requests_waiting", |_| Some(Metric::Waiting)),
        ("kv_cache_utilization", |_| Some(Metric::KvUsage)),
        ("kv_cache_max_blocks", |_| Some(Metric::KvBlocks)),
        ("kv_cache_tokens_per_block", |_| Some(Metric::BlockTokens)),
    ],
    load_routes: &["/metrics", "/prometheus/metrics"],
    ..Dialect::PLAIN
};

pub static TRITON: Dialect = Dialect {
    name: "triton",
    metric_prefix: "nv_trt_llm",
    metrics: &[("request_metrics", by_label), ("kv_cache_block_metrics", by_label)],
    has_series_per_model: true,
    ..Dialect::PLAIN
};

/// Triton has one name for many figures.
fn by_label(series: &Series) -> Option<Metric> {
    match series.label("request_type").or_else(|| series.label("kv_cache_block_type"))? {
        "scheduled" => Some(Metric::Running),
        "waiting" => Some(Metric::Waiting),
        "fraction" => Some(Metric::KvUsage),
        _ => None,
    }
}
