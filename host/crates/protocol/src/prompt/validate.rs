//! Checks in one pass, without recursion, that a body is JSON, and notes where its large values end.

use std::ops::Range;

use smallvec::SmallVec;

use super::{ids, strings};

/// Far above what an engine's own parser takes; a level costs one byte here.
pub const MAX_DEPTH: usize = 100_000;
/// Offsets are kept in 32 bits, also those in a rewritten copy, which can be half as long again.
const MAX_BYTES: usize = 2 << 30;
/// A shorter value is scanned again when someone steps over it.
const MARKED_BYTES: usize = 64;
/// Reaches an image in a tool result. With `MARKED_BYTES`, it holds the marks to about twice the body's size.
const MARKED_DEPTH: usize = 8;

/// Why a body is not JSON. It never quotes the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("expected {expected} at byte {offset}")]
    Unexpected { expected: &'static str, offset: usize },
    #[error("expected {expected} at byte {offset}, where the body ends")]
    Truncated { expected: &'static str, offset: usize },
    #[error("the string that starts at byte {offset} is never closed")]
    UnclosedString { offset: usize },
    #[error("nested more than {MAX_DEPTH} levels deep at byte {offset}")]
    TooDeep { offset: usize },
    #[error("invalid {encoding} at byte {offset}")]
    Encoding { encoding: &'static str, offset: usize },
    #[error("the body goes on past byte {MAX_BYTES}, the most that can be routed")]
    TooLarge,
}

/// A large string, array or object. Marks are in the order of their starts.
#[derive(Clone, Copy)]
pub struct Mark {
    pub start: u32,
    pub end: u32,
    /// The index of the first mark that is not inside this value.
    pub next: u32,
    /// See [`strings::Extent`].
    pub canonical: bool,
}

/// Returns where the top-level value lies, and the marks.
pub fn validate(bytes: &[u8]) -> Result<(Range<usize>, Vec<Mark>), ParseError> {
    if bytes.len() > MAX_BYTES {
        return Err(ParseError::TooLarge);
    }
    let start = skip_space(bytes, if bytes.starts_with(b"\xEF\xBB\xBF") { 3 } else { 0 });
    let mut nesting = Nesting { closers: SmallVec::new(), open: [0; MARKED_DEPTH], marks: Vec::with_capacity(8) };
    let mut at = start;
    loop {
        // A value is due.
        match bytes.get(at) {
            Some(b'"') => {
                let extent = string(bytes, at)?;
                nesting.string(at, extent);
                at = extent.end;
            }
            Some(&opener @ (b'[' | b'{')) => {
                let closer = if opener == b'[' { b']' } else { b'}' };
                nesting.open(at, closer)?;
                at = skip_space(bytes, at + 1);
                if bytes.get(at) != Some(&closer) {
                    at = if opener == b'[' { skip_space(bytes, ids::skip(bytes, at)) } else { key(bytes, at)? };
                    continue;
                }
            }
            _ => at = scalar(bytes, at)?,
        }

        // A value has ended. Close the containers that end here, until another value is due.
        loop {
            let next = skip_space(bytes, at);
            match (nesting.closers.last(), bytes.get(next)) {
                (Some(&closer), Some(b',')) => {
                    at = skip_space(bytes, next + 1);
                    if closer == b'}' {
                        at = key(bytes, at)?;
                    }
                    break;
                }
                (Some(closer), Some(byte)) if closer == byte => {
                    at = next + 1;
                    nesting.close(at);
                }
                (Some(b']'), _) => return Err(expected("',' or ']'", bytes, next)),
                (Some(_), _) => return Err(expected("',' or '}'", bytes, next)),
                (None, Some(_)) => return Err(expected("nothing after the JSON value", bytes, next)),
                (None, None) => return Ok((start..at, nesting.marks)),
            }
        }
    }
}

struct Nesting {
    closers: SmallVec<[u8; 16]>,
    /// The index in `marks` of each open container.
    open: [usize; MARKED_DEPTH],
    marks: Vec<Mark>,
}

impl Nesting {
    #[inline(always)]
    fn string(&mut self, start: usize, extent: strings::Extent) {
        if extent.end - start >= MARKED_BYTES && self.closers.len() <= MARKED_DEPTH {
            let next = self.marks.len() as u32 + 1;
            self.marks.push(Mark { start: start as u32, end: extent.end as u32, next, canonical: extent.canonical });
        }
    }

    #[inline(always)]
    fn open(&mut self, start: usize, closer: u8) -> Result<(), ParseError> {
        if let Some(slot) = self.open.get_mut(self.closers.len()) {
            *slot = self.marks.len();
            self.marks.push(Mark { start: start as u32, end: 0, next: 0, canonical: false });
        } else if self.closers.len() == MAX_DEPTH {
            return Err(ParseError::TooDeep { offset: start });
        }
        self.closers.push(closer);
        Ok(())
    }

    #[inline(always)]
    fn close(&mut self, end: usize) {
        self.closers.pop();
        let Some(&index) = self.open.get(self.closers.len()) else { return };
        let next = self.marks.len() as u32;
        let mark = &mut self.marks[index];
        if end - (mark.start as usize) < MARKED_BYTES {
            self.marks.truncate(index);
        } else {
            mark.end = end as u32;
            mark.next = next;
        }
    }
}

#[inline(always)]
pub fn is_space(byte: u8) -> bool {
    byte <= b' ' && matches!(byte, b' ' | b'\n' | b'\r' | b'\t')
}

#[inline(always)]
pub fn skip_space(bytes: &[u8], mut at: usize) -> usize {
    while bytes.get(at).is_some_and(|&byte| is_space(byte)) {
        at += 1;
    }
    at
}

#[inline(always)]
fn string(bytes: &[u8], at: usize) -> Result<strings::Extent, ParseError> {
    strings::extent(bytes, at).ok_or(ParseError::UnclosedString { offset: at })
}

/// Steps over a key and its colon, to the start of the value.
#[inline(always)]
fn key(bytes: &[u8], at: usize) -> Result<usize, ParseError> {
    if bytes.get(at) != Some(&b'"') {
        return Err(expected("a key in double quotes", bytes, at));
    }
    let colon = skip_space(bytes, string(bytes, at)?.end);
    if bytes.get(colon) != Some(&b':') {
        return Err(expected("':'", bytes, colon));
    }
    Ok(skip_space(bytes, colon + 1))
}

/// Steps over a number or a word.
fn scalar(bytes: &[u8], start: usize) -> Result<usize, ParseError> {
    const WORDS: [&[u8]; 6] = [b"true", b"false", b"null", b"NaN", b"Infinity", b"-Infinity"];
    let digits = |at: usize| match bytes[at..].iter().take_while(|byte| byte.is_ascii_digit()).count() {
        0 => Err(expected("a digit", bytes, at)),
        count => Ok(at + count),
    };
    let rest = &bytes[start..];
    let mut at = match rest {
        [b'0', ..] => start + 1,
        [b'-', b'0', ..] => start + 2,
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => digits(start + usize::from(rest[0] == b'-'))?,
        _ => {
            let word = WORDS.iter().find(|word| rest.starts_with(word));
            return word.map(|word| start + word.len()).ok_or_else(|| expected("a value", bytes, start));
        }
    };
    if bytes.get(at) == Some(&b'.') {
        at = digits(at + 1)?;
    }
    match bytes[at..] {
        [b'e' | b'E', b'+' | b'-', ..] => digits(at + 2),
        [b'e' | b'E', ..] => digits(at + 1),
        _ => Ok(at),
    }
}

#[cold]
fn expected(expected: &'static str, bytes: &[u8], offset: usize) -> ParseError {
    if offset < bytes.len() {
        ParseError::Unexpected { expected, offset }
    } else {
        ParseError::Truncated { expected, offset }
    }
}
