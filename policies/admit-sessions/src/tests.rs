use super::*;

/// Two caches of 100,000 tokens, with these resident, as a session of 30,000 finds them.
fn fleet(resident: [u32; 2]) -> Workers {
    let sized = Workers::new(2).with_kv_capacity([100_000; 2]).with_own_tokens([30_000; 2]);
    sized.with_resident_tokens(resident).with_residency_ms(20_000.0).with_prefill_rate([0.1; 2])
}

/// Another session of 30,000 has waited that long for the first worker.
fn with_waiter(workers: Workers, ms: f64) -> Workers {
    workers.with_waiting_tokens([30_000.0]).with_waiting_ms([ms]).with_waiting_workers([0])
}

fn new() -> Request {
    Request::default().with_prompt_tokens(30_000).with_hold_left_ms(240_000.0).with_return_share(1.0)
}

fn resident() -> Request {
    new().with_session_turns(3).with_session_resident_ms(100_000.0).with_session_tokens(30_000)
}

fn apply(request: &Request, workers: &Workers) -> Verdict {
    AdmitSessions::default().apply(request, workers)
}

const FULL: [u32; 2] = [90_000, 95_000];
const WAITS: Verdict = Verdict::Hold(0.0);

#[test]
fn a_new_session_gets_a_worker_with_room_to_grow_or_waits() {
    assert_eq!(apply(&new(), &fleet([0, 0])), Verdict::KeepAll);
    assert_eq!(apply(&new(), &fleet([69_000, 65_000])), Verdict::Keep(vec![false, true]));
    assert_eq!(apply(&new(), &fleet(FULL)), WAITS);
    assert_eq!(apply(&new(), &fleet([90_000, 60_000]).with_leaving_tokens([0, 30_000])), WAITS);
}

#[test]
fn a_session_that_fits_well_passes_an_older_one_until_that_ones_turn_has_come() {
    let first = Verdict::Keep(vec![true, false]);
    assert_eq!(apply(&new(), &with_waiter(fleet([55_000, 95_000]), 1000.0)), first);
    assert_eq!(apply(&new(), &with_waiter(fleet([65_000, 95_000]), 1000.0)), WAITS);
    assert_eq!(apply(&new(), &with_waiter(fleet([55_000, 95_000]), 240_000.0)), WAITS);
}

#[test]
fn a_resident_gives_up_its_turn_once_a_waiters_has_come_unless_it_is_on_its_last() {
    let at_home = |ms| with_waiter(fleet(FULL).with_inferred_home(0), ms);
    assert_eq!(apply(&resident(), &at_home(1000.0)), Verdict::Keep(vec![true, false]));
    let request = resident();
    assert_eq!(apply(&request, &at_home(240_000.0)), WAITS);
    assert_eq!(request.line().unwrap().0, "another turn");
    assert_eq!(apply(&resident().with_return_share(0.0), &at_home(240_000.0)), Verdict::Keep(vec![true, false]));
}

#[test]
fn a_session_takes_the_room_of_those_that_must_yield_to_it() {
    assert_eq!(apply(&new(), &fleet(FULL).with_yielding_tokens([0, 40_000])), Verdict::Keep(vec![false, true]));
}

#[test]
fn a_request_that_is_not_expected_back_waits_only_briefly_and_only_for_running_requests() {
    for share in [None, Some(0.0), Some(0.5)] {
        let once = new().with_return_share(share);
        assert_eq!(apply(&once, &fleet(FULL)), Verdict::KeepAll);
        assert_eq!(apply(&once, &fleet(FULL).with_active_tokens(FULL)), WAITS);
        assert_eq!(apply(&once.with_held_ms(ONE_OFF_MS), &fleet(FULL).with_active_tokens(FULL)), Verdict::KeepAll);
    }
}

#[test]
fn at_the_limit_a_session_goes_where_it_evicts_least() {
    assert_eq!(apply(&new().with_hold_left_ms(0.0), &fleet(FULL)), Verdict::Keep(vec![true, false]));
}

#[test]
fn nothing_waits_where_waiting_would_gain_nothing() {
    for workers in [
        fleet(FULL).with_residency_ms(0.0),
        fleet(FULL).with_eviction_share(0.0),
        fleet(FULL).with_kv_capacity([0, 0]),
        fleet(FULL).with_own_tokens([2000; 2]),
    ] {
        assert_eq!(apply(&new(), &workers), Verdict::KeepAll);
    }
}
