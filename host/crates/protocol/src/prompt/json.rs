//! Walks validated JSON where it lies, jumping over large values by the marks that validation left.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;

use super::validate::{Mark, ParseError, is_space, skip_space, validate};
use super::{encoding, simd, strings};

/// Each step of a pointer below the marked depth scans its value again, so their number is bounded.
const MAX_POINTER_STEPS: usize = 64;

/// Valid JSON in UTF-8. The default has no bytes, and its root is of no type.
#[derive(Clone, Default)]
pub struct Document {
    bytes: Bytes,
    root: Range<usize>,
    marks: Vec<Mark>,
}

impl Document {
    pub fn parse(body: Bytes) -> Result<Document, ParseError> {
        let bytes = encoding::to_utf8(body)?;
        let (root, marks) = validate(&bytes)?;
        Ok(Document { bytes, root, marks })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn index_bytes(&self) -> usize {
        self.marks.capacity() * size_of::<Mark>()
    }

    pub fn root(&self) -> Value<'_> {
        Value {
            document: self,
            start: self.root.start as u32,
            end: self.root.end as u32,
            first_mark: 1,
            canonical: false,
        }
    }
}

/// One value of a document. Asking a value for what its type lacks gives nothing.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    document: &'a Document,
    start: u32,
    end: u32,
    /// The index of the first mark inside the value, if there is any.
    first_mark: u32,
    canonical: bool,
}

impl<'a> Value<'a> {
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn raw(self) -> &'a [u8] {
        &self.document.bytes[self.range()]
    }

    /// The value's JSON text.
    pub fn json(self) -> String {
        strings::lossy(self.raw()).into_owned()
    }

    fn starts_with(self, byte: u8) -> bool {
        self.document.bytes.get(self.start as usize) == Some(&byte)
    }

    pub fn is_object(self) -> bool {
        self.starts_with(b'{')
    }

    pub fn is_array(self) -> bool {
        self.starts_with(b'[')
    }

    pub fn is_string(self) -> bool {
        self.starts_with(b'"')
    }

    pub fn is_null(self) -> bool {
        self.starts_with(b'n')
    }

    /// Whether this is `true`, or one of the other spellings that vLLM and SGLang take for a flag.
    pub fn is_true(self) -> bool {
        const WORDS: [&str; 7] = ["true", "1", "1.0", "t", "yes", "y", "on"];
        let word = self.raw().strip_prefix(b"\"").and_then(|word| word.strip_suffix(b"\"")).unwrap_or(self.raw());
        WORDS.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(word))
    }

    /// Whether this is a string that is known to have its canonical spelling.
    pub fn is_canonical(self) -> bool {
        self.canonical
    }

    /// What is between a string's quotes.
    #[inline]
    pub fn inside(self) -> Option<&'a [u8]> {
        self.raw().strip_prefix(b"\"")?.strip_suffix(b"\"")
    }

    /// A string's canonical spelling, for matching and hashing; empty for other types.
    #[inline]
    pub fn spelling(self) -> Cow<'a, [u8]> {
        let inside = self.inside().unwrap_or_default();
        if self.canonical {
            return Cow::Borrowed(inside);
        }
        let mut out = Vec::new();
        strings::canonicalize(inside, &mut out);
        Cow::Owned(out)
    }

    pub fn string(self) -> Option<Cow<'a, str>> {
        self.inside().map(strings::decode)
    }

    /// Whether this is a string that reads as `text`.
    pub fn is(self, text: &str) -> bool {
        // An escape is longer than what it stands for, but at most six times.
        self.inside().is_some_and(|raw| {
            (text.len()..=text.len() * 6).contains(&raw.len())
                && if raw.contains(&b'\\') { strings::decode(raw) == text } else { raw == text.as_bytes() }
        })
    }

    pub fn integer(self) -> Option<u64> {
        str::from_utf8(self.raw()).ok()?.parse().ok()
    }

    #[inline]
    pub fn elements(self) -> impl Iterator<Item = Value<'a>> {
        let mut cursor = self.cursor(b'[');
        std::iter::from_fn(move || cursor.next())
    }

    /// For fields that hold one value or a list of them: the elements, if there are any, and then the value itself.
    pub(crate) fn elements_and_self(self) -> impl Iterator<Item = Value<'a>> {
        self.elements().chain([self])
    }

    /// Keys and values in the body's order, duplicates included.
    #[inline]
    pub fn members(self) -> impl Iterator<Item = (Value<'a>, Value<'a>)> {
        let mut cursor = self.cursor(b'{');
        std::iter::from_fn(move || Some((cursor.next()?, cursor.next()?)))
    }

    /// Of duplicate keys the last wins, as in Python.
    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.members().filter(|(key, _)| key.is(name)).last().map(|(_, value)| value)
    }

    /// The member at a path of keys.
    pub fn at(self, path: &[&str]) -> Option<Value<'a>> {
        path.iter().try_fold(self, |object, key| object.get(key))
    }

    /// Whether a member is at this path of keys, under any duplicate of a key and in any element of a list.
    pub fn has_path(self, path: &[&str]) -> bool {
        let Some((name, rest)) = path.split_first() else { return true };
        let has = |object: Value<'_>| object.members().any(|(key, value)| key.is(name) && value.has_path(rest));
        has(self) || self.elements().any(has)
    }

    /// For fields that hold one value, or a list with one for each prompt of a batch.
    pub fn first_or_self(self) -> Value<'a> {
        self.elements().next().unwrap_or(self)
    }

    /// Follows a JSON Pointer (RFC 6901).
    pub fn pointer(self, pointer: &str) -> Option<Value<'a>> {
        let mut steps = pointer.split('/');
        if steps.next() != Some("") || self.range().is_empty() {
            return None;
        }
        let found = steps.by_ref().take(MAX_POINTER_STEPS).try_fold(self, Value::child)?;
        steps.next().is_none().then_some(found)
    }

    fn child(self, step: &str) -> Option<Value<'a>> {
        match step.as_bytes() {
            [b'0'] | [b'1'..=b'9', ..] if self.is_array() => self.elements().nth(step.parse().ok()?),
            bytes if bytes.contains(&b'~') => self.get(&step.replace("~1", "/").replace("~0", "~")),
            _ => self.get(step),
        }
    }

    /// Appends the value without white space and with canonical strings.
    pub fn write_compact(self, out: &mut Vec<u8>) {
        let bytes = self.document.bytes();
        let mut at = self.start as usize;
        while at < self.end as usize {
            let byte = bytes[at];
            if byte == b'"'
                && let Some(strings::Extent { end, canonical }) = strings::extent(bytes, at)
            {
                if canonical {
                    out.extend_from_slice(&bytes[at..end]);
                } else {
                    strings::canonicalize(&bytes[at..end], out);
                }
                at = end;
            } else {
                if !is_space(byte) {
                    out.push(byte);
                }
                at += 1;
            }
        }
    }

    #[inline]
    fn cursor(self, opener: u8) -> Cursor<'a> {
        let end = if self.starts_with(opener) { self.end as usize - 1 } else { 0 };
        Cursor { document: self.document, at: self.start as usize, end, mark: self.first_mark }
    }
}

