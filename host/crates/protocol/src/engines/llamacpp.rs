//! llama.cpp's server.

use super::dialect::Dialect;
use crate::gauges::Metric;

pub static LLAMACPP: Dialect = Dialect {
    name: "llamacpp",
    metric_prefix: "llamacpp",
    metrics: &[
        ("requests_processing", |_| Some(Metric::Running)),
        ("requests_deferred", |_| Some(Metric::Waiting)),
        ("kv_cache_usage_ratio", |_| Some(Metric::KvUsage)),
    ],
    ..Dialect::PLAIN
};
