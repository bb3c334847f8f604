//! Splits a text into lines, whichever line ends it has.

use std::io::BufRead;

use anyhow::{Context, Result, ensure};

use super::recorded::MAX_LINE_BYTES;

/// Visits each line that is not blank, with its number and whether it has a line end, while `visit` says to go on.
pub fn for_each_line(mut source: impl BufRead, mut visit: impl FnMut(u64, &str, bool) -> Result<bool>) -> Result<()> {
    let mut line = Vec::new();
    let mut number = 1;
    let mut after_return = false;
    loop {
        let bytes = source.fill_buf()?;
        let piece = bytes.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')).next().unwrap_or_default();
        let length = piece.len();
        let is_ended = matches!(piece.last(), Some(b'\r' | b'\n'));
        // The `\n` of a `\r\n` ends no further line.
        let is_second_half = after_return && piece == b"\n";
        after_return = piece.ends_with(b"\r");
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