/// Yields the values directly inside a container, keys among them.
struct Cursor<'a> {
    document: &'a Document,
    /// The opening bracket, or the end of the last value.
    at: usize,
    /// The closing bracket.
    end: usize,
    /// The index of the first mark that starts after `at`.
    mark: u32,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn next(&mut self) -> Option<Value<'a>> {
        let document = self.document;
        let bytes = document.bytes();
        let separator = skip_space(bytes, self.at);
        let start = skip_space(bytes, separator + 1);
        if start >= self.end {
            return None;
        }
        let first_mark = self.mark + 1;
        let (end, canonical) = match document.marks.get(self.mark as usize) {
            Some(mark) if mark.start as usize == start => {
                self.mark = mark.next;
                (mark.end as usize, mark.canonical)
            }
            _ if bytes[start] == b'"' => strings::extent(bytes, start).map(|extent| (extent.end, extent.canonical))?,
            _ => (unmarked_end(bytes, start)?, false),
        };
        self.at = end;
        Some(Value { document, start: start as u32, end: end as u32, first_mark, canonical })
    }
}

/// The end of a container, number or word that is inside a container.
fn unmarked_end(bytes: &[u8], start: usize) -> Option<usize> {
    if !matches!(bytes[start], b'[' | b'{') {
        let ends = |&byte: &u8| matches!(byte, b',' | b']' | b'}') || is_space(byte);
        return Some(start + bytes[start..].iter().position(ends)?);
    }
    let mut at = start + 1;
    let mut depth = 1_usize;
    while depth > 0 {
        at += simd::find_any(&bytes[at..], *b"\"[]{}")?;
        match bytes[at] {
            b'"' => at = strings::extent(bytes, at)?.end,
            b'[' | b'{' => {
                at += 1;
                depth += 1;
            }
            _ => {
                at += 1;
                depth -= 1;
            }
        }
    }
    Some(at)
}
