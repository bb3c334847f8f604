//! Notices that a file has changed and has stopped changing.
//!
//! It polls what the path leads to. File-system events would miss network mounts, and would need a
//! case each for a rename, a copy in place and the symlink flip of a Kubernetes ConfigMap.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

const POLL: Duration = Duration::from_millis(200);

/// Device, inode, size, and the times of the last write and the last change.
type Stamp = Option<(u64, u64, u64, [i64; 4])>;

fn stamp(path: &Path) -> Stamp {
    let file = path.metadata().ok()?;
    Some((file.dev(), file.ino(), file.size(), [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]))
}

pub struct FileWatch {
    paths: Vec<PathBuf>,
    reported: Vec<Stamp>,
}

impl FileWatch {
    /// Make it before the files are first read, so that no change falls between the two.
    pub fn new(paths: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        let paths: Vec<_> = paths.into_iter().map(|path| path.as_ref().to_owned()).collect();
        Self { reported: paths.iter().map(|path| stamp(path)).collect(), paths }
    }

    /// Returns once a file differs from last time, and all have looked the same twice in a row.
    pub async fn changed(&mut self) {
        if self.paths.is_empty() {
            return std::future::pending().await;
        }
        let mut last = self.reported.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let paths = self.paths.clone();
            let look = move || paths.iter().map(|path| stamp(path)).collect();
            let now: Vec<_> = tokio::task::spawn_blocking(look).await.unwrap_or_default();
            if now == last && now.iter().zip(&self.reported).any(|(now, reported)| now.is_some() && now != reported) {
                self.reported = now;
                return;
            }
            last = now;
        }
    }
}
