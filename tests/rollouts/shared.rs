//! `--share-policy`, through a real Valkey.

use futures_util::future::join_all;
use http::Method;
use serde_json::json;

use super::trial::{slow_worker_live, try_worker_0, under_load};
use super::{BY_REGION, fixture_config, has_the_fixtures_pushes};
use crate::commands::{REPOSITORY, pointsman};
use crate::policies::rig::{Rig, accepted, tiny};
use crate::replicas::valkey;
use crate::support::{Reply, SCRIPTED_PATH, chat, eventually, free_port};

async fn unready(port: u16, flags: &[&str]) -> Rig {
    Rig::start(3, &[&["--share-state", &format!("redis://127.0.0.1:{port}"), "--share-policy"], flags].concat()).await
}

async fn replica(port: u16, flags: &[&str]) -> Rig {
    let rig = unready(port, flags).await;
    eventually("it is ready", async || rig.get("/readiness").await.status == 200).await;
    rig
}

async fn all_run(rigs: &[&Rig], name: &str) {
    join_all(rigs.iter().map(|rig| rig.status_becomes("name", name))).await;
}

#[tokio::test]
async fn without_its_server_a_replica_serves_only_a_stored_revision_and_takes_no_push() {
    pointsman(&["config", "check", "--share-policy"]).await.fails_with("--share-state");
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let kept = ["--state-dir", folder.path().to_str().unwrap()];
    let blank = unready(port, &[]).await;
    eventually("a warning", async || !blank.logged("the shared policy cannot be read").is_empty()).await;
    assert_eq!(blank.get("/readiness").await.status, 503);
    assert_eq!(blank.post("/v1/chat/completions", &chat("a")).await.error(), (503, "not_ready".into()));

    Rig::start(3, &kept).await.pin_to(2).await;
    let rig = replica(port, &kept).await;
    assert_eq!(rig.push(&tiny(0, 0), &[]).await.status, 503);
    assert_eq!(rig.choice().await, 2);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_push_reaches_every_replica_and_later_ones_and_outlasts_the_server() {
    let port = free_port();
    let server = valkey(port, &[]).await;
    let (first, second) = tokio::join!(replica(port, &[]), replica(port, &[]));
    let apart = Rig::start(3, &["--share-state", &format!("redis://127.0.0.1:{port}")]).await;
    first.pin_to(1).await;
    second.pin_to(2).await;
    second.typed(&[&BY_REGION[..], &["--wait"]].concat()).await.ok();
    assert_eq!((first.choice().await, first.filters_by_region().await), (2, true));
    assert_eq!(first.typed(&["policy", "status"]).await.ok().matches("revision 3").count(), 2);
    assert_eq!(apart.policy_name().await, "least_wait");

    drop(server);
    let _empty = valkey(port, &[]).await;
    let late = replica(port, &[]).await;
    assert_eq!((late.choice().await, late.filters_by_region().await), (2, true));
    assert_eq!(late.roll_back().await, "to_1");
    all_run(&[&first, &second], "to_1").await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn pushes_at_once_end_the_same_way_everywhere_and_none_is_lost() {
    let port = free_port();
    let _server = valkey(port, &[]).await;
    let rigs = join_all([0; 3].map(|_| replica(port, &[]))).await;
    join_all(rigs.iter().zip(0..).map(|(rig, index)| rig.pin_to(index))).await;
    let mut history = Vec::new();
    for rig in &rigs {
        // A push that loses a race can skip a number.
        let revisions = join_all(rigs.iter().map(|rig| rig.metric("pointsman_policy_revision"))).await;
        let revision = revisions.into_iter().fold(0.0, f64::max);
        join_all(rigs.iter().map(|rig| rig.metric_reaches("pointsman_policy_revision", revision))).await;
        let names = join_all(rigs.iter().map(Rig::policy_name)).await;
        assert!(names.iter().all(|name| *name == names[0]), "{names:?}");
        history.push(names[0].clone());
        rig.roll_back().await;
    }
    history.sort();
    assert_eq!(history, ["to_0", "to_1", "to_2"]);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn waiting_names_a_replica_that_refuses_and_a_new_one_that_refuses_is_not_ready() {
    let (port, small) = (free_port(), ["--policy-max-size", "10000"]);
    let _server = valkey(port, &[]).await;
    let (first, strict) = tokio::join!(replica(port, &[]), replica(port, &small));
    let name = format!(":{} refused revision 1", strict.admin_address.split(':').next_back().unwrap());
    first.typed(&["policy", "push", SCRIPTED_PATH, "--wait"]).await.fails_with(&name).fails_with("--policy-max-size");
    assert_eq!([first.policy_name().await, strict.policy_name().await], ["scripted", "least_wait"]);

    let late = unready(port, &small).await;
    eventually("a refusal", async || !late.logged("this replica cannot run").is_empty()).await;
    assert_eq!(late.get("/readiness").await.status, 503);
    first.pin_to(1).await;
    all_run(&[&strict, &late], "to_1").await;
    eventually("it is ready", async || late.get("/readiness").await.status == 200).await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn replicas_switch_together_pool_their_figures_and_all_promote() {
    let port = free_port();
    let _server = valkey(port, &[]).await;
    let (idle, busy) = tokio::join!(replica(port, &[]), replica(port, &[]));
    slow_worker_live(&busy).await;
    let report = under_load(&[&busy], try_worker_0(&idle, &["--promote", "--json"])).await.json();
    assert_eq!([&report["verdict"], &report["replicas"]], [&json!("better"), &json!(2)]);
    all_run(&[&idle, &busy], "to_0").await;

    let endless = idle.admin(Method::PUT, "/admin/policy/trial").json(&json!({"policy": "random"}));
    accepted(&crate::support::Reply::of(endless).await);
    let verdict = async |rig: &Rig| rig.manage(Method::GET, "policy/trial").await.json()["verdict"].clone();
    eventually("the other takes part", async || verdict(&busy).await == "running").await;
    busy.manage(Method::DELETE, "policy/trial").await;
    eventually("it ends for both", async || verdict(&idle).await == "aborted").await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_record_of_version_1_opens_whole_and_what_is_rolled_back_stays_so() {
    let port = free_port();
    let _server = valkey(port, &[]).await;
    let fixture = std::path::Path::new(REPOSITORY).join("tests/fixtures/state/shared-v1");
    let component = std::fs::read_dir(fixture.join("components")).unwrap().next().unwrap().unwrap().path();
    let mut connection = redis::Client::open(format!("redis://127.0.0.1:{port}")).unwrap().get_connection().unwrap();
    redis::pipe()
        .hset("pointsman:policy:1", "stamp", 1_798_717_911_225_799_u64)
        .hset("pointsman:policy:1", "record", std::fs::read(fixture.join("record.json")).unwrap())
        .hset(
            "pointsman:policy:1:components",
            component.file_stem().unwrap().to_str().unwrap(),
            std::fs::read(&component).unwrap(),
        )
        .exec(&mut connection)
        .unwrap();
    let first = replica(port, &["--config", &fixture_config()]).await;
    has_the_fixtures_pushes(&first).await;
    assert_eq!(replica(port, &["--config", &fixture_config()]).await.filters().await, first.filters().await);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn in_a_rolling_update_new_replicas_run_the_flag_old_ones_keep_the_push_and_a_new_push_reaches_both() {
    let port = free_port();
    let _server = valkey(port, &[]).await;
    let old = replica(port, &["--policy", "least_load"]).await;
    old.pin_to(1).await;
    old.typed(&BY_REGION).await.ok();
    let new = replica(port, &["--policy", "round_robin"]).await;
    assert_eq!([old.policy_name().await, new.policy_name().await], ["to_1", "round_robin"]);
    assert!(new.filters_by_region().await);
    old.pin_to(2).await;
    all_run(&[&old, &new], "to_2").await;
    assert_eq!(new.roll_back().await, "round_robin");
    all_run(&[&old], "to_1").await;
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn one_replica_that_changes_a_flag_and_changes_it_back_costs_the_others_no_push() {
    let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
    let _server = valkey(port, &[]).await;
    let steady = replica(port, &["--policy", "random"]).await;
    steady.pin_to(1).await;
    for (flag, runs) in [("random", "to_1"), ("least_load", "least_load"), ("random", "to_1")] {
        let other = replica(port, &["--policy", flag, "--state-dir", folder.path().to_str().unwrap()]).await;
        other.typed(&[&BY_REGION[..], &["--wait"]].concat()).await.ok();
        assert_eq!([other.policy_name().await, steady.policy_name().await], [runs, "to_1"]);
    }
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_gateway_that_ran_alone_adds_its_filters_and_leaves_the_others_their_policy() {
    let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
    let _server = valkey(port, &[]).await;
    let configured = ["--filter", "match_label", "--filter-set", "header=x-all", "--filter-set", "label=a"];
    let running = replica(port, &configured).await;
    running.pin_to(1).await;
    running.push_filter("mine", "x-shared", &[]).await.ok();
    let kept = [&["--state-dir", folder.path().to_str().unwrap()][..], &configured].concat();
    let alone = Rig::start(3, &kept).await;
    alone.typed(&["filter", "remove", "match_label"]).await.ok();
    for index in [0, 1, 2] {
        alone.pin_to(index).await;
    }
    alone.push_filter("mine", "x-alone", &[]).await.ok();
    drop(alone);

    let joined = replica(port, &kept).await;
    for rig in [&running, &joined] {
        eventually("both run", async || {
            rig.filters().await == ["match_label x-all", "mine x-shared", "mine_2 x-alone"]
        })
        .await;
        assert_eq!(rig.policy_name().await, "to_1");
    }
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn what_a_gateway_removed_while_alone_stays_on_replicas_that_were_never_pushed_anything() {
    let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
    let _server = valkey(port, &[]).await;
    let configured = ["--filter", "match_label", "--filter-set", "header=x-all", "--filter-set", "label=a"];
    let running = replica(port, &configured).await;
    let kept = [&["--state-dir", folder.path().to_str().unwrap()][..], &configured].concat();
    let alone = Rig::start(3, &kept).await;
    alone.typed(&["filter", "remove", "match_label"]).await.ok();
    alone.pin_to(1).await;
    alone.pin_to(2).await;
    drop(alone);

    let joined = replica(port, &kept).await;
    all_run(&[&running, &joined], "to_2").await;
    joined.typed(&["policy", "rollback", "--wait"]).await.ok();
    for rig in [&running, &joined] {
        assert_eq!(rig.filters().await, ["match_label x-all"]);
        assert_eq!(rig.policy_name().await, "to_1");
    }
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_policy_from_running_alone_gives_way_to_that_of_replicas_that_return_to_an_empty_server() {
    let (port, folders) = (free_port(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let [of_fleet, of_joiner] = folders.each_ref().map(|folder| ["--state-dir", folder.path().to_str().unwrap()]);
    let server = valkey(port, &[]).await;
    replica(port, &of_fleet).await.pin_to(0).await;
    let alone = Rig::start(3, &of_joiner).await;
    alone.pin_to(1).await;
    alone.pin_to(2).await;
    drop((alone, server));

    let _empty = valkey(port, &[]).await;
    let joined = replica(port, &of_joiner).await;
    assert_eq!(joined.policy_name().await, "to_2");
    let returned = replica(port, &of_fleet).await;
    all_run(&[&returned, &joined], "to_0").await;
    returned.typed(&["policy", "rollback", "--wait"]).await.ok();
    assert_eq!(joined.policy_name().await, "least_wait");
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn a_trial_that_is_stopped_without_the_server_stays_stopped_after_a_restart() {
    let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
    let kept = ["--state-dir", folder.path().to_str().unwrap()];
    let server = valkey(port, &[]).await;
    let rig = replica(port, &kept).await;
    accepted(&Reply::of(rig.admin(Method::PUT, "/admin/policy/trial").json(&json!({"policy": "random"}))).await);
    drop(server);
    assert_eq!(rig.manage(Method::DELETE, "policy/trial").await.json()["verdict"], "aborted");
    drop(rig);

    let _empty = valkey(port, &[]).await;
    let rig = replica(port, &kept).await;
    assert_eq!(rig.manage(Method::GET, "policy/trial").await.json()["verdict"], "aborted");
}
