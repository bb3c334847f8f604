//! Reads files within a limit, and as editors save them. Writes them whole or not at all.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

/// Far above a config file for 10,000 workers.
const MAX_TEXT_FILE_BYTES: u64 = 16 << 20;

/// Reads a whole file of at most `max` bytes.
pub fn read_bounded(path: &Path, max: u64) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    if bytes.len() as u64 > max {
        bail!("{} is larger than the limit of {max} bytes", path.display());
    }
    Ok(bytes)
}

/// Reads UTF-8, or UTF-16 with a byte order mark, and turns every kind of line ending into `\n`.
pub fn read_file(path: &Path) -> anyhow::Result<String> {
    let bytes = read_bounded(path, MAX_TEXT_FILE_BYTES)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let undecodable = if malformed { text.find(char::REPLACEMENT_CHARACTER) } else { None };
    if let Some(at) = text.find('\0').or(undecodable) {
        let line = text[..at].matches('\n').count() + 1;
        bail!("{}, line {line}: this is not UTF-8 text; save the file as UTF-8", path.display());
    }
    Ok(text)
}

/// A file that is whole on the disk and has not taken its place yet. Only this user can read it.
pub struct StagedFile {
    file: tempfile::NamedTempFile,
    destination: PathBuf,
}

impl StagedFile {
    pub fn write(path: &Path, parts: &[&[u8]]) -> std::io::Result<Self> {
        let folder = folder_of(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        for part in parts {
            file.write_all(part)?;
        }
        file.as_file().sync_all()?;
        Ok(Self { file, destination: path.to_owned() })
    }

    pub fn put_in_place(self) -> std::io::Result<()> {
        self.file.persist(&self.destination)?;
        File::open(folder_of(&self.destination))?.sync_all()
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("."))
}

/// A reader finds the old file or the whole new one, also after a crash.
pub fn write_atomically(path: &Path, parts: &[&[u8]]) -> std::io::Result<()> {
    StagedFile::write(path, parts)?.put_in_place()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_read_the_same_however_they_were_saved() {
        let folder = tempfile::tempdir().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(folder.path().join("f"), bytes).unwrap();
            read_file(&folder.path().join("f"))
        };
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), &utf16] {
            assert_eq!(read(saved).unwrap(), "é\nb");
        }
        assert!(read(b"a\n\xe9").unwrap_err().to_string().contains("line 2"));
    }
}
