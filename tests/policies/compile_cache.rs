//! Compiled policies on disk run as native code, so only private and intact ones are used.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::rig::{Rig, accepted, assert_has, tiny};

/// Starts a gateway with a policy that routes to worker 1, and checks that it does.
async fn start(home: &Path) -> Rig {
    let policy = home.join("mine.wasm");
    fs::write(&policy, tiny(1, 0)).unwrap();
    let rig = Rig::start(
        2,
        &["--policy", policy.to_str().unwrap(), "--session-admission", "off", "--cache-dir", home.to_str().unwrap()],
    )
    .await;
    assert_eq!(rig.choice().await, 1);
    rig
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[tokio::test]
async fn a_cached_policy_is_reused_only_while_it_is_private_and_intact() {
    let home = tempfile::tempdir().unwrap();
    start(home.path()).await;
    let folder = home.path().join("compiled");
    let [file] = files(&folder).try_into().unwrap();
    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    assert_eq!((mode(&folder), mode(&file)), (0o700, 0o600));

    let is_compiled_again = async || {
        // Kept open, so that a new file cannot have its inode.
        let before = fs::File::open(&file).unwrap();
        start(home.path()).await;
        before.metadata().unwrap().ino() != file.metadata().unwrap().ino()
    };
    assert!(!is_compiled_again().await);

    let mut code = fs::read(&file).unwrap();
    let middle = code.len() / 2;
    code[middle] ^= 1;
    for damaged in [&code[..], &[]] {
        fs::write(&file, damaged).unwrap();
        assert!(is_compiled_again().await);
    }
    fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
    assert!(is_compiled_again().await);
}

#[tokio::test]
async fn an_edit_of_a_large_component_reuses_its_other_functions_and_runs_the_changed_one() {
    let home = tempfile::tempdir().unwrap();
    let rig = Rig::start(3, &["--cache-dir", home.path().to_str().unwrap()]).await;
    let mut versions = Vec::new();
    for index in [1, 2] {
        let others: String =
            (0..200).map(|n| format!("(func (export \"f{n}\") (result i32) (i32.const {n}))")).collect();
        let padding = format!("(@custom \"padding\" \"{}\")", "x".repeat(3 << 20));
        let module = include_str!("../guests/tiny.wat").replace("INDEX", &index.to_string()).replace("MARK", "0");
        let module = module.replace(";; Zeroed", &format!("{others} {padding}\n;;"));
        accepted(&rig.push(&wat::parse_str(module).unwrap(), &[]).await);
        assert_eq!(rig.choice().await, index);
        let all = files(&home.path().join("compiled"));
        let functions = all.iter().find(|file| file.to_str().unwrap().contains("/functions-")).unwrap();
        versions.push(fs::read(functions).unwrap());
    }
    assert!(versions[0] == versions[1], "they are written again only if many are new");
}

#[tokio::test]
async fn a_folder_that_others_can_write_to_or_that_is_a_link_is_not_used() {
    for (name, mode) in [("compiled", 0o777), ("documents", 0o700)] {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join(name);
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(mode)).unwrap();
        if name != "compiled" {
            symlink(&folder, home.path().join("compiled")).unwrap();
        }
        let rig = start(home.path()).await;
        assert!(files(&folder).is_empty());
        assert_has(&rig.row("compiled policies will not be kept", |_| true).await["cause"], "mode 700");
    }
}
