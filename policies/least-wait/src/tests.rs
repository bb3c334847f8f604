use pointsman_sdk::testing::{assert_always_routes, assert_shares, routed, tally};

use super::*;

fn prompt(tokens: u32) -> Request {
    Request::default().with_prompt_tokens(tokens).with_body(r#"{"stream": true}"#).with_can_hold(true)
}

fn fleet(count: usize) -> Workers {
    Workers::new(count).with_prefill_rate(vec![10; count])
}

fn busy(count: usize, queue_ms: u32) -> Workers {
    fleet(count).with_prefill_wait_ms(vec![queue_ms; count])
}

fn chosen(workers: &Workers) -> usize {
    routed(&mut LeastWait::default(), &prompt(10_000), workers)
}

/// A policy that has seen the rates change.
fn taught() -> LeastWait {
    LeastWait { first_rate: Some(8.0), ..LeastWait::default() }
}

#[test]
fn always_routes() {
    assert_always_routes(&mut LeastWait::default());
}

#[test]
fn the_cost_adds_the_queue_the_prefill_and_the_delay_to_others() {
    let workers = fleet(2)
        .with_prefill_wait_ms([50, 0])
        .with_cached_tokens([8_000, 0])
        .with_in_flight([2, 4])
        .with_weights([1, 2]);
    assert_eq!(chosen(&workers), 0);
    assert_eq!(workers.annotation("cost").unwrap(), [50.0 + 200.0 + 1_400.0, 1_000.0 + 3_200.0 + 1_400.0]);
}

#[test]
fn a_cached_prompt_is_worth_a_short_queue_but_not_a_long_one() {
    let queued = |ms| fleet(2).with_cached_tokens([10_000, 0]).with_prefill_wait_ms([ms, 0]);
    assert_eq!([chosen(&queued(4_900)), chosen(&queued(5_100))], [0, 1]);
}

#[test]
fn a_hot_prefix_spreads_sooner_than_a_session_leaves_home() {
    let crowded = || fleet(4).with_cached_tokens([10_000, 0, 0, 0]).with_in_flight([8, 0, 0, 0]);
    assert_ne!(chosen(&crowded()), 0);
    assert_eq!(chosen(&crowded().with_session_home(Some(0))), 0);
}

#[test]
fn workers_of_nearly_one_speed_share_evenly_and_a_much_faster_one_is_preferred() {
    let similar = Workers::new(3).with_prefill_rate([9, 10, 11]);
    assert_shares(&tally(&mut taught(), &similar, 6_000, |_| prompt(10_000)), &[1.0 / 3.0; 3]);
    assert_eq!(chosen(&Workers::new(3).with_prefill_rate([10, 30, 10])), 1);
}

#[test]
fn behind_busy_workers_shorter_prompts_are_first_in_line() {
    let decisions = [5_000, 20_000].map(|tokens| taught().select(&prompt(tokens), &busy(2, 1_000)));
    assert_eq!(decisions, [Decision::Hold(500.0), Decision::Hold(2_000.0)]);
}

#[test]
fn nothing_is_held_in_vain_or_without_bound() {
    let long = || prompt(5_000);
    for (case, mut policy, request, workers) in [
        ("rates are guesses", LeastWait::default(), long(), busy(2, 1_000)),
        ("one worker", taught(), long(), busy(1, 1_000)),
        ("a short queue", taught(), long(), busy(2, 200)),
        ("instant replies", taught(), long(), busy(2, 5).with_prefill_rate([9_000, 9_000])),
        ("a short prompt", taught(), prompt(2_000), busy(2, 1_000)),
        ("no stream", taught(), long().with_body("{}"), busy(2, 1_000)),
        ("no room", taught(), long().with_can_hold(false), busy(2, 1_000)),
        ("a burst", taught(), long().with_others_held(8_u32), busy(2, 1_000)),
        ("out of patience", taught(), long().with_held_ms(5_000), busy(2, 1_000)),
        ("out of time", taught(), prompt(100_000).with_held_ms(30_000), busy(2, 1_000)),
    ] {
        assert!(matches!(policy.select(&request, &workers), Decision::Route { .. }), "{case}");
    }
}

#[test]
fn the_decode_pool_is_balanced_by_load_alone() {
    let workers = busy(2, 1_000).with_worker_type("decode").with_cached_tokens([1000, 0]).with_in_flight([2, 1]);
    assert_eq!(taught().select(&prompt(5_000), &workers), Decision::route(1, "decode_load"));
}

#[test]
fn what_others_sent_adds_to_our_own_count() {
    let workers = |ours| fleet(2).with_in_flight([0, ours]).with_gauge("external", [Some(5.0), None]);
    assert_eq!([chosen(&workers(4)), chosen(&workers(6))], [1, 0]);
    assert_eq!(chosen(&workers(6).with_gauge("waiting", [Some(1.0), None])), 1);
    assert_eq!(chosen(&workers(4).with_worker_type("decode")), 1);
}

#[test]
fn reports_of_our_own_traffic_change_no_cost() {
    let ours = || fleet(2).with_in_flight([9, 2]).with_cached_tokens([8_000, 0]);
    let gauges = [("running", [5.0, 2.0]), ("waiting", [4.0, 0.0]), ("external", [0.0; 2]), ("kv-usage", [0.9, 0.1])];
    let reported =
        gauges.into_iter().fold(ours(), |workers, (name, values)| workers.with_gauge(name, values.map(Some)));
    let silent = ours();
    assert_eq!(chosen(&reported), chosen(&silent));
    assert_eq!(reported.annotation("cost"), silent.annotation("cost"));
}

#[test]
fn full_memory_outweighs_a_cached_prompt_unless_the_others_are_nearly_as_full() {
    let workers = |other| fleet(2).with_cached_tokens([10_000, 0]).with_gauge("kv-usage", [Some(0.99), other]);
    assert_eq!([None, Some(0.5), Some(0.92)].map(|other| chosen(&workers(other))), [1, 1, 0]);
    assert_eq!(chosen(&workers(None).with_in_flight([0, 9]).with_worker_type("decode")), 1);
}

#[test]
fn a_worker_that_other_replicas_may_be_choosing_loses_a_tie_but_not_a_cached_prompt() {
    let contested = || fleet(2).with_gauge("unheard-tokens", [Some(3000.0), Some(0.0)]);
    assert_eq!([chosen(&contested()), chosen(&contested().with_cached_tokens([8_000, 0]))], [1, 0]);
}

#[test]
fn a_filters_penalty_is_weighed_against_the_wait_that_it_would_cost() {
    for pool in ["regular", "decode"] {
        for (in_flight, expected) in [(1, 0), (20, 1)] {
            let workers = Workers::new(2).with_worker_type(pool).with_in_flight([in_flight, 0]);
            workers.penalize(&[0.0, 500.0]);
            assert_eq!(
                pointsman_sdk::testing::routed(&mut LeastWait::default(), &Request::default(), &workers),
                expected
            );
        }
    }
}

#[test]
fn an_adapter_goes_where_it_is_loaded_unless_that_worker_is_much_busier() {
    let request = Request::default().with_prompt_tokens(100).with_adapter("tuned".to_owned());
    for pool in ["regular", "decode"] {
        let chosen = |in_flight: u32| {
            let workers = Workers::new(2).with_worker_type(pool).with_adapter_loaded([false, true]);
            pointsman_sdk::testing::routed(&mut LeastWait::default(), &request, &workers.with_in_flight([0, in_flight]))
        };
        assert_eq!([chosen(3), chosen(5)], [1, 0]);
    }
}
