use pointsman_sdk::configure;
use pointsman_sdk::testing::{assert_always_routes, assert_shares, tally};

use super::*;

const UNTRACKED: &str = r#"{"track_prefill_tokens": false}"#;

fn policy(settings: &str) -> KvCost {
    configure(settings).unwrap()
}

/// The decision and costs for a prompt of 10 blocks. Worker 0 has 8 of them cached, 2 queued and 5 active.
fn decide(settings: &str, pool: &str) -> (Decision, Vec<f64>) {
    let workers = Workers::new(2)
        .with_worker_type(pool)
        .with_cached_tokens([128, 0])
        .with_prefill_tokens([32, 0])
        .with_active_tokens([80, 0]);
    let decision = policy(settings).select(&Request::default().with_prompt_tokens(160), &workers);
    (decision, workers.annotation("cost").unwrap())
}

#[test]
fn always_routes() {
    for settings in ["{}", UNTRACKED, r#"{"temperature": 1e-300}"#, r#"{"temperature": 2, "overlap_score_credit": 0}"#]
    {
        assert_always_routes(&mut policy(settings));
    }
}

#[test]
fn the_cost_is_uncached_prefill_plus_blocks_held() {
    for pool in ["regular", "prefill"] {
        assert_eq!(decide("{}", pool), (Decision::route(0, "prefill_cost"), vec![19.0, 20.0]));
    }
}

#[test]
fn credit_scales_and_never_makes_prefill_negative() {
    assert_eq!(decide(r#"{"overlap_score_credit": 0.5}"#, "regular").1, [23.0, 20.0]);
    assert_eq!(decide(r#"{"overlap_score_credit": 9}"#, "regular").1, [15.0, 20.0]);
}

#[test]
fn without_prefill_tracking_the_credit_comes_off_the_blocks_held() {
    for pool in ["regular", "decode"] {
        assert_eq!(decide(UNTRACKED, pool), (Decision::route(0, "decode_affinity"), vec![7.0, 10.0]));
    }
    assert_eq!(decide(r#"{"track_prefill_tokens": false, "overlap_score_credit": 9}"#, "regular").1, [0.0, 10.0]);
}

#[test]
fn with_neither_prefill_nor_credit_only_blocks_held_count() {
    let no_credit = r#"{"track_prefill_tokens": false, "overlap_score_credit": 0}"#;
    for (settings, pool) in [("{}", "decode"), (UNTRACKED, "prefill"), (no_credit, "regular")] {
        assert_eq!(decide(settings, pool), (Decision::route(1, "decode_load"), vec![15.0, 10.0]));
    }
}

#[test]
fn cost_is_compared_per_weight() {
    let workers = Workers::new(2).with_active_tokens([100, 300]).with_weights([1, 4]);
    assert_eq!(policy("{}").select(&Request::default(), &workers), Decision::route(1, "prefill_cost"));
}

#[test]
fn temperature_draws_dearer_workers_less_often() {
    let served = |workers| tally(&mut policy(r#"{"temperature": 1}"#), &workers, 10_000, |_| Request::default());
    // Odds of 1 to 1/e.
    assert_shares(&served(Workers::new(2).with_active_tokens([100, 5000])), &[0.731, 0.269]);
    assert_shares(&served(Workers::new(2)), &[0.5, 0.5]);
}

#[test]
fn negative_settings_are_refused() {
    for key in ["overlap_score_credit", "temperature"] {
        assert!(configure::<KvCost>(&format!(r#"{{"{key}": -1}}"#)).unwrap_err().contains(key));
    }
}
