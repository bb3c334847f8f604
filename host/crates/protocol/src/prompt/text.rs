//! Holds a prompt's text as a list of pieces, most of them ranges in the body.

use super::json::Value;
use super::strings;

/// Later pieces are left out. A chat takes two or three a message, a batch one a prompt; each is 16 bytes.
pub const MAX_PIECES: usize = 1 << 20;

const SEPARATOR: &str = "\n";

enum Piece {
    Text(Span),
    /// Stands for a role or a media part, which changes what the engine caches but is not text.
    Digest(u64),
}

#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The inside of a string in the body that is canonical as it is.
    Body,
    /// The inside of a string, made canonical.
    Respelled,
    /// Compact JSON, whose escapes are part of the text.
    Json,
}

#[derive(Default)]
pub struct Text {
    pieces: Vec<Piece>,
    /// The bytes of the spans that are not in the body.
    copies: Vec<u8>,
    /// The length of the spans and the separators between them.
    size: usize,
    digests: usize,
}

impl Text {
    pub fn heap_bytes(&self) -> usize {
        self.pieces.capacity() * size_of::<Piece>() + self.copies.capacity()
    }

    /// Empty strings and other types add nothing.
    pub fn push_string(&mut self, value: Value<'_>) {
        let Some(inside @ [_, ..]) = value.inside() else { return };
        if value.is_canonical() {
            let quoted = value.range();
            self.push_span(quoted.start + 1, quoted.end - 1, Source::Body);
        } else {
            self.push_copy(Source::Respelled, |out| strings::canonicalize(inside, out));
        }
    }

    pub fn push_decoded(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        if let [_, inside @ .., _] = quoted.as_bytes()
            && !inside.is_empty()
        {
            self.push_copy(Source::Respelled, |out| strings::canonicalize(inside, out));
        }
    }

    pub fn push_json(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.push_copy(Source::Json, write);
    }

    pub fn push_digest(&mut self, digest: u64) {
        if self.pieces.len() < MAX_PIECES {
            self.pieces.push(Piece::Digest(digest));
            self.digests += 1;
        }
    }

    fn push_copy(&mut self, source: Source, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.copies.len();
        write(&mut self.copies);
        self.push_span(start, self.copies.len(), source);
    }

    fn push_span(&mut self, start: usize, end: usize, source: Source) {
        if self.pieces.len() < MAX_PIECES {
            self.size += end - start + if self.size > 0 { SEPARATOR.len() } else { 0 };
            self.pieces.push(Piece::Text(Span { start: start as u32, end: end as u32, source }));
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The number of bytes that [`Text::stream`] gives.
    pub fn stream_size(&self) -> usize {
        self.size + self.digests * size_of::<u64>()
    }

    /// Gives `sink` the bytes that identify the prompt: its canonical text, with the digests in their places.
    pub fn stream(&self, body: &[u8], mut sink: impl FnMut(&[u8])) {
        let mut first = true;
        for piece in &self.pieces {
            match *piece {
                Piece::Digest(digest) => sink(&digest.to_le_bytes()),
                Piece::Text(span) => {
                    if !std::mem::take(&mut first) {
                        sink(SEPARATOR.as_bytes());
                    }
                    sink(self.bytes(span, body));
                }
            }
        }
    }

    /// The first `limit` characters.
    pub fn decode(&self, body: &[u8], limit: usize) -> String {
        // The slack saves growing for a few characters outside ASCII.
        let mut out = String::with_capacity(self.size.min(limit.saturating_add(limit / 4)));
        let mut left = limit;
        let mut unescaped = Vec::new();
        for piece in &self.pieces {
            let Piece::Text(span) = *piece else { continue };
            if left > 0 && !out.is_empty() {
                out.push_str(SEPARATOR);
                left -= 1;
            }
            let mut rest = self.bytes(span, body);
            while left > 0 && !rest.is_empty() {
                // No byte makes two characters, so little is decoded in vain. The slack saves a second round.
                let mut read = character_boundary(rest, left.min(rest.len()) + left / 16 + 16);
                let text = if span.source == Source::Json {
                    strings::lossy(&rest[..read])
                } else {
                    unescaped.clear();
                    read = strings::unescape(rest, read, &mut unescaped);
                    strings::lossy(&unescaped)
                };
                left -= push_up_to(left, &text, &mut out);
                rest = &rest[read..];
            }
            if left == 0 {
                break;
            }
        }
        out
    }

    fn bytes<'a>(&'a self, span: Span, body: &'a [u8]) -> &'a [u8] {
        let bytes = if span.source == Source::Body { body } else { &self.copies };
        &bytes[span.start as usize..span.end as usize]
    }
}

/// The first offset from `at` on that splits no UTF-8 sequence.
fn character_boundary(bytes: &[u8], at: usize) -> usize {
    let at = at.min(bytes.len());
    at + bytes[at..].iter().take(3).take_while(|&&byte| byte & 0xC0 == 0x80).count()
}

/// Appends at most `limit` characters, and returns how many.
fn push_up_to(limit: usize, text: &str, out: &mut String) -> usize {
    let count = text.chars().count();
    let excess = text.char_indices().rev().take(count.saturating_sub(limit));
    out.push_str(&text[..excess.last().map_or(text.len(), |(offset, _)| offset)]);
    count.min(limit)
}
