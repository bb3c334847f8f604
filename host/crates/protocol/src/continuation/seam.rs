//! Makes the next engine's events read as if the first engine had gone on.

use bytes::Bytes;
use serde_json::json;

use super::event::{Event, Kind};
use super::transcript::{Transcript, items, joined};
use super::{DONE, fields, write_event};
use crate::prompt::{Document, Edit, Route, Value};

type Path = &'static [&'static str];

/// The members that stay as the first engine gave them.
const AS_FIRST: [Path; 9] = [
    &["id"],
    &["created"],
    &["model"],
    &["system_fingerprint"],
    &["request_id"],
    &["meta_info", "id"],
    &["meta_info", "input_token_logprobs"],
    &["meta_info", "input_top_logprobs"],
    &["meta_info", "input_token_ids_logprobs"],
];
const OUTPUT_COUNTS: [Path; 5] = [
    &["usage", "completion_tokens"],
    &["timings", "predicted_n"],
    &["tokens_predicted"],
    &["meta_info", "completion_tokens"],
    &["meta_info", "output_token_logprobs_length"],
];
const PROMPT_COUNTS: [Path; 3] = [&["usage", "prompt_tokens"], &["tokens_evaluated"], &["meta_info", "prompt_tokens"]];
const CACHED_COUNTS: [Path; 3] =
    [&["usage", "prompt_tokens_details", "cached_tokens"], &["timings", "cache_n"], &["meta_info", "cached_tokens"]];
/// In a stream that is not incremental, each event has all the items of these lists so far.
const GROWING_LISTS: [Path; 4] = [
    &["output_ids"],
    &["meta_info", "output_token_logprobs"],
    &["meta_info", "output_top_logprobs"],
    &["meta_info", "output_token_ids_logprobs"],
];
/// The most events that are held back to see whether a stop string spans the break. Engines allow far shorter stop strings.
const MAX_HELD: usize = 256;

pub enum Fit {
    Events(Vec<Document>),
    /// A stop string that began before the break is complete.
    Stopped {
        last_text: String,
        output: u64,
    },
    /// The client's text has that many tokens.
    Recounted(u64),
    Mismatch,
}

pub struct Seam {
    route: Route,
    first: Document,
    /// The last event before the break, if events are not increments.
    latest: Option<Document>,
    /// The tokens of output before the break.
    output: u64,
    /// The tokens of the client's own prompt.
    prompt: Option<u64>,
    /// The characters of output before the break.
    characters: u64,
    wants_usage: bool,
    keeps_stop: bool,
    /// What would complete each stop string of which the client has the start.
    stop_ends: Vec<String>,
    held: Vec<Document>,
    held_text: String,
    /// White space that the client has and the next engine's prompt lacks, so that engine may write it again.
    pub repeated_space: String,
    /// The first engine may have counted tokens whose text is not in the next one's prompt.
    pub may_recount: bool,
}

fn stop_ends(settings: Value<'_>, text: &str) -> Vec<String> {
    let mut ends = Vec::new();
    let Some(stops) = fields::setting(settings, "stop") else { return ends };
    for stop in stops.elements_and_self().filter_map(Value::string) {
        for (at, _) in stop.char_indices().skip(1).take(MAX_HELD) {
            let (start, end) = stop.split_at(at);
            if text.ends_with(start) {
                ends.push(end.to_owned());
            }
        }
    }
    ends
}

impl Seam {
    /// None if a stop string could span the break in a stream that the gateway cannot end by itself.
    pub fn new(
        transcript: &Transcript,
        first: &Document,
        settings: Value<'_>,
        text: &str,
        output: u64,
    ) -> Option<Self> {
        let stop_ends = if transcript.has_finished { Vec::new() } else { stop_ends(settings, text) };
        if !stop_ends.is_empty() && !transcript.has_choices {
            return None;
        }
        let latest = if transcript.is_incremental {
            None
        } else {
            Some(Document::parse(transcript.latest.clone().into()).ok()?)
        };
        Some(Self {
            route: transcript.route,
            first: first.clone(),
            latest,
            output,
            prompt: transcript.prompt,
            characters: text.chars().count() as u64,
            wants_usage: settings.at(&["stream_options", "include_usage"]).is_some_and(Value::is_true),
            keeps_stop: ["include_stop_str_in_output", "no_stop_trim"].iter().any(|key| fields::is_set(settings, key)),
            stop_ends,
            held: Vec::new(),
            held_text: String::new(),
            repeated_space: String::new(),
            may_recount: false,
        })
    }

