use pointsman_sdk::configure_filter;
use pointsman_sdk::testing::set_now_ms;

use super::*;

fn one_at_a_time() -> FairShare {
    configure_filter(r#"{"max_in_flight": 1}"#).unwrap()
}

/// Holds all of them while the worker is full, and then frees it once for each. Gives their tenants as they go.
fn order(requests: impl Iterator<Item = Request>) -> String {
    let (mut filter, full) = (one_at_a_time(), Workers::new(1).with_in_flight([1]));
    let mut held = Vec::new();
    for (ticket, request) in (0u64..).zip(requests) {
        let request = request.with_ticket(ticket);
        let Verdict::Hold(number) = filter.apply(&request, &full) else { panic!("it was not held") };
        assert!(!request.skips_outcome());
        held.push((number, request));
    }
    held.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut gone = String::new();
    // The gateway offers only the first of each line.
    let is_first = |held: &[(f64, Request)], at: usize| at == 0 || held[at - 1].1.priority() != held[at].1.priority();
    let mut goes = |request| filter.apply(&request, &Workers::new(1)) == Verdict::KeepAll;
    while let Some(at) = (0..held.len()).find(|&at| is_first(&held, at) && goes(held[at].1.clone())) {
        gone += &held.remove(at).1.tenant().unwrap();
    }
    assert!(held.is_empty() && filter.classes.is_empty());
    gone
}

fn of(tenant: &str, weight: i32, tokens: i32) -> Request {
    Request::default().with_tenant(tenant, weight).with_prompt_tokens(tokens).with_max_output_tokens(0.0)
}

#[test]
fn tenants_share_by_weight_in_tokens() {
    let both = |a: Request, b: Request| order(vec![a; 4].into_iter().chain(vec![b; 4]));
    assert_eq!(both(of("a", 1, 100), of("b", 1, 100)), "abababab");
    assert_eq!(both(of("a", 1, 100), of("b", 4, 100)), "abbbbaaa");
    assert_eq!(both(of("a", 1, 400), of("b", 1, 100)), "abbbbaaa");
}

#[test]
fn a_higher_priority_goes_first_but_leaves_one_place_in_twenty() {
    let gone = order([of("l", 1, 1)].into_iter().chain(vec![of("h", 1, 1).with_priority(1); 30]));
    assert_eq!(gone.find('l'), Some(19));
}

#[test]
fn a_tenant_at_its_cap_waits_in_a_line_of_its_own_though_there_is_room() {
    let capped = of("a", 1, 1).with_tenant_max_in_flight(2.0).with_tenant_in_flight(2);
    assert!(matches!(one_at_a_time().apply(&capped, &Workers::new(1)), Verdict::Hold(_)));
    assert_eq!(capped.line().unwrap().0, "tenant a");
}

#[test]
fn a_limit_is_learned_from_the_engines_queue_and_raised_again_when_that_is_gone() {
    let mut capacities = Capacities::default();
    let mut has_room = |ms, in_flight: i32, waiting: f64| {
        set_now_ms(ms);
        let workers = Workers::new(1).with_in_flight([in_flight]).with_gauge("running", [Some(8.0)]);
        capacities.room(&workers.with_gauge("waiting", [Some(waiting)]), None, true)[0]
    };
    assert!(has_room(0.0, 20, 0.0) && !has_room(1000.0, 20, 12.0));
    assert!(has_room(2000.0, 7, 0.0) && !has_room(2000.0, 8, 0.0));
    assert!(has_room(3000.0, 8, 0.0) && !has_room(3000.0, 9, 0.0));
}

#[test]
fn a_queue_lowers_the_limit_only_when_it_lasts() {
    let mut capacities = Capacities::default();
    let mut has_room = |ms, running: f64, waiting: f64| {
        set_now_ms(ms);
        let workers = Workers::new(1).with_in_flight([7]).with_gauge("running", [Some(running)]);
        capacities.room(&workers.with_gauge("waiting", [Some(waiting)]), None, true)[0]
    };
    assert!(has_room(0.0, 8.0, 5.0) && has_room(1000.0, 7.0, 0.0));
    assert!(has_room(2000.0, 6.0, 1.0) && has_room(3000.0, 6.0, 1.0) && !has_room(4000.0, 6.0, 1.0));
}

#[test]
fn a_request_that_went_out_of_turn_does_not_send_newcomers_to_the_back() {
    let (mut filter, full) = (one_at_a_time(), Workers::new(1).with_in_flight([1]));
    let flood = |ticket: u64| of("flood", 1, 100).with_ticket(ticket);
    (0..9).for_each(|ticket| _ = filter.apply(&flood(ticket), &full));
    assert_eq!(filter.apply(&flood(8), &Workers::new(1)), Verdict::KeepAll);
    assert_eq!(filter.apply(&of("quiet", 1, 100).with_ticket(9u64), &full), Verdict::Hold(0.0));
}

#[test]
fn a_tenant_with_a_queue_leaves_the_last_slots_of_a_large_batch_to_the_others() {
    let mut capacities = Capacities::default();
    let mut room = |in_flight: u32, waiting, has_backlog| {
        let workers = Workers::new(1).with_in_flight([in_flight]).with_gauge("running", [Some(100.0)]);
        capacities.room(&workers.with_gauge("waiting", [Some(waiting)]), None, has_backlog)[0]
    };
    assert!(!room(101, 1.0, false));
    assert_eq!([room(97, 0.0, true), room(98, 0.0, true), room(99, 0.0, false)], [true, false, true]);
}
