//! The size of each engine's prefix cache, and its hits.

use serde_json::{Value, json};

use super::*;
use crate::gauges::{CacheHits, CacheSize, HostCache};

/// The GPU's tokens in the captured page of vLLM.
const VLLM_TOKENS: u64 = 23_296;
const IMPOSSIBLE: [&str; 7] = ["NaN", "-1", "+Inf", "-Inf", "1e300", "x", ""];

pub fn totals(asked: u32, found: u32) -> Option<CacheHits> {
    Some(CacheHits::Totals { asked: asked.into(), found: found.into() })
}

fn size(page: &str) -> Option<u64> {
    metrics(page).whole().cache().tokens()
}

fn described(engine: &str, page: &Value) -> CacheSize {
    (owned_by(engine).description[0].read)(page.to_string().as_bytes()).unwrap().cache
}

fn with(mut object: Value, more: &Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

fn vllm_offloading(gib: &str) -> String {
    fixture("vllm.txt").replace(r#"kv_offloading_size="None""#, &format!(r#"kv_offloading_size="{gib}""#))
}

fn offload_info(rank: u32, labels: &str) -> String {
    format!("vllm:kv_offload_config_info{{cpu_blocks_per_chunk=\"1\",engine=\"{rank}\",{labels}}} 1.0\n")
}

#[test]
fn vllm_tells_the_tokens_on_its_gpu() {
    let with_labels = |labels| size(&format!(r#"vllm:cache_config_info{{block_size="16",{labels}}} 1"#));
    assert_eq!(size(&fixture("vllm.txt")), Some(VLLM_TOKENS));
    assert_eq!(with_labels(r#"num_gpu_blocks="10",kv_cache_size_tokens="None""#), Some(160));
    assert_eq!(with_labels(r#"num_gpu_blocks="None""#), None);
    assert_eq!(with_labels(""), None);
}

#[test]
fn a_cache_that_is_off_stays_off_whatever_another_page_says() {
    let page = fixture("vllm.txt").replace(r#"enable_prefix_caching="True""#, r#"enable_prefix_caching="False""#);
    let off = metrics(&page).whole().cache();
    let sized = CacheSize { gpu_tokens: Some(100), ..CacheSize::default() };
    assert_eq!([off.tokens(), off.or(sized).tokens(), sized.or(off).tokens()], [None; 3]);
}

#[test]
fn vllms_host_cache_counts_once_its_tokens_are_known() {
    assert_eq!(size(&vllm_offloading("0.0")), Some(VLLM_TOKENS));
    assert_eq!(metrics(&vllm_offloading("4.0")).whole().cache().host, Some(HostCache::UnknownSize));
    assert_eq!(size(&vllm_offloading("4.0")), None);

    for (tokens, expected) in [("90000", Some(90_000)), ("100", Some(VLLM_TOKENS)), ("None", None), ("-5", None)] {
        let info = offload_info(0, &format!(r#"cpu_kv_cache_size_tokens="{tokens}""#));
        for page in [vllm_offloading("4.0"), fixture("vllm.txt")] {
            assert_eq!([size(&format!("{page}\n{info}")), size(&format!("{info}{page}"))], [expected; 2], "{tokens}");
        }
    }
}

#[test]
fn a_tier_behind_vllms_host_cache_makes_the_size_unknown() {
    let host = offload_info(0, r#"cpu_kv_cache_size_tokens="90000",tier="0:primary""#) + &fixture("vllm.txt");
    assert_eq!(size(&host), Some(90_000));
    assert_eq!(size(&(offload_info(0, r#"cpu_kv_cache_size_tokens="",tier="1:fs""#) + &host)), None);
}

#[test]
fn each_rank_has_its_own_cache_and_hits_and_the_engine_has_their_sum() {
    let host = |rank| offload_info(rank, r#"cpu_kv_cache_size_tokens="90000""#);
    let ranks = fixture("vllm.txt") + "\n" + &fixture("vllm.txt").replace(r#"engine="0""#, r#"engine="1""#) + "\n";
    let workers = metrics(&(ranks.clone() + &host(0) + &host(1))).of_workers(&[Some(0), Some(1), None]);
    let told: Vec<_> = workers.iter().map(|worker| (worker.cache().tokens(), worker.hits())).collect();
    let rank = (Some(90_000), totals(1297, 1024));
    assert_eq!(told, [rank, rank, (Some(180_000), totals(2594, 2048))]);

    assert_eq!(size(&ranks), Some(2 * VLLM_TOKENS));
    assert_eq!(size(&(ranks + &host(0))), None, "the second rank has yet to tell its host cache");
}

#[test]
fn vllms_hits_are_those_of_all_tiers() {
    let external = r#"external_prefix_cache_hits_total{engine="0",model_name="smol"} "#;
    let page = |hits: u32| fixture("vllm.txt").replace(&format!("{external}0.0"), &format!("{external}{hits}"));
    assert_eq!(metrics(&page(0)).whole().hits(), totals(1297, 1024));
    assert_eq!(metrics(&page(200)).whole().hits(), totals(1297, 1224));
    assert_eq!(metrics(&page(200).replace("_total{", "{")).whole().hits(), totals(1297, 1224));
    assert_eq!(metrics(&page(9000)).whole().hits(), totals(1297, 1297));

    let busy = "vllm:prefix_cache_queries_total 4e+09\nvllm:prefix_cache_hits_total 3e+09";
    assert_eq!(metrics(busy).whole().hits(), totals(4_000_000_000, 3_000_000_000));
}

#[test]
fn an_impossible_size_or_counter_is_unknown() {
    for bad in IMPOSSIBLE {
        for page in [
            format!(r#"vllm:cache_config_info{{block_size="{bad}",num_gpu_blocks="{bad}"}} 1"#),
            format!(r#"vllm:cache_config_info{{kv_cache_size_tokens="{bad}"}} 1"#),
            format!("vllm:prefix_cache_queries_total {bad}\nvllm:prefix_cache_hits_total 1"),
            format!("vllm:prefix_cache_queries_total 1\nvllm:prefix_cache_hits_total {bad}"),
            format!("sglang:max_total_num_tokens {bad}\nsglang:realtime_tokens_total 5"),
            format!("trtllm_kv_cache_max_blocks {bad}\ntrtllm_kv_cache_tokens_per_block {bad}"),
        ] {
            let whole = metrics(&page).whole();
            assert_eq!((whole.cache().tokens(), whole.hits()), (None, None), "{page}");
        }
    }
}

#[test]
fn sglangs_flags_say_what_lies_behind_its_gpu() {
    let plain = json!({"max_total_num_tokens": 1000, "dp_size": 1, "hicache_ratio": 2.0, "hicache_size": 0,
        "hicache_storage_backend": null, "radix_cache_backend": null});
    let tokens = |base: &Value, flags: Value| described("sglang", &with(base.clone(), &flags)).tokens();
    assert_eq!(tokens(&plain, json!({})), Some(1000));
    for unknown in [
        json!({"disable_radix_cache": true}),
        json!({"enable_lmcache": true}),
        json!({"radix_cache_backend": "flexkv"}),
        json!({"enable_unified_cache_external_linker": true}),
        json!({"enable_kv_cache_sharding": true}),
        json!({"dp_size": 2}),
        json!({"max_total_num_tokens": -1}),
    ] {
        assert_eq!(tokens(&plain, unknown.clone()), None, "{unknown}");
    }

    let tiered = with(plain, &json!({"enable_hierarchical_cache": true}));
    let in_gb = |gib: f64| json!({"hicache_size": 100, "internal_states": [{"memory_usage": {"kvcache": gib}}]});
    for (flags, expected) in [
        (json!({}), Some(2000)),
        (json!({"hicache_ratio": 0.2}), Some(1000)),
        (json!({"internal_states": [{"hicache_ratio": 1.5}]}), Some(1500)),
        (in_gb(20.0), Some(4656)),
        (in_gb(0.0), None),
        (json!({"hicache_size": 100}), None),
        (json!({"hicache_ratio": null}), None),
        (json!({"hicache_ratio": -2}), None),
        (json!({"hicache_ratio": 1e300}), None),
        (json!({"hicache_storage_backend": "mooncake"}), None),
    ] {
        assert_eq!(tokens(&tiered, flags.clone()), expected, "{flags}");
    }
}

#[test]
fn sglangs_description_fits_each_rank_and_the_whole_engine() {
    let info = json!({"max_total_num_tokens": 5, "dp_size": 2, "enable_hierarchical_cache": true, "hicache_ratio": 3});
    let ranks =
        json!({"loads": [{"dp_rank": 0, "max_total_num_tokens": 5}, {"dp_rank": 1, "max_total_num_tokens": 6}]});
    let workers = loads(ranks.to_string().as_bytes()).unwrap().of_workers(&[Some(0), Some(1), Some(2), None]);
    let tokens = workers.iter().map(|worker| worker.cache().or(described("sglang", &info)).tokens());
    assert_eq!(Vec::from_iter(tokens), [Some(15), Some(18), None, Some(33)]);
}

#[test]
fn sglangs_hits_are_what_it_neither_computed_nor_has_waiting() {
    let load = json!({"dp_rank": 0, "num_running_reqs": 1, "total_received_tokens": 9000, "recent_cache_hit_rate": 0.0,
        "total_prefill_uncached_tokens": 2000, "num_used_tokens": 500, "num_total_tokens": 1500});
    let hits = |changes: Value| {
        let body = json!({"loads": [with(load.clone(), &changes)]});
        loads(body.to_string().as_bytes()).unwrap().whole().hits()
    };
    assert_eq!(hits(json!({})), totals(8000, 6000));
    assert_eq!(hits(json!({"recent_cache_hit_rate": 0.5})), totals(8000, 6000));
    assert_eq!(hits(json!({"num_total_tokens": 99_000})), totals(2000, 0));
    assert_eq!(hits(json!({"total_prefill_uncached_tokens": 0})), None, "a decode engine");
    for uncounted in [json!(0), json!(-1), json!(1e300), json!(null)] {
        let with_rate = |rate: f64| hits(json!({"total_received_tokens": uncounted, "recent_cache_hit_rate": rate}));
        assert_eq!([0.0, -1.0, 7.0].map(with_rate), [None; 3]);
        assert_eq!(with_rate(0.5), Some(CacheHits::RecentShare(0.5)));
    }
}

#[test]
fn an_engines_recent_share_is_the_mean_of_its_ranks() {
    let body = br#"[{"dp_rank": 0, "recent_cache_hit_rate": 0.25}, {"dp_rank": 1, "recent_cache_hit_rate": 0.75}]"#;
    assert_eq!(loads(body).unwrap().whole().hits(), Some(CacheHits::RecentShare(0.5)));
}

#[test]
fn sglangs_metrics_fill_in_what_its_older_route_lacks() {
    let copy = |tp_rank: u32| {
        let labels = format!(r#"dp_rank="0",tp_rank="{tp_rank}""#);
        format!(
            "sglang:max_total_num_tokens{{{labels}}} 1000\n\
             sglang:hicache_host_total_tokens{{{labels}}} 3000\n\
             sglang:realtime_tokens_total{{{labels},mode=\"prefill_compute\"}} 30\n\
             sglang:realtime_tokens_total{{{labels},mode=\"prefill_cache\"}} 70\n\
             sglang:realtime_tokens_total{{{labels},mode=\"decode\"}} 999\n"
        )
    };
    let mut report = loads(br#"[{"dp_rank": 0, "num_reqs": 8}]"#).unwrap();
    report.take_kv_usage(&metrics(&(copy(0) + &copy(1))));
    let whole = report.whole();
    assert_eq!((whole.cache().tokens(), whole.hits()), (Some(3000), totals(100, 70)));

    let with_storage = CacheSize { has_storage: true, ..CacheSize::default() };
    assert_eq!(whole.cache().or(with_storage).tokens(), None);
}

#[test]
fn llamacpp_does_not_tell_the_size_of_its_cache() {
    let cache = |slots: u32| {
        described("llamacpp", &json!({"default_generation_settings": {"n_ctx": 4096}, "total_slots": slots}))
    };
    assert_eq!([1, 2, 4].map(|slots| cache(slots).gpu_tokens), [Some(4096), None, None]);
    assert_eq!([1, 2, 4].map(|slots| cache(slots).tokens()), [None; 3]);
}

#[test]
fn only_newer_builds_of_llamacpp_count_hits() {
    assert_eq!(metrics(&fixture("llama.txt")).whole().hits(), None);
    let newer = fixture("llama.txt") + "\nllamacpp:prompt_tokens_cached_total 51";
    assert_eq!(metrics(&newer).whole().hits(), totals(200, 51));
}

#[test]
fn trtllm_tells_its_blocks() {
    assert_eq!(size("trtllm_kv_cache_max_blocks 10\ntrtllm_kv_cache_tokens_per_block 32"), Some(320));
}