    pub fn bytes(&self) -> usize {
        self.latest.iter().chain([&self.first]).chain(&self.held).map(|event| event.bytes().len()).sum()
    }

    pub fn take_held(&mut self) -> Vec<Document> {
        self.stop_ends.clear();
        std::mem::take(&mut self.held)
    }

    pub fn fit(&mut self, event: &Event<'_>, document: &Document) -> Fit {
        if let Some((first, next)) = self.prompt.zip(event.prompt)
            && std::mem::take(&mut self.may_recount)
            && (1..self.output).contains(&next.saturating_sub(first))
        {
            return Fit::Recounted(next - first);
        }
        // The engine has taken the client's text for the start of its reasoning.
        if event.kind == Kind::Reasoning {
            return Fit::Mismatch;
        }

        self.prompt = self.prompt.or(event.prompt.map(|next| next.saturating_sub(self.output)));
        let written = event.text.and_then(Value::string).unwrap_or_default();
        let text = self.without_repeated_space(&written);
        if event.has_role && event.kind == Kind::Plain && text.is_empty() {
            return Fit::Events(Vec::new());
        }

        let shorter_text = (text.len() < written.len()).then_some(text);
        let Some(fitted) = self.rewrite(event, document, shorter_text) else { return Fit::Mismatch };
        self.held.push(fitted);

        if !self.stop_ends.is_empty() {
            self.held_text.push_str(text);
            if let Some(end) = self.stop_ends.iter().find(|end| self.held_text.starts_with(*end)) {
                let output = self.output + event.output.unwrap_or(self.held.len() as u64);
                return Fit::Stopped { last_text: if self.keeps_stop { end.clone() } else { String::new() }, output };
            }
            self.stop_ends.retain(|end| end.starts_with(&self.held_text));
        }
        let is_undecided = !self.stop_ends.is_empty() && event.kind == Kind::Plain && self.held.len() < MAX_HELD;
        Fit::Events(if is_undecided { Vec::new() } else { self.take_held() })
    }

    /// The event as the first engine would have sent it.
    fn rewrite(&self, event: &Event<'_>, document: &Document, new_text: Option<&str>) -> Option<Document> {
        let mut values = self.first_values(document.root());
        values.extend(self.counts(document.root()).into_iter().map(|(path, count)| (path, count.to_string())));
        if let Some(text) = new_text {
            values.push((&["choices", "delta", "content"], json!(text).to_string()));
        }
        values.extend(self.earlier_output(event, document.root()));

        let mut edits: Vec<_> = values.iter().map(|(path, json)| Edit::Set(path, json)).collect();
        edits.extend([Edit::Remove(&["choices", "delta", "role"]), Edit::Remove(&["choices", "prompt_token_ids"])]);
        Document::parse(document.splice(&edits)?).ok()
    }

