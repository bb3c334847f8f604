//! `pointsman policy check`, on built-ins and on small modules that each have one flaw.

use serde_json::Value;

use super::{Ran, builtin_file, pointsman};

/// A core module with no WIT in it. At 0 is a result that routes to worker 0, or whatever `select` makes of it.
fn module(select: &str, more: &str) -> String {
    format!(
        r#"(module
            (import "pointsman:routing/host@1.0.0" "[resource-drop]request" (func $drop_request (param i32)))
            (import "pointsman:routing/host@1.0.0" "[resource-drop]workers" (func $drop_workers (param i32)))
            (import "pointsman:routing/host@1.0.0" "[method]workers.count" (func $count (param i32) (result i32)))
            (import "pointsman:routing/host@1.0.0" "log" (func $log (param i32 i32 i32)))
            {more}
            (memory (export "memory") 1)
            (global $calls (mut i32) (i32.const 0))
            (data (i32.const 200) "line 1\n\1b[2Jline 2")
            (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) (i32.const 1024))
            (func (export "pointsman:routing/policy@1.0.0#configure") (param i32 i32) (result i32) (i32.const 100))
            (func (export "pointsman:routing/policy@1.0.0#select") (param i32 i32) (result i32)
                {select}
                (call $drop_request (local.get 0))
                (call $drop_workers (local.get 1))
                (i32.const 0)))"#
    )
}

async fn check(wat: &str, flags: &[&str]) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, wat::parse_str(wat).unwrap()).unwrap();
    pointsman(&[&["policy", "check", file.path().to_str().unwrap()], flags].concat()).await
}

fn total(report: &Value, count: &str) -> u64 {
    report["fleets"].as_array().unwrap().iter().map(|fleet| fleet[count].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn a_sound_policy_passes_in_every_pool_with_flat_memory_and_an_even_spread() {
    let report = pointsman(&["policy", "check", &builtin_file("round_robin"), "--max-secs=900", "--json"]).await.json();
    let fleets = report["fleets"].as_array().unwrap();
    for (workers, pool) in [(1, "regular"), (1024, "regular"), (1, "prefill"), (1, "decode")] {
        assert!(fleets.iter().any(|fleet| fleet["workers"] == workers && fleet["pool"] == pool));
    }
    assert_eq!(total(&report, "routed"), total(&report, "requests"));
    assert_eq!(fleets.last().unwrap()["busiest"], 1.0);
    assert_eq!(report["memory"]["growth_per_request"], 0.0);
}

#[tokio::test]
async fn a_filter_is_not_told_the_outcomes_that_it_skips() {
    let line = ["policy", "check", "fair_share", "--set", "max_in_flight=1000000", "--max-secs=1", "--json"];
    let report = pointsman(&line).await.json();
    assert!(total(&report, "routed") > 0 && report["outcomes"] == 0, "{report}");
}

#[tokio::test]
async fn a_fault_on_one_fleet_is_shown_with_what_the_policy_said() {
    let select = "(if (i32.eq (call $count (local.get 1)) (i32.const 1024))
        (then (call $log (i32.const 3) (i32.const 200) (i32.const 17)) unreachable))";
    let ran = check(&module(select, ""), &["--max-secs=1"]).await;
    let report = &ran.fails_with("the policy faulted").stdout;
    assert!(report.contains("trap in `select`") && report.contains("(fleet: 1024 regular, uneven)"), "{report}");
    assert!(report.contains("    line 1\n    \\u{1b}[2Jline 2"), "{report}");
}

#[tokio::test]
async fn a_loop_a_wild_index_and_a_faulty_observer_each_fail_the_check() {
    let observer = r#"(func (export "pointsman:routing/observer@1.0.0#finished") (param i32) unreachable)"#;
    for (select, more, found) in [
        ("(loop (br 0))", "", "timeout in `select`"),
        ("(i32.store (i32.const 16) (i32.const 1))", "", "it chose index 1 of 1 workers"),
        ("", observer, "trap in `finished`"),
    ] {
        let ran = check(&module(select, more), &["--max-secs=1", "--policy-timeout-ms=5"]).await;
        assert!(ran.fails_with("the policy faulted").stdout.contains(found), "{ran:?}");
    }
}

#[tokio::test]
async fn holds_and_rejections_are_counted_and_are_not_faults() {
    let reject = "(i32.store8 (i32.const 8) (i32.const 2)) (i32.store (i32.const 16) (i32.const 429))";
    for (select, count) in [("(i32.store8 (i32.const 8) (i32.const 1))", "held"), (reject, "rejected")] {
        let report = check(&module(select, ""), &["--max-secs=1", "--json"]).await.json();
        assert_eq!((total(&report, count), total(&report, "routed")), (total(&report, "requests"), 0));
    }
}

#[tokio::test]
async fn a_leak_is_followed_to_the_memory_limit() {
    let select = "(global.set $calls (i32.add (global.get $calls) (i32.const 1)))
        (if (i32.eqz (i32.rem_u (global.get $calls) (i32.const 4)))
            (then (if (i32.lt_s (memory.grow (i32.const 1)) (i32.const 0)) (then unreachable))))";
    let ran = check(&module(select, ""), &["--max-secs=900", "--policy-max-memory=2MiB"]).await;
    let report = &ran.fails_with("the policy faulted").stdout;
    assert!(report.contains("Memory was still growing") && report.contains("more than its 2 MiB"), "{report}");
}

#[tokio::test]
async fn what_cannot_load_is_told_how_to_mend() {
    let importing = |name: &str| {
        format!(
            r#"(component (import "{name}" (instance (export "f" (func))))
                (instance $policy) (export "pointsman:routing/policy@1.0.0" (instance $policy)))"#
        )
    };
    for (wat, mend) in [
        ("(component)".to_owned(), "Build it for the world `routing-policy`"),
        ("(module)".to_owned(), "Build it for the world `routing-policy`"),
        (importing("acme:store/keys"), "remove the import"),
        (module("", r#"(import "env" "lookup" (func))"#), "`lookup`, which the linker left undefined"),
        (importing("wasi:http/types@0.2.0"), "--disable http fetch-event"),
        (importing("pointsman:routing/host@1.9.0"), "Upgrade the gateway"),
        (module("", "").replace("@1.0.0", "@1.9.0"), "Upgrade the gateway"),
    ] {
        check(&wat, &[]).await.fails_with(mend);
    }
    pointsman(&["policy", "check", "kv_cost", "--set", "temperature=-1"]).await.fails_with("`temperature` must be");
}
