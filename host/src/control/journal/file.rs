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
    /// The file while it is known to be whole, and how many more bytes it may get.
    open: Option<(File, usize)>,
    warnings: Occasional,
}

impl Journal {
    pub const RETRY_AFTER: Duration = Duration::from_secs(1);

    /// Gives `enter` each line that an earlier run has left. It returns none for one that it cannot read.
    pub fn open(folder: &Folder, format: Format, enter: impl Fn(&[u8]) -> Option<()>) -> anyhow::Result<Self> {
        let journal = Self {
            path: folder.path.join(format.name),
            folder: folder.clone(),
            format,
            open: None,
            warnings: Occasional::default(),
        };
        if journal.path.exists() {
            journal.restore(enter).with_context(|| {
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

    fn restore(&self, enter: impl Fn(&[u8]) -> Option<()>) -> anyhow::Result<()> {
        let mut lines = BufReader::new(File::open(&self.path)?.take(MAX_FILE_BYTES)).split(b'\n').peekable();
        let heading = lines.next().transpose()?.unwrap_or_default();
        let heading = encoding_rs::UTF_8.decode(&heading).0;
        let version = heading.trim().strip_prefix(&self.heading()).context("its first line does not give a version")?;
        let known = self.format.version;
        ensure!(version.parse() == Ok(known), "its version is not {known}, so a later release has written it");
        let mut number = 1;
        while let Some(line) = lines.next().transpose()? {
            number += 1;
            // A kill can cut the last line short.
            if enter(&line).is_none() && !line.trim_ascii().is_empty() && lines.peek().is_some() {
                bail!("line {number} is damaged");
            }
        }
        Ok(())
    }

    /// Some changes were missed, so the next write must have all.
    pub fn start_over(&mut self) {
        self.open = None;
    }

    /// Appends the `changes`, or else replaces the file with the `whole`. After a failure, the next write has the whole.
    pub fn write(&mut self, changes: &str, whole: impl FnOnce() -> String) -> bool {
        if self.folder.is_ceded() {
            self.start_over();
            return true;
        }
        let Err(cause) = self.try_write(changes, whole) else { return true };
        if self.warnings.is_due() {
            let (file, content) = (self.path.display(), self.format.content);
            tracing::warn!(%file, %cause, "cannot write; until that works, a restart forgets {content}");
        }
        false
    }

    fn try_write(&mut self, changes: &str, whole: impl FnOnce() -> String) -> io::Result<()> {
        if let Some((mut file, room)) = self.open.take().filter(|(_, room)| changes.len() <= *room) {
            file.write_all(changes.as_bytes())?;
            self.open = Some((file, room - changes.len()));
            return Ok(());
        }
        let (heading, whole) = (format!("{}{}\n", self.heading(), self.format.version), whole());
        write_atomically(&self.path, &[heading.as_bytes(), whole.as_bytes()])?;
        self.open = Some((File::options().append(true).open(&self.path)?, whole.len().max(LEAST_GROWTH_BYTES)));
        Ok(())
    }
}
