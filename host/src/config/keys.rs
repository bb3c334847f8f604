//! The keys that flags and key files give.

use std::path::Path;

use anyhow::{Context, ensure};
use http::HeaderValue;

use super::about::about;
use super::options::Flags;
use crate::files::read_bounded;
use crate::net::bearer;

/// Room for some 200,000 keys.
const MAX_KEY_FILE_BYTES: u64 = 16 << 20;

/// A key file has one key on each line. A file with no key is an error. No error quotes a line.
pub fn read_key_file(path: &Path) -> anyhow::Result<Vec<String>> {
    let bytes = read_bounded(path, MAX_KEY_FILE_BYTES)?;
    // Only the keys need to be valid text: a name in a comment, saved in Latin-1, must not lock anyone out.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut keys = Vec::new();
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let key = key_on(line);
        let is_text = !key.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER);
        ensure!(is_text, "{}, line {number}: this is not a key; save the file as UTF-8 text", path.display());
        if !key.is_empty() {
            keys.push(key.to_owned());
        }
    }
    ensure!(!keys.is_empty(), "{} has no key", path.display());
    Ok(keys)
}

/// The line without its comment, which starts at a `#` that is first on the line or follows a space.
fn key_on(line: &str) -> &str {
    // Joining files leaves byte order marks inside, and pasting from a web page leaves zero-width spaces.
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    let mut marks = line.match_indices('#').map(|(at, _)| at);
    let comment = marks.find(|&at| line[..at].chars().next_back().is_none_or(is_blank));
    line[..comment.unwrap_or(line.len())].trim_matches(is_blank)
}

/// A pipe can be read only once, and opening it again would block. Devices and sockets count too.
pub fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
}

/// The key in a file that must have just one.
pub fn read_one_key(path: &Path) -> anyhow::Result<String> {
    only_key(read_key_file(path)?, path)
}

fn only_key(mut keys: Vec<String>, path: &Path) -> anyhow::Result<String> {
    ensure!(keys.len() <= 1, "{} has {} keys, and must have one", path.display(), keys.len());
    keys.pop().with_context(|| format!("{} has no key", path.display()))
}

/// The keys of all the flags, as they are at one moment.
pub struct KeyValues {
    pub worker: Option<HeaderValue>,
    pub engine_admin: Option<HeaderValue>,
    pub client: Vec<String>,
    pub admin: Vec<String>,
    pub picker: Vec<String>,
    /// Why a flag gives no key. The other flags' keys are here all the same.
    pub errors: Vec<anyhow::Error>,
}

impl KeyValues {
    /// `read_file` gives the keys in a key file.
    pub fn read(flags: &Flags, read_file: impl Fn(&Path) -> anyhow::Result<Vec<String>>) -> Self {
        let Flags { security, picker, .. } = flags;
        let mut reader = Reader { read_file, errors: Vec::new() };
        let worker = reader.sent("--api-key", security.api_key.as_deref(), security.api_key_file.as_deref());
        let engine_admin = reader.sent(
            "--engine-admin-key",
            security.engine_admin_key.as_deref(),
            security.engine_admin_key_file.as_deref(),
        );
        let mut client =
            reader.accepted("--client-api-key", &security.client_api_key, security.client_api_key_file.as_deref());
        let mut admin = reader.accepted(
            "--admin-api-key",
            security.admin_api_key.as_slice(),
            security.admin_api_key_file.as_deref(),
        );
        let picker = reader.accepted(
            "--picker-api-key",
            picker.picker_api_key.as_slice(),
            picker.picker_api_key_file.as_deref(),
        );

        if security.api_key_guards
            && let Some(worker) = &worker
        {
            client.push(worker.key.clone());
            // This goes by the flags and not by `admin`, since an emptied admin key file must not turn the workers' key into the admin key.
            if security.admin_api_key.is_none() && security.admin_api_key_file.is_none() {
                admin.push(worker.key.clone());
            }
        }
        Self {
            worker: worker.map(|sent| sent.authorization),
            engine_admin: engine_admin.map(|sent| sent.authorization),
            client,
            admin,
            picker,
            errors: reader.errors,
        }
    }
}

/// A key that the gateway sends to engines.
struct SentKey {
    key: String,
    authorization: HeaderValue,
}

struct Reader<F> {
    read_file: F,
    errors: Vec<anyhow::Error>,
}

impl<F: Fn(&Path) -> anyhow::Result<Vec<String>>> Reader<F> {
    /// The keys that open a port. An empty one is an error, since a variable that was never set would leave it open.
    fn accepted(&mut self, flag: &str, given: &[String], file: Option<&Path>) -> Vec<String> {
        let mut keys: Vec<_> = given.iter().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty()).collect();
        if keys.len() < given.len() {
            self.errors.push(about(flag).says("is empty").into());
        }
        if let Some(path) = file {
            match (self.read_file)(path) {
                Ok(in_file) => keys.extend(in_file),
                Err(cause) => self.errors.push(cause.context(about(&format!("{flag}-file")))),
            }
        }
        keys
    }

    fn sent(&mut self, flag: &str, given: Option<&str>, file: Option<&Path>) -> Option<SentKey> {
        match self.try_sent(flag, given, file) {
            Ok(sent) => sent,
            Err(cause) => {
                self.errors.push(cause);
                None
            }
        }
    }

    fn try_sent(&self, flag: &str, given: Option<&str>, file: Option<&Path>) -> anyhow::Result<Option<SentKey>> {
        // Launch scripts give an empty key for an engine that needs none.
        let key = match (given.map(str::trim).filter(|key| !key.is_empty()), file) {
            (None, None) => return Ok(None),
            (Some(key), None) => key.to_owned(),
            (None, Some(path)) => {
                let key = (self.read_file)(path).and_then(|keys| only_key(keys, path));
                key.with_context(|| about(&format!("{flag}-file")))?
            }
            (Some(_), Some(_)) => {
                let cause = format!("a worker is sent one key, and {flag} gives another");
                anyhow::bail!(about(&format!("{flag}-file")).because(cause))
            }
        };
        let authorization = bearer(&key).context(about(flag))?;
        Ok(Some(SentKey { key, authorization }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> anyhow::Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_key_file(file.path())
    }

    #[test]
    fn a_key_file_reads_the_same_however_it_was_saved() {
        let utf16: Vec<u8> = "\u{feff}one\r\nt#wo#\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [
            &b"one\nt#wo#"[..],
            b"\xef\xbb\xbfone\r\n\r\n\xef\xbb\xbft#wo#\r\n",
            b"# ours\r  one\t# alice # and bob\r #old\rt#wo#  #\r",
            b"one # Jos\xe9\nt#wo#\n",
            "\u{200b}one\u{a0}# pasted\nt#wo#\u{a0}".as_bytes(),
            &utf16,
        ] {
            assert_eq!(read(saved).unwrap(), ["one", "t#wo#"], "{saved:?}");
        }
    }

    #[test]
    fn a_file_without_a_usable_key_is_an_error_that_quotes_nothing() {
        for (saved, cause) in
            [(&b"# S3CRET\n\n"[..], "has no key"), (b"a\r\nS3CRET\xe9", "line 2"), (b"S3CRET\0\n", "line 1")]
        {
            let error = read(saved).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("S3CRET"), "{error}");
        }
    }
}
