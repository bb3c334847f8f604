//! `--state-dir`. Dropping a gateway kills it.

use std::fs;
use std::path::Path;
use std::process::Command;

use http::Method;
use serde_json::json;

use super::{BY_REGION, fixture_config, has_the_fixtures_pushes};
use crate::commands::{REPOSITORY, pointsman};
use crate::policies::rig::{Rig, SCRIPTED, accepted, assert_has, sha256, tiny};
use crate::support::{CHAT, Gateway, Reply, chat, command, free_port};

async fn keeping(folder: impl AsRef<Path>, flags: &[&str]) -> Rig {
    Rig::start(3, &[&["--state-dir", folder.as_ref().to_str().unwrap()], flags].concat()).await
}

#[tokio::test]
async fn pushes_and_their_history_outlast_a_kill() {
    let folder = tempfile::tempdir().unwrap();
    let rig = keeping(&folder, &[]).await;
    rig.pin_to(1).await;
    assert!(!rig.typed(&BY_REGION).await.ok().contains("restart"));
    rig.typed(&["policy", "push", "prefix_hash", "--model", "other", "--set", "load_factor=2"]).await.ok();
    rig.pin_to(2).await;
    drop(rig);

    let rig = keeping(&folder, &[]).await;
    assert_eq!((rig.choice().await, rig.filters_by_region().await), (2, true));
    assert_eq!(rig.manage(Method::GET, "policy?model=other").await.json()["settings"], json!({"load_factor": 2}));
    assert_eq!(rig.roll_back().await, "to_1");
    rig.typed(&["filter", "rollback"]).await.ok();
    drop(rig);

    let rig = keeping(&folder, &[]).await;
    assert_eq!((rig.choice().await, rig.filters_by_region().await), (1, false));
    assert_eq!(rig.roll_back().await, "least_wait");
    assert_eq!(fs::read_dir(folder.path().join("components")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_kill_among_pushes_leaves_the_last_that_was_answered_or_the_next() {
    let folder = tempfile::tempdir().unwrap();
    for answered in [2, 5, 11] {
        let rig = keeping(&folder, &[]).await;
        for mark in 0..=answered {
            accepted(&rig.push(&tiny(0, mark), &[]).await);
        }
        let unanswered = tokio::spawn(rig.put(&[]).body(tiny(0, answered + 1)).send());
        rig.status().await;
        drop(rig);
        _ = unanswered.await;
        let live = keeping(&folder, &[]).await.status().await;
        assert!([answered, answered + 1].iter().any(|&mark| live["sha256"] == sha256(&tiny(0, mark))), "{live}");
    }
}

#[tokio::test]
async fn the_command_line_wins_only_if_it_has_changed_since_the_push() {
    let folder = tempfile::tempdir().unwrap();
    keeping(&folder, &["--policy", "random"]).await.pin_to(1).await;
    assert_eq!(keeping(&folder, &["--policy", "random"]).await.policy_name().await, "to_1");
    assert_eq!(keeping(&folder, &["--policy", "round_robin"]).await.policy_name().await, "round_robin");
    assert_eq!(keeping(&folder, &["--policy", "round_robin"]).await.roll_back().await, "to_1");
    assert_eq!(keeping(&folder, &["--policy", "random"]).await.policy_name().await, "random");
}

#[tokio::test]
async fn with_no_state_a_push_says_that_a_restart_undoes_it() {
    let rig = Rig::start(1, &["--no-state"]).await;
    for push in [&BY_REGION[..], &["policy", "push", "random", "--wait"]] {
        assert!(rig.typed(push).await.ok().contains("a restart will undo this"));
    }
}

#[tokio::test]
async fn a_push_that_cannot_be_stored_is_refused_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 64; exec "$0" "$@""#, env!("CARGO_BIN_EXE_pointsman")]);
    limited.arg("--state-dir").arg(folder.path()).arg("--cache-dir").arg(folder.path().join("cache"));
    let rig = Rig::around(Gateway::from_command(&mut limited).await, Vec::new());
    rig.pin_to(1).await;
    let refused = rig.push(SCRIPTED, &[]).await;
    assert_eq!(refused.status, 507);
    assert_has(&refused.json()["error"]["message"], "could not be stored");
    assert_eq!(rig.policy_name().await, "to_1");
    drop(rig);
    assert_eq!(keeping(&folder, &[]).await.policy_name().await, "to_1");
}

#[tokio::test]
async fn damage_or_a_second_gateway_stops_the_start_and_names_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let start =
        async || pointsman(&["--state-dir", folder.path().to_str().unwrap(), "--port", "0", "--admin-port", "0"]).await;
    let rig = keeping(&folder, &[]).await;
    rig.pin_to(1).await;
    start().await.fails_with("another gateway is using");
    drop(rig);

    let state = folder.path().join("state.json");
    let text = fs::read_to_string(&state).unwrap();
    let newer = text.replacen("\"version\": 2", "\"version\": 3", 1);
    for (damaged, cause) in
        [("", "EOF"), (&text[..99], "EOF"), (&text.replace("to_1", "to_2"), "checksum"), (&newer, "version 3")]
    {
        fs::write(&state, damaged).unwrap();
        start().await.fails_with(state.to_str().unwrap()).fails_with(cause);
    }
    fs::remove_file(&state).unwrap();
    start().await.fails_with("state.json");

    fs::write(&state, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(keeping(&folder, &[]).await.choice().await, 1);
    let component = folder.path().join(format!("components/{}.wasm", sha256(&tiny(1, 0))));
    fs::write(&component, tiny(2, 0)).unwrap();
    start().await.fails_with(component.to_str().unwrap());
}

#[tokio::test]
async fn a_folder_of_version_2_with_a_long_setting_opens_whole() {
    let folder = copy_of("long-setting-v2");
    let rig = keeping(&folder, &[]).await;
    for (customer, status) in [("customer-599", 403), ("customer-600", 200)] {
        assert_eq!(Reply::of(rig.chat(&chat("a")).header("x-customer", customer)).await.status, status);
    }
}

fn copy_of(fixture: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let from = format!("{REPOSITORY}/tests/fixtures/state/{fixture}/.");
    assert!(Command::new("cp").args(["-R", &from]).arg(folder.path()).status().unwrap().success());
    folder
}

#[tokio::test]
async fn a_folder_of_version_1_opens_whole() {
    let folder = copy_of("v1");
    let rig = keeping(&folder, &[]).await;
    assert_eq!((rig.choice().await, rig.filters_by_region().await), (2, true));
    assert_eq!(Reply::of(rig.admin(Method::GET, "/admin/policy?model=other")).await.json()["name"], "random");
    assert_eq!([rig.roll_back().await, rig.roll_back().await], ["prefix_hash", "least_wait"]);
}

#[tokio::test]
async fn replaced_and_removed_filters_of_either_version_open_whole() {
    for fixture in ["shared-v1", "v2"] {
        has_the_fixtures_pushes(&keeping(&copy_of(fixture), &["--config", &fixture_config()]).await).await;
    }
}

#[tokio::test]
async fn pushes_are_kept_with_no_flag_and_the_start_names_them() {
    let (home, port) = (tempfile::tempdir().unwrap(), free_port().to_string());
    let start = async |host: &str| {
        let mut command = command();
        command.env("XDG_STATE_HOME", home.path()).args(["--host", host]);
        Rig::around(Gateway::on_port(&mut command, &port).await, Vec::new())
    };
    assert!(!start("127.0.0.1").await.typed(&BY_REGION).await.ok().contains("restart"));
    let rig = start("localhost").await;
    assert_eq!(rig.filters().await, ["match_label x-region"]);
    assert_has(&rig.logged("the pushes are restored")[0]["restored"], "the filter match_label");
}

#[tokio::test]
async fn without_a_folder_that_it_can_write_a_gateway_starts_and_refuses_pushes_until_it_has_one() {
    let home = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let rig = Rig::around(Gateway::from_command(command().env("XDG_STATE_HOME", &home)).await, Vec::new());
    rig.typed(&BY_REGION).await.fails_with("could not be stored").fails_with("--no-state");
    assert!(rig.filters().await.is_empty());
    fs::remove_file(&home).unwrap();
    rig.typed(&BY_REGION).await.ok();
    fs::remove_dir_all(&home).unwrap();
}

#[tokio::test]
async fn a_kept_filter_that_cannot_be_started_refuses_its_requests_and_stops_no_start() {
    let folder = tempfile::tempdir().unwrap();
    let file = crate::filters::trapping(folder.path());
    keeping(&folder, &[]).await.typed(&["filter", "push", &file, "--set", "on_fault=reject"]).await.ok();
    let rig = keeping(&folder, &["--policy-max-size", "100"]).await;
    assert_eq!(rig.post(CHAT, &chat("a")).await.error(), (503, "filter_failed".into()));
    assert_eq!(rig.get("/readiness").await.status, 503);
    assert!(rig.typed(&["filter", "list"]).await.ok().contains("--policy-max-size"));
    rig.typed(&["filter", "remove", "frozen"]).await.ok();
    assert_eq!(rig.get("/readiness").await.status, 200);
}
