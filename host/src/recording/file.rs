//! Appends JSON lines to a file. It follows the path when the file is rotated, and mends the end that a kill or a full
//! disk has left.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use pointsman_sim::trace::recorded::MAX_LINE_BYTES;
use serde::de::IgnoredAny;

#[derive(Clone, Copy)]
pub struct Format {
    /// As in "a trace".
    pub name: &'static str,
    /// Whether a file that starts with this line is one to append to.
    pub starts_with: fn(&str) -> bool,
    /// Ends a line that was cut short. Without one, such a line is removed, so that every line stays JSON.
    pub torn_mark: Option<&'static str>,
}

pub struct LineFile {
    path: PathBuf,
    format: Format,
    file: File,
    may_be_torn: bool,
}

/// A pipe or a terminal is only written to.
fn open(path: &Path) -> io::Result<File> {
    let is_file = path.metadata().map_or(true, |found| found.is_file());
    File::options().read(is_file).append(true).create(true).open(path)
}

/// As far as that shows without making the file, or opening a pipe.
pub(super) fn check_path(path: &Path, format: Format) -> anyhow::Result<()> {
    match path.metadata() {
        Ok(found) if found.is_file() || found.is_dir() => LineFile::open(path, format).map(drop),
        Ok(_) => Ok(()),
        Err(_) => Ok(Path::new(".").join(path).with_file_name(".").metadata().map(drop)?),
    }
}

impl LineFile {
    pub fn open(path: &Path, format: Format) -> anyhow::Result<Self> {
        let opened = Self { path: path.to_owned(), format, file: open(path)?, may_be_torn: true };
        let mut start = vec![0; opened.size()?.min(4096) as usize];
        opened.file.read_exact_at(&mut start, 0)?;
        let start = String::from_utf8_lossy(&start);
        let first = start.trim_start_matches('\u{feff}').trim_start().lines().next().unwrap_or_default();
        // Standard output may be a file that has other lines too.
        let is_ours = path.starts_with("/dev") || (format.starts_with)(first);
        ensure!(is_ours, "the file holds something other than {} in UTF-8; name another", format.name);
        Ok(opened)
    }

    fn size(&self) -> io::Result<u64> {
        self.file.metadata().map(|file| if file.is_file() { file.len() } else { 0 })
    }

    /// Opens the path again if the file has been moved or removed. Says whether the next line is the file's first.
    pub fn follow_path(&mut self) -> io::Result<bool> {
        let own = self.file.metadata()?;
        if !self.path.metadata().is_ok_and(|found| (found.dev(), found.ino()) == (own.dev(), own.ino())) {
            self.file = open(&self.path)?;
            self.may_be_torn = true;
            return Ok(self.size()? == 0);
        }
        Ok(own.is_file() && own.len() == 0)
    }

    /// Nothing is buffered here, so that a killed process has lost at most its queue.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        if self.may_be_torn {
            self.mend_end()?;
        }
        let written = self.file.write_all(lines);
        self.may_be_torn = written.is_err();
        written
    }

    fn mend_end(&mut self) -> io::Result<()> {
        let size = self.size()?;
        let mut tail = vec![0; size.min(MAX_LINE_BYTES as u64) as usize];
        let start = size - tail.len() as u64;
        self.file.read_exact_at(&mut tail, start)?;
        let last_line = tail.rsplit(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default();
        let json = last_line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(last_line);
        match self.format.torn_mark {
            _ if json.trim_ascii().is_empty() => Ok(()),
            _ if serde_json::from_slice::<IgnoredAny>(json).is_ok() => writeln!(self.file),
            Some(mark) => writeln!(self.file, "{mark}"),
            None if json.starts_with(b"{") => self.file.set_len(size - last_line.len() as u64),
            None => writeln!(self.file),
        }
    }
}
