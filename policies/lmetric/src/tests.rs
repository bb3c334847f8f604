use pointsman_sdk::testing::assert_always_routes;

use super::*;

#[test]
fn always_routes() {
    assert_always_routes(&mut LMetric);
}

#[test]
fn the_cost_is_prefill_work_times_batch_per_weight() {
    let workers = Workers::new(3)
        .with_prefill_tokens([0, 50, 200])
        .with_cached_tokens([0, 90, 0])
        .with_in_flight([2, 3, 1])
        .with_weights([1, 1, 2]);
    let request = Request::default().with_prompt_tokens(100);
    assert_eq!(LMetric.select(&request, &workers), Decision::route(1, "least_product"));
    assert_eq!(workers.annotation("cost").unwrap(), [300.0, 240.0, 300.0]);
}

#[test]
fn a_prompt_cached_everywhere_goes_to_the_smallest_batch() {
    let workers = Workers::new(3).with_cached_tokens([64; 3]).with_in_flight([9, 5, 2]);
    LMetric.select(&Request::default().with_prompt_tokens(64), &workers);
    assert_eq!(workers.annotation("cost").unwrap(), [10.0, 6.0, 3.0]);
}
