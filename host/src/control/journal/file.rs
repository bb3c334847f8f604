//! A file with a line for its version, and then one for each change. It is made only when there is something to keep,
//! and written anew when it has doubled.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};

use crate::control::storage::Folder;
use crate::files::write_atomically;
use crate::net::Occasional;

/// Far above two lines for each of ten million entries.
const MAX_FILE_BYTES: u64 = 4 << 30;
/// The file is not written anew before it has grown by this much.
const LEAST_GROWTH_BYTES: usize = 1 << 20;

pub struct Format {
    pub name: &'static str,
    pub version: u32,
    /// Ends the sentence "a restart forgets ...".
    pub content: &'static str,
}

pub struct Journal {
    folder: Folder,
    path: PathBuf,
    format: Format,
    /// None unless the file is known to be whole.
    open: Option<OpenFile>,
    warnings: Occasional,
}

struct OpenFile {
    file: File,
    /// How many more bytes may be appended before the file is written anew.
    room: usize,
}

impl Journal {
    pub const RETRY_AFTER: Duration = Duration::from_secs(1);

    /// Gives `enter` each entry that an earlier run has left. `parse` returns none for a line that it cannot read.
    pub fn open<T>(
        folder: &Folder,
        format: Format,
        parse: impl Fn(&[u8]) -> Option<T>,
        enter: impl Fn(T),
    ) -> anyhow::Result<Self> {
        let journal = Self {
            path: folder.path.join(format.name),
            folder: folder.clone(),
            format,
            open: None,
            warnings: Occasional::default(),
        };
        if journal.path.exists() {
            journal.restore(parse, enter).with_context(|| {
                format!(
                    "cannot read {}; restore it, or remove it to start without what it holds",
                    journal.path.display()
                )
            })?;
        }
        Ok(journal)
    }

    fn heading(&self) -> String {
        format!("pointsman {}, version ", self.format.name)
    }

    fn restore<T>(&self, parse: impl Fn(&[u8]) -> Option<T>, enter: impl Fn(T)) -> anyhow::Result<()> {
        let mut lines = BufReader::new(File::open(&self.path)?.take(MAX_FILE_BYTES)).split(b'\n').peekable();
        let heading = lines.next().transpose()?.unwrap_or_default();
        let heading = encoding_rs::UTF_8.decode(&heading).0;
        let version = heading.trim().strip_prefix(&self.heading()).context("its first line does not give a version")?;
        let known = self.format.version;
        ensure!(version.parse() == Ok(known), "its version is not {known}, so a later release has written it");

        let mut number = 1;
        while let Some(line) = lines.next().transpose()? {
            number += 1;
            match parse(&line) {
                Some(entry) => enter(entry),
                // A kill can cut the last line short.
                None if line.trim_ascii().is_empty() || lines.peek().is_none() => {}
                None => bail!("line {number} is damaged"),
            }
        }
        Ok(())
    }

    /// Some changes were missed, so the next write must have all.
    pub fn start_over(&mut self) {
        self.open = None;
    }

    /// Appends the `changes`, or else replaces the file with the `whole`. Says whether that has succeeded.
    /// After a failure, the next write has the whole.
    pub fn write(&mut self, changes: &str, whole: impl FnOnce() -> String) -> bool {
        if self.folder.is_ceded() {
            self.start_over();
            return true;
        }
        let Err(cause) = self.try_write(changes, whole) else { return true };
        if self.warnings.is_due() {
            let file = self.path.display();
            let content = self.format.content;
            tracing::warn!(%file, %cause, "cannot write; until that works, a restart forgets {content}");
        }
        false
    }

    fn try_write(&mut self, changes: &str, whole: impl FnOnce() -> String) -> io::Result<()> {
        if let Some(mut open) = self.open.take().filter(|open| changes.len() <= open.room) {
            open.file.write_all(changes.as_bytes())?;
            open.room -= changes.len();
            self.open = Some(open);
            return Ok(());
        }

        let heading = format!("{}{}\n", self.heading(), self.format.version);
        let whole = whole();
        write_atomically(&self.path, &[heading.as_bytes(), whole.as_bytes()])?;
        let file = File::options().append(true).open(&self.path)?;
        self.open = Some(OpenFile { file, room: whole.len().max(LEAST_GROWTH_BYTES) });
        Ok(())
    }
}
