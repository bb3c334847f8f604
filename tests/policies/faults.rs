//! No fault costs a request, and whatever a policy says stays text of a bounded size.

use serde_json::{Value, json};

use super::rig::{Rig, assert_has, message};
use crate::support::Reply;

/// Returns the log's row for the fault.
async fn survives(rig: &Rig, script: &str, kind: &str) -> Value {
    let name = script.replace([' ', ';'], "_");
    rig.deploy(&name, json!({})).await;
    Reply::of(rig.scripted_chat(&name, script)).await.served_by();
    assert_eq!(rig.faults(&name, kind).await, 1.0, "{script}: {}", rig.status().await);
    let decision = rig.decisions(&name).await.remove(0);
    assert_eq!([&decision["branch"], &decision["fault"]], ["fallback", kind]);

    rig.status_becomes("state", "live").await;
    let fresh = rig.ask("recall").await;
    assert_eq!((&fresh["calls"], &fresh["finished"]), (&json!(1), &json!(0)), "{script}");
    rig.row("the policy faulted", |row| row["request_id"] == name).await
}

#[tokio::test]
async fn each_kind_of_fault_is_counted_logged_routed_around_and_mended() {
    let rig = Rig::start(2, &[]).await;
    for (script, kind, cause) in [
        ("loop", "timeout", "100ms of CPU"),
        ("hog", "memory", "256 MiB"),
        ("recurse", "stack_overflow", "stack"),
        ("route 2", "bad_output", "index 2 of 2 workers"),
        ("route 4294967295", "bad_output", "index 4294967295"),
        ("hold NaN", "bad_output", "NaN"),
        ("reject 429 NaN", "bad_output", "NaN"),
        ("reject 399", "bad_output", "not 400 to 599"),
        ("reject 600", "bad_output", "not 400 to 599"),
        ("skip", "bad_output", "only prefill"),
        ("annotate NaN 2", "bad_output", "NaN"),
        ("annotate 1 1", "bad_output", "1 values for 2 workers"),
        ("names 33", "bad_output", "32 names"),
    ] {
        assert_has(&survives(&rig, script, kind).await["cause"], cause);
    }
    assert_has(&survives(&rig, "prefix my-own-; panic", "trap").await["output"], "my-own-scripted");
    rig.idle().await;
}

#[tokio::test]
async fn a_list_or_a_message_past_16_mib_is_a_fault() {
    let rig = Rig::start(2, &["--policy-timeout-ms", "60000"]).await;
    assert_has(&survives(&rig, "annotate 0 2000000", "bad_output").await["cause"], "2000000 values");
    for script in ["annotate 0 2200000", "repeat 2200000; reject 400", "repeat 2200000; log 1"] {
        assert_has(&survives(&rig, script, "trap").await["cause"], "too much data");
    }
}

#[tokio::test]
async fn what_is_just_inside_the_rules_is_no_fault() {
    let rig = Rig::scripted(2, &[]).await;
    for script in ["route 1", "names 32; names 32", "annotate inf 2"] {
        rig.run(script).await.served_by();
    }
    assert_eq!([rig.run("reject 400").await.status, rig.run("reject 599").await.status], [400, 599]);
    assert_eq!(rig.status().await["faults"], 0);
}

#[tokio::test]
async fn an_error_goes_to_the_least_loaded_worker_and_keeps_the_state_however_often() {
    let rig = Rig::scripted(2, &[]).await;
    let _stream = rig.park("route 0").await;
    for _ in 0..25 {
        assert_eq!(rig.run("error").await.served_by(), rig.stubs[1].port);
    }
    assert_eq!((rig.faults("scripted", "error").await, &rig.status().await["state"]), (25.0, &json!("live")));
    let state = rig.ask("recall").await;
    assert_eq!((&state["calls"], &state["finished"]), (&json!(27), &json!(0)));
}

#[tokio::test]
async fn a_fault_in_the_observer_is_survived_and_names_its_request() {
    let rig = Rig::start(1, &[]).await;
    for (script, kind) in [("panic", "trap"), ("loop", "timeout")] {
        rig.deploy("mine", json!({"finished": script})).await;
        Reply::of(rig.scripted_chat(script, "")).await.served_by();
        assert_eq!(rig.row("the policy faulted", |row| row["kind"] == kind).await["request_id"], script);
        crate::support::eventually("the fault is recorded", async || rig.status().await["faults"] == 1).await;
        rig.status_becomes("state", "live").await;
        assert_eq!(rig.ask("recall").await["calls"], 1);
    }
}

#[tokio::test]
async fn a_log_flood_is_cut_short_and_does_not_hide_a_panic() {
    let rig = Rig::scripted(1, &["--policy-timeout-ms", "60000"]).await;
    Reply::of(rig.scripted_chat("flood", "log 20000; repeat 100000; panic")).await.served_by();
    let fault = rig.row("the policy faulted", |_| true).await;
    assert_has(&fault["output"], "panicked");
    assert!(fault.to_string().len() < 5000);
    let lines = rig.logged("policy output");
    // The burst, and what the allowance refills in the longest that a test may take.
    assert!((100..1300).contains(&lines.len()), "{}", lines.len());
    assert_eq!([&lines[0]["request_id"], &lines[0]["policy"], &lines[0]["text"]], ["flood", "scripted", "scripted"]);
}

#[tokio::test]
async fn hostile_text_stays_text_and_is_bounded() {
    const HOSTILE: &str = "é\"} 1\nforged 1\r\n\u{1b}[2J\\";
    let rig = Rig::start(1, &["--log-level", "debug"]).await;
    rig.deploy(&HOSTILE.repeat(50), json!({"text": HOSTILE})).await;
    for n in 0..80 {
        rig.run(&format!("prefix {n}; repeat 500; annotate 1 1; log 1")).await.served_by();
    }
    let refusal = rig.run("repeat 10000; reject 400").await;
    assert!(message(&refusal).starts_with(HOSTILE) && message(&refusal).len() <= 2048);
    rig.run("repeat 10000; error").await.served_by();
    rig.row("the policy faulted", |_| true).await;

    let metrics = Reply::of(rig.admin(http::Method::GET, "/metrics")).await.body;
    for line in std::str::from_utf8(&metrics).unwrap().lines() {
        assert!(line.starts_with(['#', 'p']) && !line.contains(char::is_control) && line.len() < 600, "{line}");
    }
    assert_eq!(rig.series("pointsman_policy_branch_total").await.len(), 65);
    assert_eq!(rig.metric("pointsman_policy_branch_total").await, 82.0);
    for line in rig.log().lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok() && !line.contains('\u{1b}') && line.len() < 5000, "{line}");
    }
}
