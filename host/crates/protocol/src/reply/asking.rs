//! Asks an engine for the token counts of a stream, and takes them out again of what the client gets.

use std::sync::LazyLock;

use bytes::{Bytes, BytesMut};
use memchr::{memchr, memchr3, memmem};

use super::routine::RoutineEvent;
use crate::prompt::{Document, Edit, Prompt, Route, Value};

const INCLUDE_USAGE: &[&str] = &["stream_options", "include_usage"];
const CONTINUOUS_USAGE: &[&str] = &["stream_options", "continuous_usage_stats"];
const TIMINGS_PER_TOKEN: &[&str] = &["timings_per_token"];
/// A longer line is passed on as it is.
const MAX_LINE_BYTES: usize = 16 << 20;

static UNFINISHED: LazyLock<memmem::FinderRev<'static>> =
    LazyLock::new(|| memmem::FinderRev::new(r#""finish_reason":null"#));

/// How an engine counts the tokens of a streamed chat or completion. The other APIs' streams always have their counts.
#[derive(Clone, Copy)]
pub enum StreamUsage {
    /// As OpenAI does: on request, in an event of its own at the end.
    AtEnd,
    /// Also in each event on request, so that the counts are known whenever the client leaves.
    Continuous,
    /// llama.cpp's `timings`: always in the last event, and on request in each.
    Timings,
}

/// What the gateway asks for beyond what the client has.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct UsageRequest {
    last_event: bool,
    continuous: bool,
    timings: bool,
}

impl UsageRequest {
    pub fn new(prompt: &Prompt, engine: StreamUsage) -> Self {
        if !prompt.streamed() || !matches!(prompt.route(), Route::Chat | Route::Completions) {
            return Self::default();
        }
        let lacks = |field| prompt.member(field).is_none_or(|value| !value.is_true());
        let last_event = lacks(INCLUDE_USAGE);
        match engine {
            StreamUsage::AtEnd => Self { last_event, ..Self::default() },
            // vLLM sends continuous counts only if both are asked for.
            StreamUsage::Continuous => {
                Self { last_event, continuous: last_event || lacks(CONTINUOUS_USAGE), timings: false }
            }
            StreamUsage::Timings => Self { timings: lacks(TIMINGS_PER_TOKEN), ..Self::default() },
        }
    }

    pub fn edits(self) -> impl Iterator<Item = Edit<'static>> {
        let fields =
            [(self.last_event, INCLUDE_USAGE), (self.continuous, CONTINUOUS_USAGE), (self.timings, TIMINGS_PER_TOKEN)];
        fields.into_iter().filter(|(is_asked, _)| *is_asked).map(|(_, field)| Edit::Set(field, "true"))
    }

    /// None if the stream is as the client asked for it.
    pub fn remover(self) -> Option<Box<UsageRemover>> {
        if self == Self::default() {
            return None;
        }
        let key = if self.timings { "timings" } else { "usage" };
        Some(Box::new(UsageRemover {
            asked: self,
            key,
            finder: memmem::Finder::new(&format!("\"{key}\"")).into_owned(),
            line: BytesMut::new(),
            drops_blank: false,
            had_counts: true,
        }))
    }
}

pub struct UsageRemover {
    asked: UsageRequest,
    key: &'static str,
    finder: memmem::Finder<'static>,
    /// The start of a line whose end has not come.
    line: BytesMut,
    /// The last line was dropped, so the blank one that ends its event goes too.
    drops_blank: bool,
    /// Whether the last event had counts. If only an engine's final event has them, it would have sent them unasked.
    had_counts: bool,
}

/// What becomes of one event.
enum Fate {
    Kept,
    Dropped,
    Edited(Bytes),
}

impl UsageRemover {
    /// Returns the whole lines so far.
    pub fn feed(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        let is_plain = self.line.is_empty() && !self.drops_blank && chunk.ends_with(b"\n");
        if is_plain {
            let Some(key_at) = self.finder.find(&chunk) else {
                self.had_counts &= !chunk.starts_with(b"data:");
                return chunk;
            };
            if let Some(event) = self.without_trailing_counts(&chunk, key_at) {
                self.had_counts = true;
                return event;
            }
        }

        let mut out = Vec::with_capacity(chunk.len());
        let mut rest = chunk;
        while let Some(end) = memchr(b'\n', &rest) {
            let mut line = rest.split_to(end + 1);
            if !self.line.is_empty() {
                self.line.extend_from_slice(&line);
                line = self.line.split().freeze();
            }
            self.write_line(&line, &mut out);
        }
        self.line.extend_from_slice(&rest);
        if is_last || self.line.len() > MAX_LINE_BYTES {
            let line = self.line.split().freeze();
            self.write_line(&line, &mut out);
        }
        out.into()
    }

    /// Takes an event that a splicer has already cut into its parts, in place of [`UsageRemover::feed`]. None if the event
    /// does not have the counts that are to go.
    pub fn take_routine(&mut self, event: &RoutineEvent<'_>) -> Option<Bytes> {
        let key = event.counts_key.strip_prefix(b",")?.trim_ascii_start().strip_prefix(b"\"")?;
        if !key.starts_with(self.key.as_bytes()) {
            return None;
        }
        self.had_counts = true;
        Some([event.before_counts, event.after_counts].concat().into())
    }

