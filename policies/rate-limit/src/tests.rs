use pointsman_sdk::configure_filter;
use pointsman_sdk::testing::Charge;

use super::*;

fn apply(settings: &str, request: &Request) -> Verdict {
    configure_filter::<RateLimit>(settings).unwrap().apply(request, &Workers::new(1))
}

fn tenant() -> Request {
    Request::default().with_tenant("blue", 1).with_prompt_tokens(30)
}

#[test]
fn a_request_that_fits_is_counted_and_told_what_is_left_of_the_tightest_limit() {
    let request = tenant().with_tenant_limit("tokens_per_minute", 1000).with_tenant_limit("tokens_per_day", 5000);
    let request = request.with_counter("rate_limit.tokens_per_day", "blue", 4900);
    assert_eq!(apply("{}", &request), Verdict::KeepAll);
    let effects = request.effects();
    assert_eq!(effects.charges.values().collect::<Vec<_>>(), [&Charge::ByUsage([1.0; 3]); 2]);
    assert_eq!(effects.reply_headers.values().collect::<Vec<_>>(), ["5000", "70", "24h0m0s"]);
}

#[test]
fn the_last_request_passes_and_the_next_is_refused_and_not_counted() {
    let after = |used: u32| {
        tenant().with_tenant_limit("requests_per_minute", 10).with_counter(
            "rate_limit.requests_per_minute",
            "blue",
            used,
        )
    };
    assert_eq!(apply("{}", &after(9)), Verdict::KeepAll);
    let refused = after(10);
    assert!(matches!(apply("{}", &refused), Verdict::Reject { status: 429, retry_after_ms: Some(MINUTE_MS), .. }));
    assert!(refused.effects().charges.is_empty());
    assert_eq!(refused.effects().reply_headers["x-ratelimit-remaining-requests"], "0");
}

#[test]
fn a_tenants_own_limit_outranks_the_default() {
    let defaults = r#"{"tokens_per_minute": 10}"#;
    assert!(matches!(apply(defaults, &tenant()), Verdict::Reject { message, .. } if message.contains("more than")));
    assert_eq!(apply(defaults, &tenant().with_tenant_limit("tokens_per_minute", 30)), Verdict::KeepAll);
}

#[test]
fn a_burst_lengthens_the_window_of_the_total() {
    let full = tenant().with_counter("rate_limit.total_requests", "", 10);
    let verdict = apply(r#"{"total_per_second": 2, "total_burst": 10}"#, &full);
    assert!(matches!(verdict, Verdict::Reject { retry_after_ms: Some(5000.0), .. }));
    assert!(configure_filter::<RateLimit>(r#"{"requests_per_minute": 0}"#).is_err());
}

#[test]
fn a_request_waits_a_moment_for_what_other_replicas_may_have_taken() {
    let with_unheard = |unheard: u32| {
        let request = tenant().with_tenant_limit("requests_per_minute", 10).with_counter_unheard(unheard);
        request.with_counter("rate_limit.requests_per_minute", "blue", 5)
    };
    assert_eq!(apply("{}", &with_unheard(4)), Verdict::KeepAll);
    assert_eq!(apply("{}", &with_unheard(5)), Verdict::Hold(0.0));
    assert_eq!(apply("{}", &with_unheard(5).with_held_ms(1000.0)), Verdict::KeepAll);
}
