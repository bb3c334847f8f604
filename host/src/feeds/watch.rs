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
    path: PathBuf,
    reported: Stamp,
}

impl FileWatch {
    /// Make it before the file is first read, so that no change falls between the two.
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), reported: stamp(path) }
    }

    /// Returns once the file differs from last time and has looked the same twice in a row.
    pub async fn changed(&mut self) {
        let mut last = self.reported;
        loop {
            tokio::time::sleep(POLL).await;
            let path = self.path.clone();
            let now = tokio::task::spawn_blocking(move || stamp(&path)).await.unwrap_or_default();
            if now.is_some() && now != self.reported && now == last {
                self.reported = now;
                return;
            }
            last = now;
        }
    }
}
