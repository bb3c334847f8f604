//! Splits a text into lines, whichever line ends it has.

use std::io::BufRead;

use anyhow::{Context, Result, ensure};

use super::recorded::MAX_LINE_BYTES;

/// Visits each line that is not blank, with its number and whether it has a line end, while `visit` says to go on.
pub fn for_each_line(mut source: impl BufRead, mut visit: impl FnMut(u64, &str, bool) -> Result<bool>) -> Result<()> {
    let (mut line, mut number, mut after_return) = (Vec::new(), 1, false);
    loop {
        let bytes = source.fill_buf()?;
        let piece = bytes.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')).next().unwrap_or_default();
        let (length, is_ended) = (piece.len(), matches!(piece.last(), Some(b'\r' | b'\n')));
        let is_second_half = std::mem::replace(&mut after_return, piece.ends_with(b"\r")) && piece == b"\n";
        line.extend_from_slice(piece);
        source.consume(length);
        ensure!(line.len() <= MAX_LINE_BYTES, "line {number}: longer than the limit of {MAX_LINE_BYTES} bytes");
        if is_ended || length == 0 {
            let text = String::from_utf8_lossy(&line);
            // Joined files have byte order marks in the middle, and DOS ends a file with Ctrl-Z.
            let content = text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{1a}'));
            let goes_on =
                content.is_empty() || visit(number, content, is_ended).with_context(|| format!("line {number}"))?;
            if !goes_on || length == 0 {
                return Ok(());
            }
            line.clear();
            number += u64::from(!is_second_half);
        }
    }
}
