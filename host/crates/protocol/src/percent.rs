//! Undoes the percent-encoding of a path.

use std::borrow::Cow;

use percent_encoding::{percent_decode, percent_decode_str};

/// The path as an engine matches it against its routes: decoded once, and with no slash at its end.
pub fn canonical(path: &str) -> Cow<'_, str> {
    let trimmed = path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path);
    if trimmed.contains('%') { percent_decode_str(trimmed).decode_utf8_lossy() } else { trimmed.into() }
}

/// Undoes every layer of percent-encoding, since each proxy on the way to an engine may undo one.
pub fn decoded(path: &str) -> Option<String> {
    let mut bytes = path.as_bytes().to_vec();
    for _ in 0..4 {
        let once: Vec<u8> = percent_decode(&bytes).collect();
        if once == bytes {
            return String::from_utf8(bytes).ok().map(|path| path.to_lowercase());
        }
        bytes = once;
    }
    None
}
