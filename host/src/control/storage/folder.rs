//! A state folder: `state.json`, and each component and long setting in `components/` under its digest.
//!
//! Components are written first and the state last, each by a rename, so a kill at any moment leaves the old state or
//! the new one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::{Commit, Disk, Kept, MAX_BYTES, VERSION, migrate, version_1, within_limit};
use crate::control::spec::{Components, SETTING_SUFFIX, verified};
use crate::files::{StagedFile, read_bounded, write_atomically};

/// The gateway's own limit on a component applies when it is compiled.
const MAX_COMPONENT_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct StateFile {
    version: u32,
    /// The checksum of the text of `state`.
    sha256: String,
    state: Box<RawValue>,
}

/// Clones share its lock.
#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    lock: Arc<Mutex<Lock>>,
}

enum Lock {
    /// The lock is taken at the first write, so a gateway that keeps nothing leaves no folder.
    NotYet,
    Held {
        _file: File,
    },
    /// What is in the folder now is not what this gateway has read, and must not be overwritten.
    Lost,
    /// The other gateway of an upgrade has the folder, and keeps there what this one tells it.
    Elsewhere,
}

fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text.replace('\r', "")))
}

fn component_path(folder: &Path, name: &str) -> PathBuf {
    let path = folder.join("components").join(name);
    if name.ends_with(SETTING_SUFFIX) { path } else { path.with_extension("wasm") }
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, lock: Arc::new(Mutex::new(Lock::NotYet)) }
    }

    /// The folder of a gateway that is about to take over, which may read it already and may not write yet.
    pub fn ceded(path: PathBuf) -> Self {
        Self { path, lock: Arc::new(Mutex::new(Lock::Elsewhere)) }
    }

    /// Nothing is written from now on.
    pub fn cede(&self) {
        *self.lock.lock() = Lock::Elsewhere;
    }

    /// Takes the folder, after the other gateway has ceded it.
    pub fn take_back(&self) -> anyhow::Result<()> {
        *self.lock.lock() = Lock::NotYet;
        if self.path.exists() { self.lock() } else { Ok(()) }
    }

    pub fn is_ceded(&self) -> bool {
        matches!(*self.lock.lock(), Lock::Elsewhere)
    }

    fn state_path(&self) -> PathBuf {
        self.path.join("state.json")
    }

    /// Makes the folder this gateway's, until it ends. That must come before [`Disk::load`], if there is anything to load.
    pub fn lock(&self) -> anyhow::Result<()> {
        let lock = &mut *self.lock.lock();
        if let Lock::NotYet = lock {
            let path = self.path.join("lock");
            let file = fs::create_dir_all(&self.path).and_then(|()| File::create(&path));
            let file = file.with_context(|| format!("cannot write {}", path.display()))?;
            *lock = if file.try_lock().is_ok() { Lock::Held { _file: file } } else { Lock::Lost };
        }
        let is_held = matches!(lock, Lock::Held { .. });
        ensure!(is_held, "another gateway is using {}; give each its own with --state-dir", self.path.display());
        Ok(())
    }
}

impl Disk for Folder {
    fn load(&self) -> anyhow::Result<Option<(Kept, Components)>> {
        let damaged = |path: &Path| {
            format!("{} is damaged; restore it, or empty its state folder to start without the pushes", path.display())
        };
        let path = self.state_path();
        let has_components = fs::read_dir(self.path.join("components")).is_ok_and(|mut all| all.next().is_some());
        if path.symlink_metadata().is_err() && !has_components {
            return Ok(None);
        }

        let read = || {
            let text = String::from_utf8(read_bounded(&path, MAX_BYTES as u64)?)?;
            let file: StateFile = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            let kept: Kept = migrate::<version_1::Kept, _>(file.version, file.state.get())?;
            ensure!(digest(file.state.get()) == file.sha256, "it does not match its checksum");
            Ok(kept)
        };
        let kept = read().with_context(|| damaged(&path))?;

        let mut components = Components::new();
        for name in kept.record.components() {
            let path = component_path(&self.path, &name);
            let bytes = read_bounded(&path, MAX_COMPONENT_BYTES).and_then(|bytes| verified(&name, bytes));
            components.insert(name, bytes.with_context(|| damaged(&path))?);
        }
        Ok(Some((kept, components)))
    }

    fn stage(&self, kept: &Kept, components: &Components) -> anyhow::Result<Commit> {
        if self.is_ceded() {
            return Ok(Box::new(|| Ok(())));
        }
        self.lock()?;
        let cannot_write = |path: &Path| format!("cannot write {}", path.display());
        let folder = self.path.clone();
        let path = self.state_path();

        // Components with no state would read as damage.
        if !components.is_empty() && !path.exists() {
            write_atomically(&path, &[state_text(&Kept::default())?.as_bytes()])
                .with_context(|| cannot_write(&path))?;
        }
        for (name, bytes) in components {
            let path = component_path(&folder, name);
            if !path.metadata().is_ok_and(|file| file.len() == bytes.len() as u64) {
                write_atomically(&path, &[bytes]).with_context(|| cannot_write(&path))?;
            }
        }
        let staged = StagedFile::write(&path, &[state_text(kept)?.as_bytes()]).with_context(|| cannot_write(&path))?;

        let needed = components.keys().map(|name| component_path(&folder, name)).collect();
        Ok(Box::new(move || {
            staged.put_in_place().with_context(|| cannot_write(&path))?;
            tidy(&folder, &needed);
            Ok(())
        }))
    }

    fn name(&self) -> String {
        self.path.display().to_string()
    }
}

fn state_text(kept: &Kept) -> anyhow::Result<String> {
    let state = RawValue::from_string(serde_json::to_string_pretty(kept)?)?;
    let file = StateFile { version: VERSION, sha256: digest(state.get()), state };
    within_limit(serde_json::to_string_pretty(&file)? + "\n")
}

/// Removes the components that the state no longer names, and what a kill has left half written.
fn tidy(folder: &Path, needed: &BTreeSet<PathBuf>) {
    let components = folder.join("components");
    for entry in [&components, folder].into_iter().flat_map(fs::read_dir).flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let sha256 = name.strip_suffix(".wasm").or(name.strip_suffix(SETTING_SUFFIX));
        let is_unused = sha256.is_some_and(|sha256| sha256.len() == 64) && !needed.contains(&entry.path());
        let is_temporary = name.starts_with(".tmp") && name.len() == 10;
        if is_temporary || (is_unused && entry.path().starts_with(&components)) {
            _ = fs::remove_file(entry.path());
        }
    }
}
