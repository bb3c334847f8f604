//! A policy that is a file follows the file.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;

use super::rig::{Rig, SCRIPTED, accepted, sha256, tiny};
use crate::support::eventually;

const REFUSED: &str = "a changed policy file is refused";

async fn watching(path: &Path) -> Rig {
    let rig = Rig::start(3, &["--policy", path.to_str().unwrap()]).await;
    assert_eq!(rig.choice().await, 0);
    rig
}

async fn follows(rig: &Rig, index: u8) {
    rig.status_becomes("sha256", &sha256(&tiny(index, 0))).await;
    assert_eq!(rig.choice().await, usize::from(index));
}

#[tokio::test]
async fn a_file_is_followed_through_a_rename_a_deletion_and_a_push() {
    let folder = tempfile::tempdir().unwrap();
    let (path, next) = (folder.path().join("mine.wasm"), folder.path().join("next"));
    fs::write(&path, tiny(0, 0)).unwrap();
    let rig = watching(&path).await;

    fs::write(&next, tiny(1, 0)).unwrap();
    fs::rename(&next, &path).unwrap();
    follows(&rig, 1).await;

    fs::remove_file(&path).unwrap();
    assert_eq!(rig.choice().await, 1);
    fs::write(&path, tiny(2, 0)).unwrap();
    follows(&rig, 2).await;

    accepted(&rig.choose(json!({"policy": "random"})).await);
    fs::write(&path, tiny(0, 0)).unwrap();
    follows(&rig, 0).await;
    let status = rig.status().await;
    assert_eq!([&status["name"], &status["origin"]], ["mine", path.to_str().unwrap()]);
}

#[tokio::test]
async fn a_slow_copy_changes_nothing_until_it_is_whole_and_the_settings_stay() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mine.wasm");
    fs::write(&path, tiny(0, 0)).unwrap();
    let rig = Rig::start(2, &["--policy", path.to_str().unwrap(), "--policy-set", "select=route 1"]).await;
    let before = rig.status().await;

    let mut file = fs::File::create(&path).unwrap();
    for part in SCRIPTED.chunks(SCRIPTED.len() / 3 + 1) {
        let refusals = rig.logged(REFUSED).len();
        assert_eq!((rig.status().await, rig.choice().await), (before.clone(), 0));
        file.write_all(part).unwrap();
        let looked = async || rig.logged(REFUSED).len() > refusals || rig.status().await != before;
        eventually("the gateway has looked at the file", looked).await;
    }
    rig.status_becomes("sha256", &sha256(SCRIPTED)).await;
    assert_eq!(rig.choice().await, 1);
}

#[tokio::test]
async fn the_symlink_flip_of_a_config_map_is_followed() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let publish = |index| {
        let version = format!("..v{index}");
        fs::create_dir(at(&version)).unwrap();
        fs::write(at(&version).join("mine.wasm"), tiny(index, 0)).unwrap();
        symlink(&version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish(0);
    symlink("..data/mine.wasm", at("mine.wasm")).unwrap();
    let rig = watching(&at("mine.wasm")).await;
    for index in [1, 2] {
        publish(index);
        fs::remove_dir_all(at(&format!("..v{}", index - 1))).unwrap();
        follows(&rig, index).await;
    }
}
