//! Recognizes an event that differs from an earlier one only in its text and its counts, as most of a stream's do.

use memchr::{memchr2, memchr3_iter, memrchr};

use super::event::Event;
use crate::reply::RoutineEvent;

pub struct Shape {
    /// The earlier event, without its text and its counts.
    frame: Box<[u8]>,
    text_at: usize,
    counts: Option<CountsPlace>,
}

#[derive(Clone, Copy)]
struct CountsPlace {
    at: usize,
    /// The length of the key, with the comma before it and the colon.
    key_len: usize,
}

impl Shape {
    /// `data` is the part of `line` that has the event.
    pub fn of(event: &Event<'_>, line: &[u8], data: &[u8]) -> Option<Self> {
        let offset = data.as_ptr().addr() - line.as_ptr().addr();
        let text = event.text?.range();
        // The text's quotes belong to the frame.
        let before = &line[..=offset + text.start];
        let text_end = offset + text.end - 1;
        let text_at = before.len();
        let Some(counts) = event.counts.map(|counts| counts.range()) else {
            return Some(Self { frame: [before, &line[text_end..], b"\n"].concat().into(), text_at, counts: None });
        };

        let between = line.get(text_end..offset + counts.start)?;
        let after = &line[offset + counts.end..];
        let place = CountsPlace { at: text_at + between.len(), key_len: between.len() - memrchr(b',', between)? };
        Some(Self { frame: [before, between, after, b"\n"].concat().into(), text_at, counts: Some(place) })
    }

    /// None unless the chunk is one event of this shape.
    pub fn fit<'a>(&self, chunk: &'a [u8]) -> Option<RoutineEvent<'a>> {
        let rest = chunk.strip_prefix(&self.frame[..self.text_at])?;
        let (text, rest) = rest.split_at(string_end(rest)?);
        let Some(CountsPlace { at, key_len }) = self.counts else {
            let event = RoutineEvent { text, before_counts: chunk, ..RoutineEvent::default() };
            return (*rest == self.frame[self.text_at..]).then_some(event);
        };
        let rest = rest.strip_prefix(&self.frame[self.text_at..at])?;
        let (counts, after_counts) = rest.split_at(object_end(rest)?);
        let (before_counts, counts_key) = chunk[..at + text.len()].split_at(at + text.len() - key_len);
        let event = RoutineEvent { text, before_counts, counts_key, counts, after_counts };
        (*after_counts == self.frame[at..]).then_some(event)
    }
}

/// The offset of the closing quote. `bytes` starts just after a JSON string's opening quote.
fn string_end(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr2(b'"', b'\\', bytes.get(at..)?)?;
        if bytes[at] == b'"' {
            return Some(at);
        }
        at += 2;
    }
}

/// The length of the object of numbers that starts `bytes`, if it ends on its line.
fn object_end(bytes: &[u8]) -> Option<usize> {
    let inside = bytes.strip_prefix(b"{")?;
    let mut depth = 0;
    for at in memchr3_iter(b'{', b'}', b'\n', inside) {
        match inside[at] {
            b'{' => depth += 1,
            b'}' if depth == 0 => return Some(at + 2),
            b'}' => depth -= 1,
            _ => break,
        }
    }
    None
}
