//! Reads files within a limit, and as editors save them.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail};

/// Far above a config file for 10,000 workers.
const MAX_TEXT_FILE_BYTES: u64 = 16 << 20;

/// Reads a whole file of at most `max` bytes.
pub fn read_bounded(path: &Path, max: u64) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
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
    let bad = text.find('\0').or_else(|| text.find(char::REPLACEMENT_CHARACTER).filter(|_| malformed));
    if let Some(at) = bad {
        let line = text[..at].matches('\n').count() + 1;
        bail!("{}, line {line}: this is not UTF-8 text; save the file as UTF-8", path.display());
    }
    Ok(text)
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
