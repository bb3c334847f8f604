//! llama.cpp's server.

use super::conversion::Conversion;
use super::dialect::{Description, Dialect, Page, json};
use crate::gauges::Metric;

/// Unless it is given `--parallel`, it has so many slots, and they share one cache.
const DEFAULT_SLOTS: u64 = 4;

pub static LLAMACPP: Dialect = Dialect {
    name: "llamacpp",
    conversion: Conversion::LLAMACPP,
    description: &[Page { route: "/props", read: description }],
    closes_after_stream: true,
    metric_prefix: "llamacpp",
    metrics: &[
        ("requests_processing", |_| Some(Metric::Running)),
        ("requests_deferred", |_| Some(Metric::Waiting)),
        ("kv_cache_usage_ratio", |_| Some(Metric::KvUsage)),
    ],
    ..Dialect::PLAIN
};

/// `n_ctx` is what one slot can use. It does not say whether its slots share that.
fn description(body: &[u8]) -> Option<Description> {
    let props = json(body)?;
    let (context, slots) = (props["default_generation_settings"]["n_ctx"].as_u64()?, props["total_slots"].as_u64()?);
    let kv_capacity = context.checked_mul(if slots == DEFAULT_SLOTS { 1 } else { slots });
    Some(Description { launch_name: None, conversion: Conversion::LLAMACPP, kv_capacity })
}
