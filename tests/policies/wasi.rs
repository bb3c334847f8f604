//! WASI is there for a guest's prints, and has nothing else behind it.

use serde_json::json;

use super::rig::{Rig, accepted, assert_has};
use crate::support::Reply;

async fn start() -> Rig {
    let rig = Rig::start(2, &["--policy-timeout-ms", "60000"]).await;
    accepted(&rig.push(include_bytes!("../guests/scripted_wasi.wasm"), &[]).await);
    rig
}

#[tokio::test]
async fn there_are_no_files_sockets_or_environment_and_a_sleep_returns_at_once() {
    let rig = start().await;
    let nothing = json!({"variables": 0, "arguments": 0, "input": 0, "folders": 0, "tcp": false, "udp": false});
    assert_eq!(rig.ask("explore; reject 418").await, nothing);
    assert_eq!(rig.run("sleep 86400; route 1").await.served_by(), rig.stubs[1].port);
    assert_eq!(rig.status().await["faults"], 0);
}

#[tokio::test]
async fn prints_reach_the_log_and_a_flood_does_not_hide_the_last_words() {
    let rig = start().await;
    Reply::of(rig.scripted_chat("talker", "print 1; prefix err-; complain")).await.served_by();
    for text in ["scripted", "err-scripted"] {
        assert_eq!(rig.row("policy output", |row| row["text"] == text).await["request_id"], "talker");
    }
    rig.run("print 2000").await.served_by();
    Reply::of(rig.scripted_chat("dier", "print 2000; prefix last-; complain; exit")).await.served_by();
    let fault = rig.row("the policy faulted", |_| true).await;
    assert_eq!([&fault["request_id"], &fault["kind"]], ["dier", "trap"]);
    assert_has(&fault["output"], "last-scripted");
    assert!(fault["output"].as_str().unwrap().len() <= 8192);
    assert!(rig.logged("policy output").len() < 800);
}

#[tokio::test]
async fn a_guest_with_wasi_survives_a_stack_overflow_on_its_own_stack() {
    let rig = start().await;
    rig.run("recurse").await.served_by();
    assert_eq!(rig.faults("custom", "stack_overflow").await, 1.0);
    rig.status_becomes("state", "live").await;
    assert_eq!(rig.ask("recall").await["calls"], 1);
}
