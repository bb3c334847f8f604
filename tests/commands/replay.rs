//! `explain --save` and `policy replay`.

use serde_json::{Value, json};

use super::{REPOSITORY, pointsman};
use crate::policies::rig::Rig;
use crate::support::{Reply, SCRIPTED_PATH, chat};

/// The file, and its text.
async fn saved(rig: &Rig, id: &str) -> (tempfile::NamedTempFile, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    rig.typed(&["explain", id, "--save", file.path().to_str().unwrap()]).await.ok();
    let text = std::fs::read_to_string(&file).unwrap();
    (file, text)
}

#[tokio::test]
async fn a_saved_decision_goes_the_same_way_again_ties_and_settings_included() {
    let rig = Rig::start(6, &["--policy-set", "tokens_per_request=7"]).await;
    let _busy = rig.park("").await;
    for id in ["a", "b", "c"] {
        Reply::of(rig.chat(&chat(&format!("{id} hush"))).header("x-request-id", id)).await.served_by();
        let (file, text) = saved(&rig, id).await;
        let record = serde_json::from_str::<Value>(&text).unwrap()["decisions"][0]["record"].take();
        assert_eq!(
            [&record["settings"], &record["outcome"]["end"]],
            [&json!({"tokens_per_request": 7}), &json!("completed")]
        );
        assert!(!text.contains("hush") && record["unix_ms"].as_u64() > Some(1_700_000_000_000));
        let replayed = pointsman(&["policy", "replay", file.path().to_str().unwrap(), "least_wait"]).await;
        assert!(replayed.ok().contains("the same worker") && replayed.ok().contains("its own memory"), "{replayed:?}");
    }
}

#[tokio::test]
async fn a_clients_values_are_kept_only_with_the_flag_and_replay_says_what_it_lacks() {
    for flags in [&[][..], &["--keep-client-values"]] {
        let rig = Rig::scripted(3, flags).await;
        Reply::of(rig.scripted_chat("mine", "log 1; route 2")).await.served_by();
        let (file, text) = saved(&rig, "mine").await;
        assert_eq!(text.contains("route 2"), !flags.is_empty());
        let arguments = ["policy", "replay", file.path().to_str().unwrap(), SCRIPTED_PATH];
        let replayed = pointsman(&arguments).await;
        assert_eq!(replayed.ok().contains("Lacks     the header x-script"), flags.is_empty());
        assert_eq!(
            replayed.ok().contains("the same worker") && replayed.stderr.contains("policy output"),
            !flags.is_empty()
        );
        let supplied =
            pointsman(&[&arguments[..], &["--header", "x-script=panic", "--set", "text=oops"]].concat()).await;
        assert!(supplied.ok().contains("faults (trap)") && supplied.ok().contains("oops"), "{supplied:?}");
    }
}

#[tokio::test]
async fn a_case_of_version_1_opens_and_another_file_is_named() {
    let case = format!("{REPOSITORY}/tests/fixtures/cases/v1.json");
    assert!(pointsman(&["policy", "replay", &case, "least_load"]).await.ok().contains("the same worker"));
    pointsman(&["policy", "replay", SCRIPTED_PATH, "random"]).await.fails_with("explain --save");
}
