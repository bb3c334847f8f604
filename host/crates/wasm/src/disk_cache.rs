//! Keeps compiled policies and their libraries on disk, since compiling one written in Python takes many seconds.
//!
//! What is read back runs as native code. So the folder is used only if it belongs to this user and
//! nobody else can enter it, and a file only if its checksum holds.

use std::fs::{self, DirBuilder, File};
use std::hash::{Hash, Hasher};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::ensure;
use wasmtime::Engine;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

/// Room for about 70 policies written in Python. Past this size, the least recently used files are deleted.
const MAX_BYTES: u64 = 1 << 30;

pub(super) struct DiskCache {
    folder: PathBuf,
    /// A hash of wasmtime's version, its settings and the processor's features.
    compiler_hash: u64,
}

impl DiskCache {
    pub fn open(parent: &Path, engine: &Engine) -> anyhow::Result<Self> {
        let folder = parent.join("compiled");
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;

        // A link is refused, since it could point `prune` at any private folder of this user's.
        let metadata = fs::symlink_metadata(&folder)?;
        ensure!(
            metadata.is_dir() && is_private(&metadata),
            "{} must be a folder, not a link, that belongs to this user and has mode 700",
            folder.display()
        );

        let mut hasher = Xxh3::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        Ok(Self { folder, compiler_hash: hasher.finish() })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}-{:016x}", self.compiler_hash))
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        let mut file = File::open(self.path(name)).ok()?;
        // The open file is checked too, so that swapping the folder after `open` gains nothing.
        if !is_private(&file.metadata().ok()?) {
            return None;
        }

        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (content, checksum) = bytes.split_last_chunk()?;
        if xxh3_128(content) != u128::from_le_bytes(*checksum) {
            return None;
        }

        // `prune` takes this time for the last use.
        _ = file.set_modified(SystemTime::now());
        bytes.truncate(content.len());
        Some(bytes)
    }

    pub fn put(&self, name: &str, content: &[u8]) -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(content)?;
        file.write_all(&xxh3_128(content).to_le_bytes())?;
        file.persist(self.path(name))?;
        self.prune()
    }

    fn prune(&self) -> std::io::Result<()> {
        let entries = fs::read_dir(&self.folder)?.flatten();
        let mut files: Vec<_> = entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))).collect();
        files.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.modified().ok()));

        let mut total = 0;
        for (metadata, path) in files {
            total += metadata.len();
            if total > MAX_BYTES {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o077 == 0
}