    /// Most chunks are one unfinished event that ends with its counts, and need not be parsed. This is the quick path for
    /// the chunks that no splicer has cut up.
    fn without_trailing_counts(&self, chunk: &[u8], key_at: usize) -> Option<Bytes> {
        let before = chunk[..key_at].strip_suffix(b",")?;
        let member = &chunk[key_at + self.finder.needle().len()..];
        let counts = member.strip_prefix(b":{")?.strip_suffix(b"}}\n\n")?;
        let is_routine = memchr3(b'{', b'}', b'\n', counts).is_none()
            && memchr(b'\n', before).is_none()
            && UNFINISHED.rfind(before).is_some();
        is_routine.then(|| [before, b"}\n\n"].concat().into())
    }

    fn write_line(&mut self, line: &Bytes, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.drops_blank) && line.trim_ascii().is_empty() {
            return;
        }
        let Some(data) = line.strip_prefix(b"data:").filter(|data| self.finder.find(data).is_some()) else {
            self.had_counts &= !line.starts_with(b"data:");
            return out.extend_from_slice(line);
        };
        let start = line.len() - data.trim_ascii_start().len();
        let end = start + data.trim_ascii().len();
        match Document::parse(line.slice(start..end)).map_or(Fate::Kept, |event| self.fate(&event)) {
            Fate::Kept => out.extend_from_slice(line),
            Fate::Dropped => self.drops_blank = true,
            Fate::Edited(event) => {
                for part in [&line[..start], &event, &line[end..]] {
                    out.extend_from_slice(part);
                }
            }
        }
    }

    fn fate(&mut self, event: &Document) -> Fate {
        let root = event.root();
        let choice = root.get("choices").and_then(|choices| choices.elements().next());
        let has_counts = root.get(self.key).is_some_and(Value::is_object);
        let had_counts = std::mem::replace(&mut self.had_counts, has_counts);
        let is_ours = match choice.map(|choice| choice.get("finish_reason").is_none_or(Value::is_null)) {
            Some(is_unfinished) if self.asked.timings => is_unfinished,
            Some(is_unfinished) if self.asked.continuous => has_counts && (is_unfinished || had_counts),
            Some(_) => has_counts,
            // llama.cpp's native stream.
            None if self.asked.timings => root.get("stop").is_some_and(|stop| stop.raw() == b"false"),
            None if has_counts && self.asked.last_event && root.get("error").is_none() => return Fate::Dropped,
            None => false,
        };
        if !is_ours {
            return Fate::Kept;
        }
        event.splice(&[Edit::Remove(&[self.key])]).map_or(Fate::Kept, Fate::Edited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = r#"data: {"choices":[{"delta":{"content":"\"usage\""},"finish_reason":null}]"#;
    const FINISH: &str = r#"data: {"choices":[{"delta":{},"finish_reason":"stop"}]"#;
    const USAGE: &str = r#","usage":{"prompt_tokens":3,"completion_tokens":1}"#;
    const TIMINGS: &str = r#","timings":{"prompt_n":3,"predicted_n":1}"#;

    /// However the stream is cut into chunks, and whichever line ending it has.
    fn assert_becomes(body: &'static str, engine: StreamUsage, sent: &[String], expected: &[String]) {
        let request = UsageRequest::new(&Prompt::parse(Route::Chat, body.into()).unwrap(), engine);
        let mut rng = fastrand::Rng::with_seed(1);
        for end in ["\n\n", "\r\n\r\n"].repeat(100) {
            let stream = |events: &[String]| {
                events.iter().map(|event| format!("{event}}}{end}")).collect::<String>() + "data: [DONE]" + end
            };
            let (mut remover, mut left, mut got) = (request.remover().unwrap(), Bytes::from(stream(sent)), Vec::new());
            while !left.is_empty() {
                let event = memmem::find(&left, end.as_bytes()).map(|at| at + end.len()).filter(|_| rng.bool());
                let chunk = left.split_to(event.unwrap_or_else(|| rng.usize(1..200).min(left.len())));
                got.extend(remover.feed(chunk, left.is_empty()));
            }
            assert_eq!(String::from_utf8(got).unwrap(), stream(expected));
        }
    }

    #[test]
    fn the_client_gets_only_the_counts_that_it_asked_for() {
        let last = format!(r#"data: {{"choices":[]{USAGE}"#);
        let sent = [format!("{TOKEN}{USAGE}"), format!("{FINISH}{USAGE}"), last.clone()];
        assert_becomes(r#"{"stream":true}"#, StreamUsage::Continuous, &sent, &[TOKEN.into(), FINISH.into()]);
        let asks = r#"{"stream":true,"stream_options":{"include_usage":true}}"#;
        assert_becomes(asks, StreamUsage::Continuous, &sent, &[TOKEN.into(), FINISH.into(), last]);
    }

    #[test]
    fn counts_stay_that_an_engine_puts_only_in_its_final_event() {
        let sent = [TOKEN.into(), format!("{FINISH}{USAGE}")];
        assert_becomes(r#"{"stream":true}"#, StreamUsage::Continuous, &sent, &sent);
    }

    #[test]
    fn llamacpps_last_timings_stay() {
        let sent = [format!("{TOKEN}{TIMINGS}"), format!("{FINISH}{TIMINGS}")];
        assert_becomes(r#"{"stream":true}"#, StreamUsage::Timings, &sent, &[TOKEN.into(), sent[1].clone()]);
    }

    #[test]
    fn nothing_is_asked_of_a_reply_that_has_its_counts_anyway() {
        let asks = r#"{"stream":true,"stream_options":{"include_usage":true}}"#;
        for (route, body) in [(Route::Chat, "{}"), (Route::Messages, r#"{"stream":true}"#), (Route::Chat, asks)] {
            let request = UsageRequest::new(&Prompt::parse(route, body.into()).unwrap(), StreamUsage::AtEnd);
            assert!(request.edits().next().is_none() && request.remover().is_none());
        }
    }
}
