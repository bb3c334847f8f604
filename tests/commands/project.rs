//! Pushing a project's folder. These projects only copy a component; `languages` builds real ones.

use std::fs;
use std::process::Stdio;

use http::Method;

use super::with_arguments;
use crate::policies::rig::{Rig, SCRIPTED, tiny};
use crate::support::{Config, Gateway, eventually};

/// It writes a file that no `.gitignore` names, and counts its runs in one that is hidden.
const BUILD: &str = "echo >>.runs; echo generated >bindings; echo building; cp source policy.wasm";

fn project(source: &[u8]) -> (Config, String) {
    let folder = Config::new("");
    fs::write(folder.beside("build.sh"), BUILD).unwrap();
    fs::write(folder.beside("bindings"), "generated\n").unwrap();
    fs::write(folder.beside("source"), source).unwrap();
    let path = folder.0.path().display().to_string();
    (folder, path)
}

#[tokio::test]
async fn a_project_is_built_and_checked_and_pushed_only_if_both_succeed() {
    let (rig, (folder, path)) = (Rig::start(2, &[]).await, project(&tiny(0, 0)));
    let pushed = rig.typed(&["policy", "push", &path, "--json"]).await;
    assert_eq!((pushed.json()["name"].as_str(), &*pushed.stderr), (path.rsplit('/').next(), "building\n"));
    rig.typed(&["filter", "push", &path]).await.fails_with("use `pointsman policy push`");

    // Two workers would do for it, but the check has fleets of one.
    fs::write(folder.beside("source"), tiny(1, 0)).unwrap();
    rig.typed(&["policy", "push", &path]).await.fails_with("bad_output in `select`").fails_with("nothing is pushed");
    fs::write(folder.beside("source"), SCRIPTED).unwrap();
    fs::write(folder.beside("build.sh"), format!("{BUILD}; exit 3")).unwrap();
    rig.typed(&["policy", "push", &path]).await.fails_with("build.sh has failed");
    fs::remove_file(folder.beside("build.sh")).unwrap();
    rig.typed(&["policy", "push", &path]).await.fails_with("has no build.sh");
    rig.typed(&["policy", "push", "random", "--watch"]).await.fails_with("--watch needs");
    assert_eq!(rig.manage(Method::GET, "policy").await.json()["revision"], 1);
}

#[tokio::test]
async fn a_watch_pushes_once_for_each_save_and_outlasts_a_broken_one() {
    let (rig, (folder, path)) = (Rig::start(1, &[]).await, project(&tiny(0, 0)));
    let (elsewhere, runs) = (Config::new("1"), || fs::read(folder.beside(".runs")).unwrap_or_default().len());
    let mut watch = with_arguments(&["policy", "push", &path, "--watch", "--set", &format!("x=@{}", elsewhere.path())]);
    watch.env("POINTSMAN_ADMIN_URL", &rig.admin_address).stdout(Stdio::null()).stderr(Stdio::null());
    let _ends_with_the_test = Gateway::around(watch.spawn().unwrap());
    let has_revision = async |revision: u64| {
        eventually("a push", async || rig.manage(Method::GET, "policy").await.json()["revision"] == revision).await
    };
    let save = |source: &[u8]| {
        fs::write(folder.beside(".next"), source).unwrap();
        fs::rename(folder.beside(".next"), folder.beside("source")).unwrap();
    };
    has_revision(1).await;

    save(b"broken");
    eventually("another build", async || runs() == 2).await;
    eventually("it has ended", async || fs::read(folder.beside("policy.wasm")).unwrap() == b"broken").await;
    save(&tiny(0, 1));
    has_revision(2).await;
    elsewhere.write("2");
    has_revision(3).await;
    assert_eq!((runs(), &rig.status().await["settings"]["x"]), (4, &2.into()));
}
