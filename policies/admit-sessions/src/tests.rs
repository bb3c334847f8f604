use pointsman_sdk::testing::set_now_ms;

use super::*;

/// Two caches of 100,000 tokens, with these resident, as a session of 30,000 finds them.
fn fleet(resident: [u32; 2]) -> Workers {
    let sized = Workers::new(2).with_kv_capacity([100_000; 2]).with_own_tokens([30_000; 2]);
    sized.with_resident_tokens(resident).with_residency_ms(20_000.0).with_prefill_rate([0.1; 2])
}

fn new(ticket: u64) -> Request {
    Request::default().with_ticket(ticket).with_prompt_tokens(30_000).with_hold_left_ms(240_000.0)
}

fn resident(ticket: u64) -> Request {
    new(ticket).with_session_resident_ms(100_000.0).with_session_tokens(30_000).with_session_pause_ms(1000.0)
}

const FULL: [u32; 2] = [90_000, 95_000];

#[test]
fn a_new_session_gets_a_worker_with_room_or_waits_behind_those_before_it() {
    let mut filter = AdmitSessions::default();
    assert_eq!(filter.apply(&new(1), &fleet([0, 0])), Verdict::KeepAll);
    assert_eq!(filter.apply(&new(1), &fleet([90_000, 0])), Verdict::Keep(vec![false, true]));
    assert_eq!(filter.apply(&new(2), &fleet(FULL)), Verdict::Hold(0.0));
    set_now_ms(5.0);
    assert_eq!(filter.apply(&new(3), &fleet([90_000, 0])), Verdict::Hold(5.0));
    filter.finished(&Outcome::default().with_ticket(2_u64));
    assert_eq!(filter.apply(&new(3), &fleet([90_000, 0])), Verdict::Keep(vec![false, true]));
}

#[test]
fn one_resident_gives_up_its_turn_once_a_waiter_nears_the_limit() {
    let (mut filter, at_home) = (AdmitSessions::default(), fleet(FULL).with_inferred_home(0));
    filter.apply(&new(1).with_hold_left_ms(90_000.0), &fleet(FULL));
    set_now_ms(1000.0);
    assert_eq!(filter.apply(&resident(2), &at_home), Verdict::Keep(vec![true, false]));
    set_now_ms(95_000.0);
    let third = resident(3);
    assert_eq!(filter.apply(&third, &at_home), Verdict::Hold(95_000.0));
    assert_eq!(third.line().unwrap().0, "another turn");
    assert_eq!(filter.apply(&resident(4), &at_home), Verdict::Keep(vec![true, false]));
}

#[test]
fn at_the_limit_a_session_goes_where_it_evicts_least() {
    let verdict = AdmitSessions::default().apply(&new(1).with_hold_left_ms(0.0), &fleet(FULL));
    assert_eq!(verdict, Verdict::Keep(vec![true, false]));
}

#[test]
fn nothing_waits_where_waiting_would_gain_nothing() {
    for workers in [
        fleet(FULL).with_residency_ms(0.0),
        fleet(FULL).with_eviction_share(0.0),
        fleet(FULL).with_kv_capacity([0, 0]),
        fleet(FULL).with_own_tokens([2000; 2]),
    ] {
        assert_eq!(AdmitSessions::default().apply(&new(1), &workers), Verdict::KeepAll);
    }
}
