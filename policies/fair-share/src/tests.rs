use pointsman_sdk::configure_filter;
use pointsman_sdk::testing::set_now_ms;

use super::*;

#[test]
fn it_keeps_the_workers_with_room_and_caps_a_tenant_that_has_no_cap_of_its_own() {
    let mut filter: FairShare = configure_filter(r#"{"max_in_flight": 2, "tenant_max_in_flight": 5}"#).unwrap();
    let (plain, capped) = (Request::default(), Request::default().with_tenant_max_in_flight(9.0));
    assert_eq!(filter.apply(&plain, &Workers::new(2).with_in_flight([2, 1])), Verdict::Keep(vec![false, true]));
    assert_eq!(filter.apply(&capped, &Workers::new(2)), Verdict::KeepAll);
    assert_eq!((plain.tenant_cap(), capped.tenant_cap()), (Some(5.0), None));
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
fn a_tenant_with_a_queue_leaves_the_last_slots_of_a_large_batch_to_the_others() {
    let mut capacities = Capacities::default();
    let mut room = |in_flight: u32, waiting, has_backlog| {
        let workers = Workers::new(1).with_in_flight([in_flight]).with_gauge("running", [Some(100.0)]);
        capacities.room(&workers.with_gauge("waiting", [Some(waiting)]), None, has_backlog)[0]
    };
    assert!(!room(101, 1.0, false));
    assert_eq!([room(97, 0.0, true), room(98, 0.0, true), room(99, 0.0, false)], [true, false, true]);
}
