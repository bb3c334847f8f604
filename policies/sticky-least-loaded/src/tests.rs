use pointsman_sdk::testing::assert_always_routes;

use super::*;

fn decide(workers: Workers) -> Decision {
    StickyLeastLoaded.select(&Request::default().with_session("mine"), &workers)
}

#[test]
fn always_routes() {
    assert_always_routes(&mut StickyLeastLoaded);
}

#[test]
fn a_session_stays_on_its_worker_however_busy() {
    let workers = Workers::new(2).with_sessions([0, 90]).with_in_flight([0, 90]).with_session_home(1);
    assert_eq!(decide(workers), Decision::route(1, "session_home"));
}

#[test]
fn a_new_session_goes_where_there_are_fewest_per_weight() {
    let workers = Workers::new(3).with_sessions([3, 2, 4]).with_in_flight([0, 9, 5]);
    assert_eq!(decide(workers.clone()), Decision::route(1, "new_session"));
    assert_eq!(decide(workers.with_weights([1, 1, 4])), Decision::route(2, "new_session"));
}

#[test]
fn requests_in_flight_break_ties() {
    let workers = Workers::new(3).with_sessions([1, 1, 2]).with_in_flight([4, 3, 0]);
    assert_eq!(StickyLeastLoaded.select(&Request::default(), &workers), Decision::route(1, "no_session"));
}
