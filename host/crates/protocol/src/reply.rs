//! Watches a worker's reply go by for its first token, its end and its token counts.
//!
//! Nothing is buffered: a small state machine reads the JSON as it comes, and knows at each value where in the
//! reply it is, so generated text or tool arguments cannot pass for usage. Most events of a stream skip even that.

mod asking;
mod error;
mod expected;
mod facts;
mod filter;
mod routine;
mod scanner;
#[cfg(test)]
mod tests;
mod usage;

use bytes::Bytes;

pub use self::asking::{StreamUsage, UsageRemover, UsageRequest};
pub use self::error::says_too_long;
pub use self::expected::Expected;
use self::facts::Facts;
pub use self::routine::RoutineEvent;
use self::scanner::{Scanner, Word};
pub use self::usage::Usage;
use crate::prompt::simd;

/// Reads one reply. It keeps no reference to a chunk.
pub struct Meter {
    /// Where in a line of server-sent events the last chunk ended; none for a reply that is one JSON value.
    line: Option<Line>,
    scanner: Scanner,
    facts: Facts,
    reads_every_event: bool,
    /// The events that were not read, and are taken to have a token each.
    routine_events: u32,
    /// The last routine event's key and counts. They are totals, so no earlier ones need be read.
    unread_counts: Vec<u8>,
    /// The size so far of a reply that is not a stream.
    bytes: usize,
}

/// Engines put each event's JSON on one `data` line, so each such line is read by itself.
enum Line {
    /// Before the colon, with the field's name so far.
    Field(Word),
    Data,
    /// A comment, or a field other than `data`.
    Ignored,
}

impl Meter {
    pub fn new(event_stream: bool) -> Meter {
        Meter {
            line: event_stream.then(|| Line::Field(Word::default())),
            scanner: Scanner::default(),
            facts: Facts::new(event_stream),
            reads_every_event: false,
            routine_events: 0,
            unread_counts: Vec::new(),
            bytes: 0,
        }
    }

    /// For a meter whose [`Meter::token_events`] must leave out events such as pings.
    pub fn reading_every_event(self, reads_every_event: bool) -> Meter {
        Meter { reads_every_event, facts: self.facts.watching_every_token(reads_every_event), ..self }
    }

    /// How many of a stream's events have brought output.
    pub fn token_events(&self) -> u32 {
        self.facts.token_events().saturating_add(self.routine_events)
    }

    /// Returns true once for a stream: for the chunk that brings the first generated token.
    pub fn feed(&mut self, chunk: &Bytes) -> bool {
        self.read_counts();
        let awaited = self.facts.awaits_token();
        let may_skip = !awaited && !self.reads_every_event;
        match &self.line {
            None => {
                self.bytes += chunk.len();
                self.scanner.feed(chunk, &mut self.facts);
            }
            Some(Line::Field(name)) if may_skip && name.is_empty() && filter::is_routine(chunk) => {
                self.routine_events = self.routine_events.saturating_add(filter::events(chunk));
            }
            Some(_) => self.feed_lines(chunk),
        }
        awaited && !self.facts.awaits_token()
    }

    /// Takes an event that is known to be routine, in place of [`Meter::feed`].
    pub fn take_routine(&mut self, event: &RoutineEvent<'_>) {
        self.routine_events = self.routine_events.saturating_add((!event.text.is_empty()).into());
        if let Some(key) = event.counts_key.strip_prefix(b",") {
            self.unread_counts.clear();
            self.unread_counts.extend_from_slice(key);
            self.unread_counts.extend_from_slice(event.counts);
        }
    }

    fn read_counts(&mut self) {
        if !self.unread_counts.is_empty() {
            let mut scanner = Scanner::default();
            for part in [b"{", &self.unread_counts[..], b"}"] {
                scanner.feed(part, &mut self.facts);
            }
            self.unread_counts.clear();
        }
    }

    /// Whether a stream's last event was seen, so that a client that hangs up now has cancelled nothing.
    pub fn done(&self) -> bool {
        self.line.is_some() && self.facts.done()
    }

    /// The counts seen so far.
    pub fn usage(&mut self) -> Usage {
        self.read_counts();
        self.facts.usage()
    }

    /// If the reply or an event of it is an error, the status that the error stands for.
    pub fn error(&self) -> Option<u16> {
        self.facts.error()
    }

    /// The time of the prefill, from an engine that reports it.
    pub fn prefill_ms(&self) -> Option<f64> {
        self.facts.prefill_ms()
    }

    fn feed_lines(&mut self, mut bytes: &[u8]) {
        while let Some(end) = simd::find_any(bytes, *b"\r\n") {
            self.feed_line(&bytes[..end]);
            self.line = Some(Line::Field(Word::default()));
            bytes = &bytes[end + 1..];
        }
        self.feed_line(bytes);
    }

    fn feed_line(&mut self, mut bytes: &[u8]) {
        if let Some(Line::Field(name)) = &mut self.line {
            let Some(colon) = bytes.iter().position(|&byte| byte == b':') else { return name.extend(bytes) };
            name.extend(&bytes[..colon]);
            let is_data = matches!(name.bytes(), b"data" | b"\xEF\xBB\xBFdata");
            self.line = Some(if is_data { Line::Data } else { Line::Ignored });
            self.scanner = Scanner::default();
            bytes = &bytes[colon + 1..];
        }
        if let Some(Line::Data) = self.line {
            self.scanner.feed(bytes, &mut self.facts);
        }
    }
}
