//! Keeps pushes in `--state-dir`: `state.json`, and each component in `components/` under its digest.
//!
//! Components are written first and the state last, each by a rename, so a kill at any moment leaves the old state or
//! the new one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use pointsman_wasm::{StagedFile, write_atomically};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::lineup::Place;
use super::record::{self, Components, Record, VERSION};
use crate::files::read_bounded;

const MAX_STATE_BYTES: u64 = 64 << 20;
/// The gateway's own limit on a component applies when it is compiled.
const MAX_COMPONENT_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct StateFile {
    version: u32,
    /// Of the text of `state`.
    sha256: String,
    state: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub struct Kept {
    pub record: Record,
    /// The fingerprint of what the flags and the config file named for each place.
    pub configured: Vec<(Place, String)>,
    /// It is what the replicas last shared, as far as this one knows.
    pub was_shared: bool,
}

#[derive(Clone)]
pub struct StateDir(PathBuf);

fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text.replace('\r', "")))
}

impl StateDir {
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    pub fn state_path(&self) -> PathBuf {
        self.0.join("state.json")
    }

    fn components(&self) -> PathBuf {
        self.0.join("components")
    }

    /// The folder is this gateway's until the file is dropped.
    pub fn lock(&self) -> anyhow::Result<File> {
        let path = self.0.join("lock");
        let file = fs::create_dir_all(&self.0).and_then(|()| File::create(&path));
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        file.try_lock()
            .with_context(|| format!("another gateway is using {}; each needs its own", self.0.display()))?;
        Ok(file)
    }

    /// None for a folder that has never been used.
    pub fn read(&self) -> anyhow::Result<Option<(Kept, Components)>> {
        let damaged = |path: &Path| {
            format!("{} is damaged; restore it, or empty its state folder to start without the pushes", path.display())
        };
        let path = self.state_path();
        if path.symlink_metadata().is_err()
            && fs::read_dir(self.components()).map_or(true, |mut all| all.next().is_none())
        {
            return Ok(None);
        }
        let read = || {
            let bytes = read_bounded(&path, MAX_STATE_BYTES)?;
            let file: StateFile = record::parse(encoding_rs::UTF_8.decode(&bytes).0.as_bytes())?;
            ensure!(digest(file.state.get()) == file.sha256, "it does not match its checksum");
            Ok(serde_json::from_str::<Kept>(file.state.get())?)
        };
        let kept = read().with_context(|| damaged(&path))?;
        let component = |sha256: &str| {
            let path = self.components().join(sha256).with_extension("wasm");
            let bytes = read_bounded(&path, MAX_COMPONENT_BYTES).and_then(|bytes| record::verified(sha256, bytes));
            anyhow::Ok((sha256.to_owned(), bytes.with_context(|| damaged(&path))?))
        };
        let components = kept.record.components().into_iter().map(component).collect::<Result<_, _>>()?;
        Ok(Some((kept, components)))
    }

    /// Does all that a full disk could refuse.
    pub fn stage(&self, kept: &Kept, components: &Components) -> anyhow::Result<StagedFile> {
        for (sha256, bytes) in components {
            let path = self.components().join(sha256).with_extension("wasm");
            if path.metadata().map_or(true, |file| file.len() != bytes.len() as u64) {
                write_atomically(&path, &[bytes]).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        let state = RawValue::from_string(serde_json::to_string_pretty(kept)?)?;
        let text = serde_json::to_string_pretty(&StateFile { version: VERSION, sha256: digest(state.get()), state })?;
        ensure!(text.len() < MAX_STATE_BYTES as usize, "the pushes' settings have more than {MAX_STATE_BYTES} bytes");
        let path = self.state_path();
        StagedFile::write(&path, &[text.as_bytes(), b"\n"]).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Removes the components that the state no longer names, and what a kill has left half written.
    pub fn tidy(&self, components: &Components) {
        for entry in [self.components(), self.0.clone()].iter().flat_map(fs::read_dir).flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_unused = name.strip_suffix(".wasm").is_some_and(|it| it.len() == 64 && !components.contains_key(it));
            if (name.starts_with(".tmp") && name.len() == 10)
                || (is_unused && entry.path().starts_with(self.components()))
            {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}
