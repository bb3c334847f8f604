use pointsman_sdk::testing::{assert_always_routes, assert_shares, tally};

use super::*;

fn served(workers: Workers) -> Vec<u32> {
    tally(&mut PowerOfTwo, &workers, 10_000, |_| Request::default())
}

#[test]
fn always_routes() {
    assert_always_routes(&mut PowerOfTwo);
}

#[test]
fn a_worker_wins_the_pairs_in_which_it_is_less_loaded() {
    let served = served(Workers::new(3).with_in_flight([9, 1, 5]));
    assert_eq!(served[0], 0, "a worker was paired with itself");
    assert_shares(&served, &[0.0, 2.0 / 3.0, 1.0 / 3.0]);
}

#[test]
fn weights_count_in_the_draw_and_in_the_comparison() {
    assert_shares(&served(Workers::new(2).with_weights([1, 4])), &[0.2, 0.8]);
    assert_eq!(served(Workers::new(2).with_weights([1, 4]).with_in_flight([2, 7])), [0, 10_000]);
}
