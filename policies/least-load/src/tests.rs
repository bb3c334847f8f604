use pointsman_sdk::testing::{assert_always_routes, assert_shares, tally};

use super::*;

#[test]
fn always_routes() {
    assert_always_routes(&mut LeastLoad);
}

#[test]
fn load_is_compared_per_weight() {
    let workers = Workers::new(3).with_in_flight([3, 8, 5]).with_weights([1, 4, 1]);
    assert_eq!(LeastLoad.select(&Request::default(), &workers), Decision::route(1, "least_load"));
    assert_eq!(workers.annotation("load").unwrap(), [3.0, 2.0, 5.0]);
}

#[test]
fn ties_are_shared() {
    let workers = Workers::new(3).with_in_flight([1, 2, 1]);
    assert_shares(&tally(&mut LeastLoad, &workers, 10_000, |_| Request::default()), &[0.5, 0.0, 0.5]);
}
