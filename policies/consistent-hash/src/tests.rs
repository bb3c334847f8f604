use pointsman_sdk::testing::{assert_always_routes, assert_shares, routed, tally};

use super::*;

fn named(name: &str, branch: &'static str) -> Option<(u64, &'static str)> {
    Some((hash(name.as_bytes()), branch))
}

#[test]
fn always_routes() {
    assert_always_routes(&mut ConsistentHash);
}

#[test]
fn each_source_of_a_key_outranks_those_after_it() {
    let mut request = Request::default().with_text("hello");
    assert_eq!(key(&request), named("hello", "prompt_key"));
    for (body, name) in [
        (r#"{"user_id": 7}"#, "7"),
        (r#"{"user_id": 7, "session_id": "s"}"#, "s"),
        (r#"{"session_id": "s", "user": "u"}"#, "u"),
        (r#"{"user": "u", "session_params": {"session_id": "p"}}"#, "p"),
    ] {
        request = request.with_body(body);
        assert_eq!(key(&request), named(name, "body_key"));
    }
    for header in ["x-trace-id", "x-request-id", "x-correlation-id", "x-tenant-id", "x-user-id", "x-session-id"] {
        request = request.with_header(header, header);
        assert_eq!(key(&request), named(header, "header_key"));
    }
    assert_eq!(key(&request.with_session("mine")), named("mine", "session_key"));
}

#[test]
fn empty_and_null_values_are_no_key() {
    let request = Request::default().with_header("x-user-id", "").with_body(r#"{"user": null, "user_id": ""}"#);
    let workers = Workers::new(2).with_in_flight([1, 0]);
    assert_eq!(ConsistentHash.select(&request, &workers), Decision::route(1, "no_routing_key"));
}

#[test]
fn a_session_stays_whatever_its_prompt_and_the_load() {
    let request = Request::default().with_session("mine");
    let home = routed(&mut ConsistentHash, &request, &Workers::new(8));
    let busy = Workers::new(8).with_in_flight((0..8).map(|worker| if worker == home { 1000 } else { 0 }));
    assert_eq!(tally(&mut ConsistentHash, &busy, 20, |turn| request.clone().with_text(turn.to_string()))[home], 20);
}

#[test]
fn prompts_with_a_long_shared_start_spread_by_weight() {
    let prompt = |last| Request::default().with_tokens((0..300).chain([last]));
    assert_shares(&tally(&mut ConsistentHash, &Workers::new(2).with_weights([1, 3]), 10_000, prompt), &[0.25, 0.75]);
}
