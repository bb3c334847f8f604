//! Appends lines to a trace, and mends the end that a kill or a full disk has left.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::ensure;
use pointsman_sim::trace::recorded::{Line, MAX_LINE_BYTES, TORN_MARK};
use serde::de::IgnoredAny;

pub struct TraceFile {
    file: File,
    may_be_torn: bool,
}

impl TraceFile {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let mut start = vec![0; file.metadata()?.len().min(4096) as usize];
        file.read_exact_at(&mut start, 0)?;
        let start = String::from_utf8_lossy(&start);
        let first = start.trim_start_matches('\u{feff}').trim_start().lines().next().unwrap_or_default();
        ensure!(
            first.contains("\"timestamp\"") || first.contains("\"hash_ids\"") || begins_a_line_of_ours(first),
            "the file holds something other than a trace in UTF-8; name another"
        );
        Ok(Self { file, may_be_torn: true })
    }

    /// One unbuffered write for each line, so that a killed process has lost at most its queue.
    pub fn append(&mut self, line: &Line) -> std::io::Result<()> {
        let mut bytes = if self.may_be_torn { self.missing_end()?.into_bytes() } else { Vec::new() };
        serde_json::to_writer(&mut bytes, line)?;
        bytes.push(b'\n');
        let written = self.file.write_all(&bytes);
        self.may_be_torn = written.is_err();
        written
    }

    /// What the file's last line needs before another can follow.
    fn missing_end(&self) -> std::io::Result<String> {
        let size = self.file.metadata()?.len();
        let mut tail = vec![0; size.min(MAX_LINE_BYTES as u64) as usize];
        let start = size - tail.len() as u64;
        self.file.read_exact_at(&mut tail, start)?;
        let last_line = tail.rsplit(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default();
        Ok(match last_line.trim_ascii_end() {
            [] => String::new(),
            line if serde_json::from_slice::<IgnoredAny>(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))
                .is_ok() =>
            {
                "\n".to_owned()
            }
            _ => format!("{TORN_MARK}\n"),
        })
    }
}

/// True of an empty file too.
fn begins_a_line_of_ours(line: &str) -> bool {
    "{\"timestamp\"".starts_with(line.trim_end_matches(TORN_MARK))
}
