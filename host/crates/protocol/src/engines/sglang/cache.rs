//! What SGLang tells of its prefix cache.

use serde_json::Value;

use super::rank_count;
use crate::gauges::{CacheSize, HitCounters, HostCache, Metric, PromptTokens, Series, share, total};

/// `--hicache-size` is in GB, and the memory of the GPU's cache is in GiB.
const GB_PER_GIB: f64 = 1.073_741_824;
/// Each of these puts a store of unknown size behind the cache.
const STORAGE_FLAGS: [&str; 3] = ["enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker"];

/// Reads `/server_info`.
pub fn size(info: &Value) -> CacheSize {
    // With sharding, this figure is one shard's. `/v1/loads` has the sum.
    let is_whole = rank_count(info).is_none_or(|ranks| ranks == 1) && info["enable_kv_cache_sharding"] != true;
    let gpu_tokens = if is_whole { info["max_total_num_tokens"].as_f64() } else { None };
    let has_host = info["enable_hierarchical_cache"] == true;
    CacheSize {
        host: has_host.then(|| host_ratio(info).map_or(HostCache::UnknownSize, HostCache::TimesGpu)),
        is_off: info["disable_radix_cache"] == true,
        has_storage: (has_host && info["hicache_storage_backend"].is_string())
            || STORAGE_FLAGS.iter().any(|flag| info[flag] == true)
            || matches!(info["radix_cache_backend"].as_str(), Some("lmcache" | "flexkv")),
        ..CacheSize::on_gpu(gpu_tokens)
    }
}

/// A scheduler lowers the default ratio until the cache fits in the host's memory, and only its own state shows that.
fn host_ratio(info: &Value) -> Option<f64> {
    let scheduler = &info["internal_states"][0];
    let ratio = match info["hicache_size"].as_f64().filter(|gb| *gb > 0.0) {
        Some(gb) => gb / (scheduler["memory_usage"]["kvcache"].as_f64()? * GB_PER_GIB),
        None => scheduler["hicache_ratio"].as_f64().or(info["hicache_ratio"].as_f64())?,
    };
    (ratio.is_finite() && ratio > 0.0).then_some(ratio)
}

/// Reads a series of `realtime_tokens_total`.
pub fn prompt_tokens(series: &Series) -> Option<Metric> {
    match series.label("mode")? {
        "prefill_compute" => Some(Metric::Prompt(PromptTokens::Computed)),
        "prefill_cache" => Some(Metric::Prompt(PromptTokens::Found)),
        _ => None,
    }
}

/// Reads a rank's entry in `/v1/loads`. Without `--enable-metrics` its recent rate stays 0, so a 0 means nothing.
pub fn hits(load: &Value) -> HitCounters {
    let recent_share = load["recent_cache_hit_rate"].as_f64().filter(|rate| *rate > 0.0).and_then(share);
    totals(load).unwrap_or(HitCounters::of_recent_share(recent_share))
}

/// SGLang does not count hits. But a token that it has received, and that neither waits nor was computed, was found.
fn totals(load: &Value) -> Option<HitCounters> {
    let tokens = |key: &str| total(load[key].as_f64()?);
    let (received, computed) = (tokens("total_received_tokens")?, tokens("total_prefill_uncached_tokens")?);
    // A decode engine computes no prompts. One of several ranks counts as received only the requests that name it.
    if computed == 0.0 || computed > received {
        return None;
    }
    let waiting = (tokens("num_total_tokens")? - tokens("num_used_tokens")?).max(0.0);
    let asked = (received - waiting).max(computed);
    Some(HitCounters::of_totals(asked, asked - computed))
}
