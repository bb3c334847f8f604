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
async fn an_edit_of_a_large_components_data_reuses_its_code_and_routes_by_the_new_data() {
    let home = tempfile::tempdir().unwrap();
    let flags = ["--no-state", "--cache-dir", home.path().to_str().unwrap()];
    let with_data = |index: usize| {
        let padding = format!("(func {}) (@custom \"padding\" \"{}\")", "nop ".repeat(200_000), "x".repeat(3 << 20));
        let module = include_str!("../guests/tiny.wat")
            .replace("(i32.const INDEX)", "(i32.load8_u (i32.const 4096))")
            .replace("MARK", "0")
            .replace(r#""memory") 1)"#, &format!(r#""memory") {index}) {padding} (data (i32.const 4096) "\0{index}")"#))
            .replace("(component", r#"(component (@producers (processed-by "wit-component" "1"))"#);
        wat::parse_str(module).unwrap()
    };
    let libraries = || {
        let all = files(&home.path().join("compiled"));
        Vec::from_iter(all.into_iter().filter(|file| file.to_str().unwrap().contains("/library-")))
    };
    // The third finds all on disk, and the last lacks the library.
    for (turn, index) in [1, 2, 2, 1].into_iter().enumerate() {
        if turn == 3 {
            fs::remove_file(&libraries()[0]).unwrap();
        }
        let rig = Rig::start(3, &flags).await;
        accepted(&rig.push(&with_data(index), &[]).await);
        assert_eq!((rig.choice().await, libraries().len()), (index, 1));
    }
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
