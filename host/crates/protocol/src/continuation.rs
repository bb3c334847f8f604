//! Continues a broken stream on another engine, so that the client sees one stream.
//!
//! A [`Splicer`] sees each event on its way to the client, and keeps a `transcript` of what the client has. At a break it
//! writes the `request` for the rest, and its `seam` makes the next engine's events fit the earlier ones. `fields` says
//! which requests can be continued at all.

mod event;
mod fields;
mod request;
mod seam;
mod shape;
#[cfg(test)]
mod tests;
mod transcript;

use bytes::Bytes;
use memchr::memchr;

use self::event::{Event, Kind};
use self::request::Resumption;
pub use self::request::Sequel;
use self::seam::{Fit, Seam};
use self::transcript::Transcript;
use crate::engines::{Dialect, Features, Habits, OutputIds};
use crate::prompt::{Document, Edit, Prompt, Route};
use crate::reply::RoutineEvent;

/// A longer line is passed on as it comes, and its stream cannot be continued.
const MAX_LINE_BYTES: usize = 16 << 20;
const DONE: &[u8] = b"data: [DONE]\n\n";

/// How one try at a request is to be followed.
#[derive(Clone, Copy)]
pub struct Plan {
    habits: Habits,
    /// Where the events have token ids, if the gateway has asked for them and the client has not.
    asks_ids: Option<OutputIds>,
    is_incremental: bool,
}

impl Plan {
    /// None if a continuation of this request could be wrong on this engine.
    pub fn new(prompt: &Prompt, dialect: &Dialect, features: Features) -> Option<Self> {
        let habits = dialect.continuation?;
        let root = prompt.document().root();
        if !prompt.streamed() || !fields::can_continue(prompt.route(), root, &habits) {
            return None;
        }

        let needs_ids = prompt.route() == Route::Completions && fields::has_prompt_ids(prompt.route(), root);
        let is_ours_to_ask = match habits.output_ids {
            OutputIds::InChoice => !fields::is_set(root, "return_token_ids"),
            OutputIds::InNvext => root.at(&["nvext", "extra_fields"]).is_none(),
            OutputIds::NotNeeded => false,
        };
        let asks_ids = (needs_ids && is_ours_to_ask).then_some(habits.output_ids);
        Some(Self { habits, asks_ids, is_incremental: features.streams_increments })
    }

    /// The edit that asks the engine for the output's token ids.
    pub fn edit(self) -> Option<Edit<'static>> {
        match self.asks_ids? {
            OutputIds::InChoice => Some(Edit::Set(&["return_token_ids"], "true")),
            OutputIds::InNvext => Some(Edit::Set(&["nvext", "extra_fields"], r#"["completion_token_ids"]"#)),
            OutputIds::NotNeeded => None,
        }
    }

    /// The edits that take those ids out of an event again.
    fn removals(self) -> &'static [Edit<'static>] {
        match self.asks_ids {
            Some(OutputIds::InChoice) => {
                &[Edit::Remove(&["choices", "token_ids"]), Edit::Remove(&["choices", "prompt_token_ids"])]
            }
            Some(OutputIds::InNvext) => &[Edit::Remove(&["nvext"])],
            _ => &[],
        }
    }
}

/// Why a splicer passes nothing more on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Halt {
    /// The engine has failed with an event, which is held back.
    Failed,
    /// The engine has sent an abort, which is held back, since the engine may be exiting.
    Aborted,
    /// The new engine counts fewer tokens in the client's text than it was asked for. It must be asked again.
    Recounted,
    /// The client has its whole stream.
    Ended,
    /// The new engine's events do not continue the earlier ones.
    Mismatch,
}

/// What follows a break.
pub enum Next {
    Request(Sequel),
    /// The client lacks only these last events.
    End(Bytes),
}

pub struct Splicer {
    plan: Plan,
    transcript: Transcript,
    /// None until the stream has been continued.
    seam: Option<Seam>,
    /// What has come and has not been passed on: the start of a line, or everything from the event that caused a halt.
    unread: Vec<u8>,
    halt: Option<Halt>,
    /// The last line was dropped, so the blank one that ends its event goes too.
    drops_blank: bool,
}

impl Splicer {
    pub fn new(plan: Plan, route: Route) -> Box<Self> {
        let transcript = Transcript::new(route, plan.is_incremental);
        Box::new(Self { plan, transcript, seam: None, unread: Vec::new(), halt: None, drops_blank: false })
    }

    pub fn halt(&self) -> Option<Halt> {
        self.halt
    }

    /// Whether a break now could be mended, as far as the reply shows.
    pub fn is_useful(&self) -> bool {
        !self.transcript.is_spoiled
    }

    /// The memory that the splicer holds.
    pub fn bytes(&self) -> usize {
        self.transcript.bytes() + self.unread.len() + self.seam.as_ref().map_or(0, Seam::bytes)
    }

    /// The stream will not be continued again. Returns what has been held back.
    pub fn give_up(&mut self) -> Bytes {
        self.transcript.spoil();
        if self.halt.take().is_none() {
            return Bytes::new();
        }
        let held = std::mem::take(&mut self.unread);
        self.feed(held.into(), false)
    }

