//! Dynamo's frontend.

use http::HeaderMap;
use serde_json::{Value, json};

use super::cache::totals;
use super::*;
use crate::prompt::Prompt;
use crate::reserved;

/// The tokens of each mocker in the captured pages.
const BACKEND_TOKENS: u64 = 4096 * 64;

fn whole(page: &str) -> Figures {
    metrics(page).whole()
}

/// The busy page, with another value in one series.
fn busy_with(name: &str, value: &str) -> String {
    let start = format!("dynamo_frontend_{name}{{");
    let changed = |line: &str| if line.starts_with(&start) { format!("{start}}} {value}") } else { line.to_owned() };
    fixture("dynamo.txt").lines().map(changed).collect::<Vec<_>>().join("\n")
}

#[test]
fn it_is_known_by_its_metrics_and_not_by_its_owner() {
    let (dialect, _) = read_load("/metrics", fixture("dynamo-unused.txt").as_bytes()).unwrap();
    assert_eq!((dialect.name, owned_by(dialect.name).name), ("dynamo", "dynamo"));
    assert_eq!(owned_by("nvidia").name, UNKNOWN.name);
    assert!(read_load("/metrics", b"dynamo_component_inflight_requests 1").is_none());
}

#[test]
fn each_request_is_either_running_or_waiting() {
    assert_eq!(load_of(whole(&fixture("dynamo.txt"))), figures(1, 11, None));
    assert_eq!(load_of(whole(&fixture("dynamo-unused.txt"))), figures(0, 0, None));
    assert_eq!(load_of(whole(&busy_with("queued_requests", "13"))), figures(0, 12, None));
    let older = fixture("dynamo.txt").replace("active_requests", "other");
    assert_eq!(load_of(whole(&older)), figures(1, 11, None));
}

#[test]
fn its_cache_is_that_of_the_backends_that_have_served() {
    let tokens = |page: &str| whole(page).cache().tokens();
    assert_eq!(tokens(&fixture("dynamo-unused.txt")), Some(BACKEND_TOKENS));
    assert_eq!(tokens(&fixture("dynamo.txt")), Some(BACKEND_TOKENS));
    let two = fixture("dynamo-two-backends.txt");
    assert_eq!(tokens(&two), Some(2 * BACKEND_TOKENS));
    assert_eq!(tokens(&two.replacen("\"decode\"", "\"prefill\"", 1)), Some(BACKEND_TOKENS));
}

#[test]
fn with_several_models_requests_add_up_and_the_cache_is_unknown() {
    let both = whole(&(fixture("dynamo.txt") + &fixture("dynamo.txt").replace("\"m\"", "\"n\"")));
    assert_eq!((load_of(both), both.cache().tokens()), (figures(2, 22, None), None));
}

#[test]
fn its_hits_count_only_while_both_sums_cover_the_same_requests() {
    assert_eq!(whole(&fixture("dynamo.txt")).hits(), None);
    assert_eq!(whole(&fixture("dynamo-unused.txt")).hits(), None);
    let none_running = busy_with("queued_requests", "12");
    assert_eq!(whole(&none_running).hits(), totals(509_000, 233_856));
    let unreported = none_running.replace("cached_tokens_count{model=\"m\"} 20", "cached_tokens_count{model=\"m\"} 0");
    assert_eq!(whole(&unreported).hits(), None);
}

#[test]
fn an_impossible_value_is_unknown_and_spares_the_others() {
    for bad in ["NaN", "-1", "+Inf", "1e300", "x", ""] {
        let no_active = whole(&busy_with("active_requests", bad));
        assert_eq!((no_active.running, no_active.waiting), (None, Some(11.0)), "{bad}");
        let no_queued = whole(&busy_with("queued_requests", bad));
        assert_eq!((no_queued.running, no_queued.waiting), (Some(12.0), None), "{bad}");
        assert_eq!(whole(&busy_with("model_total_kv_blocks", bad)).cache().tokens(), None, "{bad}");
        let no_sum = busy_with("cached_tokens_sum", bad).replace("} 11", "} 12");
        assert_eq!((whole(&no_sum).running, whole(&no_sum).hits()), (Some(0.0), None), "{bad}");
    }
}

#[test]
fn what_steers_its_router_is_reserved() {
    let body = json!({"prompt": "a", "nvext": {"backend_instance_id": 1, "metadata_upload": {"url": "u"},
        "greed_sampling": true, "agent_hints": {"priority": 9, "osl": 5}}});
    let prompt = Prompt::parse(Route::Completions, body.to_string().into()).unwrap();
    let left: Value = serde_json::from_slice(&prompt.splice(&reserved::removals(&prompt)).unwrap()).unwrap();
    assert_eq!(left, json!({"prompt": "a", "nvext": {"greed_sampling": true, "agent_hints": {"osl": 5}}}));

    let mut headers = HeaderMap::new();
    for name in ["x-dynamo-request-priority", "x-dp-rank", "x-dynamo-meta-policy-class", "x-dynamo-session-id"] {
        headers.insert(name, 1.into());
    }
    reserved::remove_headers(&mut headers);
    assert_eq!(Vec::from_iter(headers.keys()), ["x-dynamo-session-id"]);
}