    fn without_repeated_space<'a>(&mut self, text: &'a str) -> &'a str {
        let repeated = text.bytes().zip(self.repeated_space.bytes()).take_while(|(new, old)| new == old).count();
        if repeated == text.len() {
            self.repeated_space.drain(..repeated);
        } else {
            self.repeated_space.clear();
        }
        &text[repeated..]
    }

    /// The first engine's values for those of the [`AS_FIRST`] members that the event has.
    fn first_values(&self, event: Value<'_>) -> Vec<(Path, String)> {
        let present = AS_FIRST.into_iter().filter(|path| event.at(path).is_some());
        present.filter_map(|path| Some((path, self.first.root().at(path)?.json()))).collect()
    }

    /// The event's counts, made to hold for the whole stream.
    fn counts(&self, event: Value<'_>) -> Vec<(Path, u64)> {
        let count = |path: Path| event.at(path)?.integer();
        let mut counts: Vec<(Path, u64)> = Vec::new();
        for path in OUTPUT_COUNTS {
            if let Some(output) = count(path) {
                counts.push((path, output.saturating_add(self.output)));
            }
        }

        let Some(prompt) = self.prompt else { return counts };
        for path in PROMPT_COUNTS {
            if count(path).is_some() {
                counts.push((path, prompt));
            }
        }

        let cached = |path: Path| {
            let own = count(path)?;
            Some(self.first.root().at(path).and_then(Value::integer).unwrap_or(own).min(prompt))
        };
        for path in CACHED_COUNTS {
            if let Some(cached) = cached(path) {
                counts.push((path, cached));
            }
        }
        if let Some(cached) = cached(&["timings", "cache_n"]) {
            counts.push((&["timings", "prompt_n"], prompt - cached));
        }

        if count(&["usage", "total_tokens"]).is_some()
            && let Some(output) = count(&["usage", "completion_tokens"])
        {
            counts.push((&["usage", "total_tokens"], prompt.saturating_add(self.output).saturating_add(output)));
        }
        counts
    }

    /// The members that count from the start of the output.
    fn earlier_output(&self, event: &Event<'_>, root: Value<'_>) -> Vec<(Path, String)> {
        let mut values: Vec<(Path, String)> = Vec::new();
        let offsets = root.pointer("/choices/0/logprobs/text_offset").into_iter().flat_map(Value::elements);
        let offsets: Vec<_> = offsets.filter_map(Value::integer).map(|at| at.saturating_add(self.characters)).collect();
        if !offsets.is_empty() {
            values.push((&["choices", "logprobs", "text_offset"], json!(offsets).to_string()));
        }

        let Some(latest) = self.latest.as_ref().map(Document::root) else { return values };
        if event.text.is_some()
            && let Some(earlier) = latest.get("text").and_then(Value::inside)
        {
            values.push((&["text"], format!("\"{}\"", String::from_utf8_lossy(&[earlier, event.raw_text()].concat()))));
        }
        for path in GROWING_LISTS {
            if let Some(earlier) = latest.at(path)
                && let Some(later) = root.at(path)
                && later.is_array()
            {
                values.push((path, format!("[{}]", String::from_utf8_lossy(&joined(items(earlier), items(later))))));
            }
        }
        values
    }

    /// The last events of a stream with `choices`, as far as the client lacks them.
    pub fn ending(&self, transcript: &Transcript, text: &str, reason: &str) -> Bytes {
        let mut out = Vec::new();
        if !transcript.has_finished {
            let choice = match self.route {
                Route::Chat => json!({"index": 0, "delta": {"content": text}, "finish_reason": reason}),
                _ => json!({"index": 0, "text": text, "finish_reason": reason}),
            };
            write_event(self.own_event(json!([choice])).to_string().as_bytes(), &mut out);
        }
        if self.wants_usage
            && !transcript.has_usage_event
            && let Some(prompt) = self.prompt
        {
            let output = transcript.output;
            let total = prompt.saturating_add(output);
            let mut event = self.own_event(json!([]));
            event["usage"] = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": total});
            write_event(event.to_string().as_bytes(), &mut out);
        }
        out.extend_from_slice(DONE);
        out.into()
    }

    /// An event of the gateway's making, named as the first engine's were.
    fn own_event(&self, choices: serde_json::Value) -> serde_json::Value {
        let mut event = json!({});
        for key in ["id", "object", "created", "model"] {
            if let Some(value) = self.first.root().get(key)
                && let Ok(value) = serde_json::from_slice(value.raw())
            {
                event[key] = value;
            }
        }
        event["choices"] = choices;
        event
    }
}
