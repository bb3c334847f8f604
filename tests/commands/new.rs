//! `pointsman policy new`. `languages` builds what it writes.

use std::fs;
use std::path::Path;

use super::{REPOSITORY, pointsman};

#[tokio::test]
async fn every_project_has_a_readme_a_build_script_and_the_wit() {
    let folder = tempfile::tempdir().unwrap();
    let wit = fs::read(format!("{REPOSITORY}/wit/policy.wit")).unwrap();
    for language in ["rust", "python", "js", "c", "go"] {
        let project = folder.path().join("a b").join(language);
        let ran = pointsman(&["policy", "new", "--lang", language, project.to_str().unwrap()]).await;
        assert!(ran.ok().contains(&format!("cd '{}'\n  pointsman policy push .", project.display())), "{ran:?}");
        assert!(project.join("README.md").is_file() && project.join("build.sh").is_file());
        let copy = if language == "rust" { "sdk/wit/policy.wit" } else { "wit/policy.wit" };
        assert_eq!(fs::read(project.join(copy)).unwrap(), wit);
    }
    for source in fs::read_dir(format!("{REPOSITORY}/policies/sdk/src")).unwrap().flatten() {
        let copy = folder.path().join("a b/rust/sdk/src").join(source.file_name());
        assert_eq!(fs::read(&copy).ok(), fs::read(source.path()).ok(), "{}", copy.display());
    }
}

#[tokio::test]
async fn only_a_new_or_empty_folder_is_written_to() {
    let new = async |path: &Path| pointsman(&["policy", "new", "--lang", "c", path.to_str().unwrap()]).await;
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("policy.c");
    new(folder.path()).await.ok();
    fs::write(&source, "mine").unwrap();
    new(folder.path()).await.fails_with("is not empty");
    new(&source).await.fails_with("cannot be the project's folder");
    assert_eq!(fs::read_to_string(source).unwrap(), "mine");
}
