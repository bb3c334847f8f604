//! A folder with a `build.sh`, as `policy new` writes it: builds it, and notices when its sources change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use pointsman_core::policy::Kind;
use xxhash_rust::xxh3::xxh3_64;

use crate::files::read_bounded;
use crate::sources::watch::{POLL, Stamp, stamp};

const SCRIPT: &str = "build.sh";
const MAX_WATCHED_FILES: usize = 10_000;
/// The default limit on a component. Changes to a larger file go unnoticed.
const MAX_WATCHED_BYTES: u64 = 64 << 20;

pub fn is_project(path: &Path) -> bool {
    path.join(SCRIPT).is_file()
}

/// Returns the component's path. What the build prints goes to standard error.
pub fn build(folder: &Path, kind: Kind) -> anyhow::Result<PathBuf> {
    ensure!(is_project(folder), "{} has no {SCRIPT}; `pointsman policy new` writes a project", folder.display());
    let folder = &folder.canonicalize()?;
    let script = folder.join(SCRIPT);
    let mut shell = Command::new("sh");
    shell.arg(SCRIPT).current_dir(folder).stdin(Stdio::null()).stdout(std::io::stderr());
    let status = shell.status().with_context(|| format!("cannot run {}", script.display()))?;
    ensure!(status.success(), "{} has failed ({status}), so nothing is pushed", script.display());

    let other = if kind == Kind::Policy { Kind::Filter } else { Kind::Policy };
    let [built, of_other_kind] = [kind, other].map(|kind| folder.join(format!("{kind}.wasm")));
    ensure!(built.exists() || !of_other_kind.exists(), "this is a {other}; use `pointsman {other} push`");
    ensure!(built.exists(), "{} has written no {kind}.wasm", script.display());
    Ok(built)
}

/// The files that `--watch` follows. They are compared by content, since a build may write the same files again.
pub struct Sources {
    /// Files, and projects' folders.
    roots: Vec<PathBuf>,
    files: BTreeMap<PathBuf, Version>,
}

#[derive(Clone, Copy, PartialEq)]
struct Version {
    stamp: Stamp,
    hash: Option<u64>,
}

impl Sources {
    pub fn new(roots: Vec<PathBuf>) -> anyhow::Result<Self> {
        let mut sources = Self { roots, files: BTreeMap::new() };
        sources.look()?;
        Ok(sources)
    }

    /// Returns the name of a changed file, once all have stopped changing.
    pub async fn changed(&mut self) -> anyhow::Result<PathBuf> {
        let mut changed = None;
        loop {
            match (self.look()?, changed) {
                (None, Some(path)) => return Ok(path),
                (now, _) => changed = now,
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// One of the files that have changed since the last look.
    fn look(&mut self) -> anyhow::Result<Option<PathBuf>> {
        let mut files = BTreeMap::new();
        for path in self.roots.iter().flat_map(|root| files_under(root)) {
            ensure!(
                files.len() < MAX_WATCHED_FILES,
                "over {MAX_WATCHED_FILES} files to watch; name some in .gitignore"
            );
            let stamp = stamp(&path);
            let known = self.files.get(&path).filter(|known| known.stamp == stamp).copied();
            let hash = || read_bounded(&path, MAX_WATCHED_BYTES).ok().map(|bytes| xxh3_64(&bytes));
            let version = known.unwrap_or_else(|| Version { stamp, hash: hash() });
            files.insert(path, version);
        }
        let before = std::mem::replace(&mut self.files, files);
        let differs = |path: &&PathBuf| {
            self.files.get(*path).map(|version| version.hash) != before.get(*path).map(|version| version.hash)
        };
        Ok(self.files.keys().chain(before.keys()).find(differs).cloned())
    }
}

/// The files in a folder, except hidden ones, editors' backups, components and what its `.gitignore` names.
fn files_under(root: &Path) -> impl Iterator<Item = PathBuf> {
    let mut walk = ignore::WalkBuilder::new(root);
    walk.require_git(false).parents(false).git_global(false).filter_entry(|entry| {
        let name = entry.file_name().to_string_lossy();
        !name.ends_with(".wasm") && !name.ends_with('~')
    });
    walk.build().flatten().map(ignore::DirEntry::into_path).filter(|path| path.is_file())
}
