//! A policy's CPU, memory and size, each from both sides, and all that goes on while one is stuck.

use http::Method;
use serde_json::json;

use super::rig::{Rig, accepted, assert_refused, tiny};
use crate::support::{CHAT, Gateway, MODEL, Reply, Stub};

#[tokio::test]
async fn cpu_and_memory_are_granted_up_to_their_limits() {
    let tight = ["--policy-timeout-ms", "30", "--policy-max-memory", "16MiB"];
    let loose = ["--policy-timeout-ms", "400", "--policy-max-memory", "512MiB"];
    for (flags, within, too_long, too_large) in [
        (&tight[..], "burn 5; allocate 12", "burn 90", "allocate 16"),
        (&[], "burn 50; allocate 250", "burn 300", "allocate 256"),
        (&loose, "burn 200; allocate 500", "burn 1200", "allocate 512"),
    ] {
        let rig = Rig::scripted(1, flags).await;
        let mut faults = Vec::new();
        for script in [within, too_long, too_large] {
            rig.status_becomes("state", "live").await;
            Reply::of(rig.scripted_chat(&faults.len().to_string(), script)).await.served_by();
            faults.push(rig.decisions(&faults.len().to_string()).await[0]["fault"].take());
        }
        assert_eq!(json!(faults), json!([null, "timeout", "memory"]), "{flags:?}");
    }
}

#[tokio::test]
async fn a_component_is_taken_up_to_the_size_limit() {
    let rig = Rig::start(1, &["--policy-max-size", &tiny(0, 0).len().to_string()]).await;
    accepted(&rig.push(&tiny(0, 0), &[]).await);
    assert_eq!(tiny(0, 100).len(), tiny(0, 0).len() + 1);
    for bytes in [tiny(0, 100), vec![0; 2 << 20]] {
        assert_refused(&rig.push(&bytes, &[]).await, "--policy-max-size");
    }
}

#[tokio::test]
async fn a_stuck_policy_stalls_no_stream_no_health_route_and_no_other_model() {
    let stubs = vec![Stub::start(MODEL).await, Stub::start("other").await];
    let mut command = crate::support::command();
    // With one thread to relay on, a policy that took it would stop everything.
    command.env("TOKIO_WORKER_THREADS", "1").args(["--policy-timeout-ms", "600000", "--worker-urls"]);
    let rig = Rig::around(Gateway::from_command(command.args(stubs.iter().map(Stub::url))).await, stubs);
    rig.all_healthy().await;
    rig.deploy("stuck", json!({})).await;
    let stream = rig.park("").await;
    let stuck = tokio::spawn(rig.scripted_chat("stuck", "log 1; loop").send());
    rig.row("policy output", |_| true).await;
    let replacement =
        tokio::spawn(rig.put(&[]).json(&json!({"policy": "stuck", "settings": {"configure": "log 1"}})).send());
    rig.row("policy output", |row| row["request_id"].is_null()).await;

    rig.release(stream).await;
    for path in ["/health", "/readiness", "/v1/models"] {
        assert_eq!(rig.get(path).await.status, 200);
    }
    assert_eq!(rig.status().await["name"], "stuck");
    rig.metric_reaches("pointsman_worker_in_flight", 0.0).await;
    accepted(&rig.choose(json!({"policy": "random", "model": "other"})).await);
    rig.post(CHAT, &json!({"model": "other", "messages": []})).await.served_by();
    accepted(&rig.manage(Method::DELETE, "policy?model=other").await);
    assert!(!stuck.is_finished() && !replacement.is_finished());
}
