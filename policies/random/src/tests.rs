use pointsman_sdk::testing::{assert_always_routes, assert_shares, tally};

use super::*;

#[test]
fn always_routes() {
    assert_always_routes(&mut Random);
}

#[test]
fn draws_follow_weights_and_ignore_load() {
    let workers = Workers::new(3).with_weights([1, 3, 6]).with_in_flight([0, 0, 500]);
    assert_shares(&tally(&mut Random, &workers, 10_000, |_| Request::default()), &[0.1, 0.3, 0.6]);
}
