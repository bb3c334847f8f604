use pointsman_sdk::configure;
use pointsman_sdk::testing::{assert_always_routes, assert_shares, routed, tally};

use super::*;

fn question(number: u32) -> Request {
    Request::default().with_text(format!("question {number}"))
}

#[test]
fn always_routes() {
    assert_always_routes(&mut PrefixHash::default());
}

#[test]
fn prompts_spread_by_weight() {
    let served = tally(&mut PrefixHash::default(), &Workers::new(3).with_weights([1, 1, 2]), 10_000, question);
    assert_shares(&served, &[0.25, 0.25, 0.5]);
}

#[test]
fn the_key_is_so_many_tokens_or_four_times_as_many_characters() {
    let mut policy: PrefixHash = configure(r#"{"prefix_token_count": 8}"#).unwrap();
    let mut homes = |request: &dyn Fn(u32) -> Request| {
        tally(&mut policy, &Workers::new(3), 24, request).iter().filter(|&&served| served > 0).count()
    };
    let text = |shared, last| Request::default().with_text("🙂".repeat(shared) + &char::from(last as u8).to_string());
    assert_eq!(homes(&|last| text(31, last)), 3);
    assert_eq!(homes(&|last| text(32, last)), 1);
    assert_eq!(homes(&|last| Request::default().with_tokens((0..7).chain([last]))), 3);
    assert_eq!(homes(&|last| Request::default().with_tokens((0..8).chain([last]))), 1);
    assert_eq!(homes(&|number| question(number).with_tokens([1, 2, 3])), 1, "tokens win over text");
}

#[test]
fn an_empty_prompt_goes_to_the_least_loaded() {
    let workers = Workers::new(3).with_in_flight([2, 3, 1]);
    assert_eq!(PrefixHash::default().select(&Request::default(), &workers), Decision::route(2, "no_routing_key"));
}

#[test]
fn an_overloaded_worker_is_passed_over_for_the_next_choice() {
    let mut policy = PrefixHash::default();
    for request in (0..50).map(question) {
        let home = routed(&mut policy, &request, &Workers::new(4));
        let others: Vec<usize> = (0..4).filter(|&worker| worker != home).collect();
        let next = others[routed(&mut policy, &request, &Workers::numbered(others.clone()))];
        let loaded = |at_home, elsewhere| {
            Workers::new(4).with_in_flight((0..4).map(|worker| if worker == home { at_home } else { elsewhere }))
        };
        // An average of 4 is bounded by the margin, and one of 120 by the factor.
        for (limit, elsewhere) in [(14, 1), (150, 110)] {
            assert_eq!(policy.select(&request, &loaded(limit, elsewhere)), Decision::route(home, "ring_hit"));
            let walked = policy.select(&request, &loaded(limit + 1, elsewhere));
            assert_eq!(walked, Decision::route(next, "load_balance_walk"));
        }
    }
}

#[test]
fn a_heavier_worker_may_carry_more() {
    let workers = Workers::new(2).with_weights([3, 1]).with_in_flight([300, 100]);
    let decisions = (0..50).map(|number| PrefixHash::default().select(&question(number), &workers));
    assert!(decisions.into_iter().all(|decision| matches!(decision, Decision::Route { branch: "ring_hit", .. })));
}

#[test]
fn a_burst_on_one_prefix_stays_within_the_bound() {
    let mut in_flight = [0; 4];
    for _ in 0..120 {
        in_flight[routed(&mut PrefixHash::default(), &question(0), &Workers::new(4).with_in_flight(in_flight))] += 1;
    }
    assert_eq!(in_flight.iter().max(), Some(&40), "{in_flight:?}");
}

#[test]
fn senseless_settings_are_refused() {
    for (key, value) in [("prefix_token_count", "0"), ("load_factor", "0.9"), ("balance_abs_threshold", "-1")] {
        let refusal = configure::<PrefixHash>(&format!(r#"{{"{key}": {value}}}"#)).unwrap_err();
        assert!(refusal.contains(key), "{refusal}");
    }
}
