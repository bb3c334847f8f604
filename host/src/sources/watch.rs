//! Notices that a file has changed and has stopped changing.
//!
//! It polls what the path leads to. File-system events would miss network mounts, and would need a
//! case each for a rename, a copy in place and the symlink flip of a Kubernetes ConfigMap.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

static HANGUPS: AtomicU64 = AtomicU64::new(0);

/// The process has had SIGHUP, which asks it to read its files again.
pub fn note_hangup() {
    HANGUPS.fetch_add(1, Ordering::Relaxed);
}

pub const POLL: Duration = Duration::from_millis(200);

/// None for a missing file.
pub type Stamp = Option<FileStamp>;

/// What tells one version of a file from another, without reading it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileStamp {
    device: u64,
    inode: u64,
    size: u64,
    /// The times of the last write and of the last change, each in seconds and nanoseconds.
    times: [i64; 4],
}

pub fn stamp(path: &Path) -> Stamp {
    let file = path.metadata().ok()?;
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    Some(FileStamp { device: file.dev(), inode: file.ino(), size: file.size(), times })
}

/// What the polls have seen of one file.
pub(super) struct History {
    reported: Stamp,
    last: Stamp,
}

impl History {
    /// Make it before the file is first read, so that no change falls between the two.
    pub fn of(path: &Path) -> Self {
        let now = stamp(path);
        Self { reported: now, last: now }
    }

    /// Takes the next poll's stamp. True once for each change, when the file has looked the same twice in a row.
    pub fn has_changed(&mut self, now: Stamp) -> bool {
        let has_changed = now == self.last && now != self.reported;
        self.last = now;
        if has_changed {
            self.reported = now;
        }
        has_changed
    }

    /// False while a change is under way.
    pub fn is_settled(&self) -> bool {
        self.last == self.reported
    }
}

pub struct FileWatch {
    paths: Vec<PathBuf>,
    histories: Vec<History>,
    /// How many hangups have been reported. None if hangups do not count as changes.
    hangups: Option<u64>,
}

impl FileWatch {
    /// Make it before the files are first read, so that no change falls between the two.
    pub fn new(paths: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        let paths: Vec<_> = paths.into_iter().map(|path| path.as_ref().to_owned()).collect();
        Self { histories: paths.iter().map(|path| History::of(path)).collect(), paths, hangups: None }
    }

    pub fn and_hangups(self) -> Self {
        Self { hangups: Some(HANGUPS.load(Ordering::Relaxed)), ..self }
    }

    /// Returns once any file has changed and settled, whatever the others do. A file that is deleted does not count.
    pub async fn changed(&mut self) {
        if self.paths.is_empty() {
            return std::future::pending().await;
        }
        let mut has_changed = false;
        while !has_changed {
            tokio::time::sleep(POLL).await;
            let paths = self.paths.clone();
            let look = move || paths.iter().map(|path| stamp(path)).collect();
            let stamps: Vec<_> = tokio::task::spawn_blocking(look).await.unwrap_or_default();
            for (history, now) in self.histories.iter_mut().zip(stamps) {
                has_changed |= history.has_changed(now) && now.is_some();
            }
            if let Some(reported) = &mut self.hangups {
                let hangups = HANGUPS.load(Ordering::Relaxed);
                has_changed |= *reported != hangups;
                *reported = hangups;
            }
        }
    }
}