    fn passes_unchanged(&self) -> bool {
        self.seam.is_none() && self.plan.asks_ids.is_none() && self.unread.is_empty()
    }

    /// Takes the chunk in place of [`Splicer::feed`], if it is one event like the last. The client is to get it as it is.
    pub fn take_routine<'a>(&mut self, chunk: &'a [u8]) -> Option<RoutineEvent<'a>> {
        if self.passes_unchanged() { self.transcript.take_routine(chunk) } else { None }
    }

    /// Returns what the client is to get. `is_last` only for a stream that has ended as it should.
    pub fn feed(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        if self.passes_unchanged() && (self.transcript.is_spoiled || self.transcript.takes_whole_output(&chunk)) {
            return chunk;
        }

        let mut rest = chunk;
        if !self.unread.is_empty() {
            self.unread.extend_from_slice(&rest);
            if memchr(b'\n', &rest).is_none() && !is_last && self.unread.len() <= MAX_LINE_BYTES {
                return Bytes::new();
            }
            rest = std::mem::take(&mut self.unread).into();
        }

        let mut out = Vec::with_capacity(rest.len());
        while self.halt.is_none()
            && let Some(end) = memchr(b'\n', &rest)
        {
            self.take_line(&rest.slice(..=end), &mut out);
            if self.halt.is_none() {
                rest = rest.slice(end + 1..);
            }
        }

        if self.halt.is_none() && (is_last || rest.len() > MAX_LINE_BYTES) && !rest.is_empty() {
            self.transcript.spoil();
            out.extend_from_slice(&std::mem::take(&mut rest));
        }
        self.unread.extend_from_slice(&rest);
        out.into()
    }

    fn take_line(&mut self, line: &Bytes, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.drops_blank) && line.trim_ascii().is_empty() {
            return;
        }
        let Some(data) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) else {
            return out.extend_from_slice(line);
        };
        let document = Document::parse(line.slice_ref(data)).ok().filter(|document| document.root().is_object());
        let Some(document) = document else {
            self.transcript.spoil();
            self.flush_seam(out);
            return out.extend_from_slice(line);
        };

        let event = Event::read(self.transcript.route, document.root());
        if self.is_useful() && !self.transcript.has_finished {
            self.halt = match event.kind {
                Kind::Error { is_engines: true } => Some(Halt::Failed),
                Kind::Abort if self.plan.habits.aborts_at_exit => Some(Halt::Aborted),
                _ => None,
            };
            if self.halt.is_some() {
                return;
            }
        }

        let Some(seam) = &mut self.seam else {
            if self.plan.asks_ids.is_none() {
                self.transcript.take(&event, &document);
                self.transcript.learn_shape(&event, line, data);
                return out.extend_from_slice(line);
            }
            self.drops_blank = true;
            return self.write(&document, out);
        };
        self.drops_blank = true;
        match seam.fit(&event, &document) {
            Fit::Events(events) => {
                for event in &events {
                    self.write(event, out);
                }
            }
            Fit::Stopped { last_text, output } => {
                self.transcript.output = output;
                out.extend_from_slice(&seam.ending(&self.transcript, &last_text, "stop"));
                self.halt = Some(Halt::Ended);
            }
            Fit::Recounted(output) => {
                self.transcript.recount(output);
                self.halt = Some(Halt::Recounted);
            }
            Fit::Mismatch => self.halt = Some(Halt::Mismatch),
        }
    }

    fn flush_seam(&mut self, out: &mut Vec<u8>) {
        let Some(seam) = &mut self.seam else { return };
        for event in seam.take_held() {
            self.write(&event, out);
        }
    }

    fn write(&mut self, document: &Document, out: &mut Vec<u8>) {
        self.transcript.take(&Event::read(self.transcript.route, document.root()), document);
        let removals = self.plan.removals();
        let stripped = if removals.is_empty() { None } else { document.splice(removals) };
        write_event(stripped.as_deref().unwrap_or(document.bytes()), out);
    }

    /// What follows a break, or None if the stream cannot be continued. `asked` is the client's own request, and `sent` is
    /// that request with the rules' edits.
    pub fn next(&mut self, asked: &Prompt, sent: &Prompt) -> Option<Next> {
        let habits = &self.plan.habits;
        if !self.is_useful() || !fields::can_continue(sent.route(), sent.document().root(), habits) {
            return None;
        }
        self.transcript.settle();
        let Resumption { next, seam } = request::after(&mut self.transcript, asked, sent, habits)?;
        self.seam = seam;
        self.unread.clear();
        self.halt = None;
        self.drops_blank = false;
        Some(next)
    }

    /// Takes the next engine's plan. Says whether that engine's stream can follow the earlier ones.
    pub fn follow(&mut self, plan: Plan) -> bool {
        let fits = plan.is_incremental == self.plan.is_incremental;
        self.plan = plan;
        fits
    }
}

fn write_event(json: &[u8], out: &mut Vec<u8>) {
    for part in [b"data: ", json, b"\n\n"] {
        out.extend_from_slice(part);
    }
}
