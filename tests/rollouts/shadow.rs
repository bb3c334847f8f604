//! A candidate that is asked about live requests, and changes nothing.

use http::Method;
use serde_json::{Value, json};

use super::BY_REGION;
use crate::policies::rig::{Rig, SCRIPTED, accepted, assert_has};
use crate::support::{Reply, chat, eventually};

async fn shadowing(script: &str, flags: &[&str]) -> Rig {
    let rig = Rig::start(3, flags).await;
    rig.pin_to(1).await;
    let query = [("name", "candidate".to_owned()), ("settings", json!({"select": script}).to_string())];
    accepted(&Reply::of(rig.admin(Method::PUT, "/admin/policy/shadow").query(&query).body(SCRIPTED)).await);
    rig
}

async fn report_with(rig: &Rig, route: &str, count: &str, least: u64) -> Value {
    let report = async || accepted(&rig.manage(Method::GET, route).await);
    eventually(&format!("{count} reaches {least}"), async || report().await[count].as_u64() >= Some(least)).await;
    report().await
}

#[tokio::test]
async fn a_shadow_counts_what_it_would_have_done_and_explain_opens_a_disagreement() {
    let rig = shadowing("", &[]).await;
    for (done, (id, script)) in
        (1..).zip([("same", "route 1"), ("other", "route 2"), ("no", "reject 429"), ("bad", "error")])
    {
        assert_eq!(Reply::of(rig.scripted_chat(id, script)).await.served_by(), rig.stubs[1].port);
        report_with(&rig, "policy/shadow", "decisions", done).await;
    }
    let report = report_with(&rig, "policy/shadow", "faults", 1).await;
    assert_eq!(["decisions", "agreed", "faults", "skipped"].map(|count| report[count].as_u64().unwrap()), [4, 1, 1, 0]);
    assert!(report["decision_ms"]["p99"].as_f64().unwrap() > 0.0);
    assert!(report["disagreements"].as_array().unwrap().iter().any(|row| row["request_id"] == "other"), "{report}");
    assert!(rig.typed(&["explain", "other"]).await.ok().contains("candidate"));
    assert_eq!(rig.status().await["faults"], 0);
    rig.idle().await;

    assert!(rig.typed(&["policy", "shadow", "--stop"]).await.ok().contains("warms no cache"));
    assert_eq!(rig.manage(Method::GET, "policy/shadow").await.status, 404);
}

#[tokio::test]
async fn a_shadow_that_spins_delays_no_request_and_skips_what_it_cannot_keep_up_with() {
    // A request that waited for even one call would outlast the client's patience.
    let rig = shadowing("loop", &["--policy-timeout-ms", "90000"]).await;
    eventually("it skips", async || {
        assert_eq!(rig.choice().await, 1);
        rig.manage(Method::GET, "policy/shadow").await.json()["skipped"] != 0
    })
    .await;
    assert_eq!(accepted(&rig.manage(Method::DELETE, "policy/shadow").await)["agreed"], 0);
}

#[tokio::test]
async fn a_filter_can_be_a_shadow_and_neither_kind_passes_for_the_other() {
    let rig = Rig::start(2, &[]).await;
    rig.typed(&[&BY_REGION[..], &["--shadow"]].concat()).await.ok();
    assert!(!rig.filters_by_region().await);
    Reply::of(rig.chat(&chat("a"))).await.served_by();
    assert_eq!(report_with(&rig, "filter/shadow", "decisions", 2).await["agreed"], 1);
    let refused = Reply::of(rig.admin(Method::PUT, "/admin/filter/shadow").body(SCRIPTED)).await;
    assert_has(&refused.json()["error"]["message"], "not a filter");
}
