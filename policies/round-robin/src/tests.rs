use pointsman_sdk::configure;
use pointsman_sdk::testing::{assert_always_routes, assert_shares, routed, tally};

use super::*;

#[test]
fn always_routes() {
    assert_always_routes(&mut configure::<RoundRobin>("{}").unwrap());
}

#[test]
fn every_round_visits_every_worker_once() {
    for (count, weight) in [(1, 1.0), (4, 1.0), (7, 0.3), (64, 49.0)] {
        let (mut policy, workers) = (RoundRobin::default(), Workers::new(count).with_weights(vec![weight; count]));
        for _ in 0..200 {
            assert_eq!(tally(&mut policy, &workers, count as u32, |_| Request::default()), vec![1; count]);
        }
    }
}

#[test]
fn turns_follow_weights() {
    let workers = Workers::new(3).with_weights([0.5, 1.5, 3.0]);
    assert_shares(&tally(&mut RoundRobin::default(), &workers, 200, |_| Request::default()), &[0.1, 0.3, 0.6]);
}

#[test]
fn models_and_pools_do_not_take_each_others_turns() {
    let mut policy = RoundRobin::default();
    let mut served = [[0; 4]; 4];
    for _ in 0..40 {
        for (rotation, (model, pool)) in
            [("a", "prefill"), ("a", "decode"), ("b", "prefill"), ("b", "decode")].into_iter().enumerate()
        {
            let workers = Workers::new(4).with_worker_type(pool);
            served[rotation][routed(&mut policy, &Request::default().with_model(model), &workers)] += 1;
        }
    }
    assert_eq!(served, [[10; 4]; 4]);
}

#[test]
fn retries_keep_the_other_workers_even() {
    let mut policy = RoundRobin::default();
    let mut served = [0; 3];
    for _ in 0..90 {
        match routed(&mut policy, &Request::default(), &Workers::new(4)) {
            0 => served[routed(&mut policy, &Request::default(), &Workers::numbered(1..4))] += 1,
            worker => served[worker - 1] += 1,
        }
    }
    assert_eq!(served, [30; 3]);
}

#[test]
fn state_is_bounded_however_many_models_come() {
    let mut policy = RoundRobin::default();
    tally(&mut policy, &Workers::new(2), MAX_ROTATIONS as u32 + 9, |n| Request::default().with_model(n.to_string()));
    assert!(policy.last_turns.len() <= MAX_ROTATIONS);
}
