use pointsman_sdk::configure;
use pointsman_sdk::testing::assert_always_routes;

use super::*;

fn fleet(cached: [u32; 3], in_flight: [u32; 3]) -> Workers {
    Workers::new(3).with_cached_tokens(cached).with_in_flight(in_flight)
}

fn decide(workers: Workers) -> Decision {
    CacheAware::default().select(&Request::default().with_prompt_tokens(100), &workers)
}

#[test]
fn always_routes() {
    assert_always_routes(&mut CacheAware::default());
}

#[test]
fn a_match_must_be_above_the_threshold() {
    assert_eq!(decide(fleet([31, 0, 0], [5, 2, 1])), Decision::route(0, "tree_match"));
    assert_eq!(decide(fleet([30, 0, 0], [5, 2, 1])), Decision::route(2, "min_load_fallback"));
}

#[test]
fn the_least_loaded_holder_of_the_longest_match_wins() {
    assert_eq!(decide(fleet([80, 80, 60], [5, 4, 0])), Decision::route(1, "tree_match"));
    assert_eq!(decide(fleet([80, 80, 60], [5, 4, 0]).with_weights([2, 1, 1])), Decision::route(0, "tree_match"));
}

#[test]
fn a_holder_spills_only_above_both_thresholds() {
    for (limit, others) in [(97, [2, 0]), (600, [301, 299])] {
        let loaded = |load| fleet([100, 0, 0], [load, others[0], others[1]]);
        assert_eq!(decide(loaded(limit)), Decision::route(0, "tree_match"));
        assert_eq!(decide(loaded(limit + 1)), Decision::route(2, "spill"));
    }
}

#[test]
fn senseless_settings_are_refused() {
    for (key, value) in [("cache_threshold", 1.1), ("balance_abs_threshold", -1.0), ("balance_rel_threshold", 0.5)] {
        assert!(configure::<CacheAware>(&format!(r#"{{"{key}": {value}}}"#)).unwrap_err().contains(key));
    }
}
