//! Keeps what each key file holds. Every file is read and followed on its own, so a bad one holds up no other.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::anyhow;
use parking_lot::Mutex;

use super::watch::{History, POLL, stamp};
use crate::config::keys::{is_pipe, read_key_file};

/// Has one entry for each key flag, or for each tenant.
#[derive(Clone, Default)]
pub struct KeyFiles(Arc<Mutex<HashMap<PathBuf, KeyFile>>>);

struct KeyFile {
    /// None for a pipe, which can be read only once.
    history: Option<History>,
    /// The keys, or why there are none.
    keys: Result<Vec<String>, String>,
}

impl KeyFiles {
    /// The first call for a path reads the file, and starts to follow it.
    pub fn keys(&self, path: &Path) -> anyhow::Result<Vec<String>> {
        let mut files = self.0.lock();
        let file = files.entry(path.to_owned()).or_insert_with(|| KeyFile::open(path));
        file.keys.clone().map_err(|cause| anyhow!(cause))
    }

    /// Stops following all other files.
    pub fn retain(&self, paths: &HashSet<&Path>) {
        self.0.lock().retain(|path, _| paths.contains(path.as_path()));
    }

    /// Returns once some file has other keys, or another reason for having none.
    pub async fn changed(&self) {
        loop {
            tokio::time::sleep(POLL).await;
            if self.0.lock().is_empty() {
                continue;
            }
            let files = self.clone();
            if tokio::task::spawn_blocking(move || files.poll()).await.unwrap_or_default() {
                return;
            }
        }
    }

    fn poll(&self) -> bool {
        let mut has_changed = false;
        for (path, file) in self.0.lock().iter_mut() {
            has_changed |= file.poll(path);
        }
        has_changed
    }
}

impl KeyFile {
    fn open(path: &Path) -> Self {
        Self { history: (!is_pipe(path)).then(|| History::of(path)), keys: read(path) }
    }

    /// Returns whether the keys have changed.
    fn poll(&mut self, path: &Path) -> bool {
        let Some(history) = &mut self.history else { return false };
        let has_changed = history.has_changed(stamp(path));
        // A read can fail for a reason that no stamp shows, such as a lack of file descriptors.
        let is_retried = self.keys.is_err() && history.is_settled();
        if !has_changed && !is_retried {
            return false;
        }
        // Opening a pipe would block until someone wrote to it.
        let keys =
            if is_pipe(path) { Err(format!("{} is no longer a plain file", path.display())) } else { read(path) };
        let differs = keys != self.keys;
        self.keys = keys;
        differs
    }
}

fn read(path: &Path) -> Result<Vec<String>, String> {
    read_key_file(path).map_err(|cause| format!("{cause:#}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_keeps_changing_is_not_read_and_holds_up_no_other() {
        let (folder, files) = (tempfile::tempdir().unwrap(), KeyFiles::default());
        let [busy, calm] = ["busy", "calm"].map(|name| folder.path().join(name));
        for path in [&busy, &calm] {
            std::fs::write(path, "old").unwrap();
            assert_eq!(files.keys(path).unwrap(), ["old"]);
        }
        std::fs::write(&calm, "newer").unwrap();
        for (part, has_changed) in [("h", false), ("ha", true), ("half", false)] {
            std::fs::write(&busy, part).unwrap();
            assert_eq!(files.poll(), has_changed);
        }
        assert_eq!([files.keys(&busy).unwrap(), files.keys(&calm).unwrap()], [["old"], ["newer"]]);
    }
}
