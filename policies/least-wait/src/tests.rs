use pointsman_sdk::testing::{assert_always_routes, routed};

use super::*;

fn prompt() -> Request {
    Request::default().with_prompt_tokens(1000)
}

#[test]
fn always_routes() {
    assert_always_routes(&mut LeastWait);
}

#[test]
fn the_cost_adds_queue_prefill_and_batch() {
    let workers = Workers::new(2)
        .with_prefill_wait_ms([50, 0])
        .with_cached_tokens([800, 0])
        .with_prefill_rate([10, 20])
        .with_in_flight([2, 4])
        .with_weights([1, 2]);
    assert_eq!(LeastWait.select(&prompt(), &workers), Decision::route(0, "least_wait"));
    assert_eq!(workers.annotation("cost").unwrap(), [50.0 + 60.0 + 20.0, 150.0 + 20.0]);
}

#[test]
fn a_cached_prompt_is_worth_a_short_queue_but_not_a_long_one() {
    let queued = |ms| Workers::new(2).with_cached_tokens([1000, 0]).with_prefill_wait_ms([ms, 0]);
    assert_eq!(routed(&mut LeastWait, &prompt(), &queued(250)), 0);
    assert_eq!(routed(&mut LeastWait, &prompt(), &queued(350)), 1);
}

#[test]
fn the_decode_pool_is_balanced_by_load_alone() {
    let workers = Workers::new(2).with_worker_type("decode").with_cached_tokens([1000, 0]).with_in_flight([2, 1]);
    assert_eq!(LeastWait.select(&prompt(), &workers), Decision::route(1, "decode_load"));
}
