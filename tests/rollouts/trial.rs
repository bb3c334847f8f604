//! A switchback on one gateway. The core and the simulator test its statistics.

use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use serde_json::json;

use crate::commands::Ran;
use crate::policies::rig::{Rig, accepted, assert_has, tiny};
use crate::support::{Reply, SCRIPTED_PATH, chat};

/// Steady requests to each gateway until `until` is done.
pub async fn under_load<T>(rigs: &[&Rig], until: impl Future<Output = T>) -> T {
    let client = async |rig: &Rig| {
        loop {
            tokio::spawn(rig.chat(&chat("a")).send());
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    };
    tokio::select! {
        done = until => done,
        _ = join_all(rigs.iter().map(|rig| client(rig))) => unreachable!(),
    }
}

/// Worker 1 takes far longer than a loaded machine adds, and the live policy sends everything there.
pub async fn slow_worker_live(rig: &Rig) {
    rig.stubs[1].on_post(async |call| {
        tokio::time::sleep(Duration::from_secs(2)).await;
        call.complete().await
    });
    rig.pin_to(1).await;
}

pub async fn try_worker_0(rig: &Rig, flags: &[&str]) -> Ran {
    let file = tempfile::Builder::new().suffix(".wasm").tempfile().unwrap();
    std::fs::write(&file, tiny(0, 0)).unwrap();
    let arguments =
        ["policy", "trial", file.path().to_str().unwrap(), "--name", "to_0", "--block-secs", "0.5", "--blocks", "16"];
    rig.typed(&[&arguments, flags].concat()).await
}

#[tokio::test]
async fn a_better_candidate_goes_live_only_when_that_was_asked_for() {
    let run = async |flags: &[&str]| {
        let rig = Rig::start(2, &[]).await;
        slow_worker_live(&rig).await;
        (under_load(&[&rig], try_worker_0(&rig, flags)).await, rig.policy_name().await, rig)
    };
    let ((plain, kept, _), (promoted, changed, rig)) = tokio::join!(run(&[]), run(&["--promote", "--json"]));
    assert!(plain.ok().starts_with("to_0: better"), "{plain:?}");
    assert!(plain.ok().trim_end().ends_with("% faster; to_1 is live again."), "{plain:?}");
    assert_eq!([kept, changed, rig.roll_back().await], ["to_1", "to_0", "to_1"]);
    let report = promoted.json();
    assert_has(&report["summary"], "% faster; it is live now.");
    assert_has(
        &rig.manage(Method::GET, "policy/trial").await.json()["summary"],
        "it went live, but to_1 has replaced it.",
    );
    assert!(report["total_ms"]["difference"]["high"].as_f64().unwrap() < 0.0, "{report}");
    // A request is placed by the arm that it counts for, and is timed past the end of its block.
    assert!(report["total_ms"]["live"].as_f64().unwrap() >= 2000.0, "{report}");
}

#[tokio::test]
async fn a_candidate_that_faults_or_refuses_is_aborted_at_once() {
    let rig = Rig::start(2, &[]).await;
    for (script, reason) in [("select=panic", "faulted"), ("select=reject 429", "lost")] {
        let arguments =
            ["policy", "trial", SCRIPTED_PATH, "--set", script, "--block-secs", "1", "--blocks", "500", "--promote"];
        let ran = under_load(&[&rig], rig.typed(&arguments)).await;
        assert!(ran.status == Some(5) && ran.stdout.contains(reason), "{ran:?}");
        assert_eq!((rig.policy_name().await, &rig.status().await["faults"]), ("least_wait".to_owned(), &json!(0)));
        rig.choice().await;
    }
}

#[tokio::test]
async fn one_trial_runs_at_a_time_and_ends_when_told_or_when_a_policy_is_pushed() {
    let rig = Rig::start(2, &[]).await;
    let start = async |query: &str| {
        Reply::of(rig.admin(Method::PUT, &format!("/admin/policy/trial?{query}")).json(&json!({"policy": "random"})))
            .await
    };
    assert_eq!(rig.manage(Method::GET, "policy/trial").await.status, 404);
    for (query, cause) in [("blocks=1", "from 4 to 512"), ("block_secs=NaN", "block_secs"), ("blocs=9", "blocs")] {
        assert_has(&start(query).await.json()["error"]["message"], cause);
    }
    assert_eq!(accepted(&start("").await)["verdict"], "running");
    assert_eq!(start("").await.status, 409);
    assert_eq!(accepted(&rig.manage(Method::DELETE, "policy/trial").await)["verdict"], "aborted");

    accepted(&start("block_secs=100&blocks=4").await);
    rig.pin_to(1).await;
    let status = async || rig.manage(Method::GET, "policy/trial").await.json();
    crate::support::eventually("it ends", async || status().await["verdict"] == "aborted").await;
    assert_has(&status().await["reason"], "was changed");
    assert_eq!(rig.choice().await, 1);

    let idle = rig.typed(&["filter", "trial", "fair_share", "--block-secs", "0.05", "--blocks", "4"]).await;
    assert!(idle.status == Some(3) && idle.stdout.contains("too few blocks"), "{idle:?}");
}
