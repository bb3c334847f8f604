//! A user's policy that declares itself stateless is run on several cores.

use std::collections::HashSet;

use futures_util::future::join_all;
use serde_json::json;

use super::rig::Rig;
use crate::support::eventually;

/// Whether several instances have answered. One alone would give each request another count of its calls.
async fn has_several_instances(rig: &Rig) -> bool {
    let answers = join_all((0..8).map(|_| rig.ask("burn 10; recall"))).await;
    let counts: HashSet<_> = answers.iter().map(|answer| answer["calls"].as_u64().unwrap()).collect();
    counts.iter().max().unwrap() - counts.iter().min().unwrap() != 7 || counts.len() < 8
}

#[tokio::test]
async fn only_a_policy_that_declares_it_gets_more_instances() {
    let rig = Rig::scripted(2, &[]).await;
    assert!(!has_several_instances(&rig).await);

    rig.deploy("stateless", json!({"configure": "declare stateless"})).await;
    if std::thread::available_parallelism().unwrap().get() == 1 {
        assert!(!has_several_instances(&rig).await);
    } else {
        eventually("two instances decide", async || has_several_instances(&rig).await).await;
    }
}

#[tokio::test]
async fn a_crash_among_its_instances_loses_no_request_and_none_is_told_outcomes() {
    let rig = Rig::start(2, &[]).await;
    rig.deploy("stateless", json!({"configure": "declare stateless"})).await;
    let scripts = (0..12).map(|at| if at == 5 { "panic" } else { "burn 5; route 1" });
    for reply in join_all(scripts.map(|script| rig.run(script))).await {
        reply.served_by();
    }
    assert_eq!(rig.faults("stateless", "trap").await, 1.0);

    rig.status_becomes("state", "live").await;
    assert_eq!(rig.run("route 1").await.served_by(), rig.stubs[1].port);
    rig.idle().await;
    assert_eq!(rig.ask("recall").await["finished"], 0);
}
