//! What the client has of a stream.

use bytes::Bytes;
use memchr::{memchr, memmem};

use super::event::{Event, Kind, TokenCounts};
use super::shape::Shape;
use crate::prompt::{Document, Route, Value};
use crate::reply::RoutineEvent;

#[derive(Default)]
pub struct Transcript {
    pub route: Route,
    /// The client has something that no request can take up, or the stream is not worth keeping.
    pub is_spoiled: bool,
    pub has_finished: bool,
    /// The client has had the event with the final counts.
    pub has_usage_event: bool,
    pub has_choices: bool,
    /// Each event adds to the earlier ones. Otherwise each has all the output so far, as by default on `/generate`.
    pub is_incremental: bool,
    /// The first event.
    pub first: Vec<u8>,
    /// The latest event, if the stream is not incremental.
    pub latest: Vec<u8>,
    /// The output's text, as it is written in JSON.
    pub text: Vec<u8>,
    /// The output's token ids, with commas between them.
    pub ids: Vec<u8>,
    pub id_count: u64,
    pub prompt: Option<u64>,
    /// The tokens so far, by the engine's count or else by its events.
    pub output: u64,
    /// `output` as of the last event with text.
    pub output_in_text: u64,
    /// `output` as of the last event with more than white space.
    pub output_in_words: u64,
    /// These counts are exact, since an engine has counted the text itself.
    pub is_recounted: bool,
    shape: Option<Shape>,
    /// The counts of the last event that was taken without being parsed.
    unread_counts: Vec<u8>,
    /// `latest` was taken without being parsed.
    has_unread_latest: bool,
}

/// The items of a JSON list, as they are written.
pub fn items(list: Value<'_>) -> &[u8] {
    list.raw().strip_prefix(b"[").and_then(|rest| rest.strip_suffix(b"]")).unwrap_or_default().trim_ascii()
}

pub fn joined(first: &[u8], second: &[u8]) -> Vec<u8> {
    let comma: &[u8] = if first.is_empty() || second.is_empty() { b"" } else { b"," };
    [first, comma, second].concat()
}

fn has_words(mut text: &[u8]) -> bool {
    while let [b' ', rest @ ..] | [b'\\', b'n' | b'r' | b't', rest @ ..] = text {
        text = rest;
    }
    !text.is_empty()
}

impl Transcript {
    pub fn new(route: Route, is_incremental: bool) -> Self {
        Self { route, is_incremental: is_incremental || route != Route::Generate, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        [&self.first, &self.latest, &self.text, &self.ids].iter().map(|bytes| bytes.capacity()).sum()
    }

    pub fn spoil(&mut self) {
        *self =
            Self { is_spoiled: true, has_finished: self.has_finished, ..Self::new(self.route, self.is_incremental) };
    }

    pub fn take(&mut self, event: &Event<'_>, document: &Document) {
        self.settle();
        match event.kind {
            _ if self.is_spoiled => return,
            Kind::Plain if self.has_finished => self.has_usage_event |= event.counts.is_some(),
            Kind::Plain => {}
            Kind::Finish => self.has_finished = true,
            _ => return self.spoil(),
        }

        if self.first.is_empty() {
            self.first = document.bytes().to_vec();
            self.has_choices = event.has_choices;
        }
        // Older engines say only in this way that their events are increments.
        self.is_incremental |= event.ids.is_some() && event.output.is_some_and(|output| event.id_count() < output);
        if !self.is_incremental {
            self.keep_latest(document.bytes());
            self.text.clear();
            self.ids.clear();
            self.id_count = 0;
            self.output = 0;
        }
        self.add(event);
    }

    fn keep_latest(&mut self, event: &[u8]) {
        self.latest.clear();
        self.latest.extend_from_slice(event);
    }

    fn add(&mut self, event: &Event<'_>) {
        let text = event.raw_text();
        let id_count = event.id_count();
        if id_count > 0
            && let Some(ids) = event.ids
        {
            if self.id_count > 0 {
                self.ids.push(b',');
            }
            self.ids.extend_from_slice(items(ids));
            self.id_count += id_count;
        }
        self.prompt = self.prompt.or(event.prompt);
        let by_events = self.output + id_count.max((!text.is_empty()).into());
        self.output = event.output.unwrap_or(by_events);
        self.add_text(text);
    }

    fn add_text(&mut self, text: &[u8]) {
        self.text.extend_from_slice(text);
        if !text.is_empty() {
            self.output_in_text = self.output;
            self.is_recounted = false;
        }
        if has_words(text) {
            self.output_in_words = self.output;
        }
    }

    pub fn recount(&mut self, output: u64) {
        self.output = output;
        self.output_in_text = output;
        self.output_in_words = output;
        self.is_recounted = true;
    }

    /// `data` is the part of `line` that has the event.
    pub fn learn_shape(&mut self, event: &Event<'_>, line: &[u8], data: &[u8]) {
        let is_plain = event.kind == Kind::Plain && event.has_choices && event.ids.is_none() && !self.is_spoiled;
        self.shape = if is_plain && self.is_incremental { Shape::of(event, line, data) } else { None };
    }

    /// Takes a chunk that is one event like the last, without parsing it.
    pub fn take_routine<'a>(&mut self, chunk: &'a [u8]) -> Option<RoutineEvent<'a>> {
        let event = self.shape.as_ref()?.fit(chunk)?;
        let RoutineEvent { text, counts, .. } = event;
        if !has_words(text) {
            self.settle();
            self.unread_counts.extend_from_slice(counts);
            self.output += u64::from(counts.is_empty() && !text.is_empty());
            self.read_counts();
        } else if counts.is_empty() {
            self.output += 1;
        } else {
            self.unread_counts.clear();
            self.unread_counts.extend_from_slice(counts);
        }
        self.add_text(text);
        Some(event)
    }

    /// Takes a chunk that is one unfinished event with all the output so far, without parsing it. Only the latest such
    /// event matters, and that is parsed at a break.
    pub fn takes_whole_output(&mut self, chunk: &[u8]) -> bool {
        let event = chunk.strip_prefix(b"data: ").and_then(|rest| rest.strip_suffix(b"\n\n")).unwrap_or_default();
        let goes_on = [&br#""finish_reason":null"#[..], br#""finish_reason": null"#];
        let is_routine = !self.is_incremental
            && self.output > 1
            && self.latest != self.first
            && memchr(b'\n', event).is_none()
            && goes_on.iter().any(|sign| memmem::find(event, sign).is_some());
        if is_routine {
            self.keep_latest(event);
            self.has_unread_latest = true;
        }
        is_routine
    }

    fn read_counts(&mut self) {
        let Ok(counts) = Document::parse(Bytes::from(std::mem::take(&mut self.unread_counts))) else { return };
        self.output = TokenCounts::read(counts.root()).output.unwrap_or(self.output);
    }

    /// Parses what was taken without being parsed.
    pub fn settle(&mut self) {
        if !self.unread_counts.is_empty() {
            self.read_counts();
            self.output_in_text = self.output;
            self.output_in_words = self.output;
        }
        if std::mem::take(&mut self.has_unread_latest) {
            match Document::parse(self.latest.clone().into()) {
                Ok(latest) => self.take(&Event::read(self.route, latest.root()), &latest),
                Err(_) => self.spoil(),
            }
        }
    }
}
