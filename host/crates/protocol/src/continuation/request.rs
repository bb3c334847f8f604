//! Writes the request for the rest of a broken stream.

use bytes::Bytes;

use super::seam::Seam;
use super::transcript::{Transcript, items, joined};
use super::{DONE, Next, fields};
use crate::engines::{Habits, OutputIds};
use crate::prompt::{Document, Edit, Prompt, Route, Value};

/// The limit on output of SGLang's `/generate`, for a request without `max_new_tokens`.
const GENERATE_LIMIT: u64 = 128;
const LEAST_OUTPUT: [&[&str]; 3] =
    [&["min_tokens"], &["sampling_params", "min_tokens"], &["sampling_params", "min_new_tokens"]];
/// Templates rewrite a message that has reasoning in it.
const REASONING_MARKS: [&str; 2] = ["<think>", "</think>"];

pub struct Sequel {
    pub body: Bytes,
    /// The edits that keep the output to what is left. `body` has them, but they must be applied again
    /// after a rule's edits.
    pub limits: Vec<Edit<'static>>,
    /// The tokens that the client has.
    pub output: u64,
}

pub struct Resumption {
    pub next: Next,
    /// None if no further request is needed.
    pub seam: Option<Seam>,
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn list(items: &[u8]) -> String {
    format!("[{}]", String::from_utf8_lossy(items))
}

fn output_limit(sent: &Prompt, habits: &Habits) -> Option<u64> {
    let root = sent.document().root();
    let own = (habits.output_ids == OutputIds::NotNeeded).then_some(&["n_predict"][..]);
    let by_default = match sent.route() {
        Route::Completions => habits.completion_limit,
        Route::Generate => fields::setting(root, "max_new_tokens").is_none().then_some(GENERATE_LIMIT),
        _ => None,
    };
    sent.output_limit(own).map(|limit| limit as u64).or(by_default)
}

/// Where the next engine is to take up the output.
struct ResumePoint<'a> {
    /// The prompt's token ids, if they are known.
    prompt_ids: Option<Value<'a>>,
    /// The output is sent back as token ids, which are exact. Otherwise it is sent as text, which is tokenized anew.
    is_by_ids: bool,
    /// The part of the client's text that goes into the next prompt.
    kept: &'a str,
    /// The white space after that part, which a chat template would cut.
    trimmed: &'a str,
    /// The engine may have counted tokens whose text it was still holding back.
    may_lag: bool,
    /// The tokens of output that the next prompt has.
    output: u64,
}

impl<'a> ResumePoint<'a> {
    /// `text` is the output that the client has.
    fn new(
        transcript: &Transcript,
        text: &'a str,
        prompt_ids: Option<Value<'a>>,
        route: Route,
        settings: Value<'_>,
        habits: &Habits,
    ) -> Self {
        let has_all_ids = transcript.id_count > 0 && transcript.id_count == transcript.output;
        // A stop string that is being held back, or half a character, is in the ids and not in the text.
        let may_lag = habits.text_lags_tokens && fields::is_set(settings, "stop");
        let text_has_all = !may_lag && (text.is_empty() || transcript.output_in_text == transcript.output);
        let is_by_ids = prompt_ids.is_some() && has_all_ids && text_has_all;

        let kept = match route {
            Route::Chat if habits.trims_messages => text.trim_end_matches([' ', '\n', '\r', '\t']),
            _ => text,
        };
        let trimmed = &text[kept.len()..];
        let output = if is_by_ids {
            transcript.output
        } else if trimmed.is_empty() {
            transcript.output_in_text
        } else {
            transcript.output_in_words
        };
        Self { prompt_ids, is_by_ids, kept, trimmed, may_lag, output }
    }
}

/// What follows a break in the stream of `transcript`. None if the stream cannot be continued.
pub fn after(transcript: &mut Transcript, asked: &Prompt, sent: &Prompt, habits: &Habits) -> Option<Resumption> {
    let route = asked.route();
    let request = asked.document().root();
    let settings = sent.document().root();
    let first = Document::parse(transcript.first.clone().into()).ok()?;
    let text = Document::parse([b"\"", &*transcript.text, b"\""].concat().into()).ok()?;
    let text = text.root().string()?;
    let prompt = fields::prompt(route, request)?;

    let prompt_ids = if fields::has_prompt_ids(route, request) {
        Some(prompt)
    } else if route == Route::Completions {
        first.root().pointer("/choices/0/prompt_token_ids").filter(|ids| ids.is_array())
    } else {
        None
    };
    let point = ResumePoint::new(transcript, &text, prompt_ids, route, settings, habits);
    let output = point.output;

    let left = output_limit(sent, habits).map(|limit| limit.saturating_sub(output));
    let mut seam = Seam::new(transcript, &first, settings, &text, output)?;
    if transcript.has_finished || left == Some(0) {
        return Some(Resumption { next: Next::End(ending(route, transcript, &seam)?), seam: None });
    }

    let needs_ids = point.prompt_ids.is_some() && habits.output_ids != OutputIds::NotNeeded;
    let has_logprobs = ["logprobs", "n_probs"].iter().any(|key| fields::is_set(settings, key));
    let repeats_tokens = point.may_lag || output < transcript.output;
    let longer_prompt = match point.prompt_ids {
        Some(ids) if point.is_by_ids => list(&joined(items(ids), &transcript.ids)),
        _ if needs_ids || (has_logprobs && repeats_tokens) => return None,
        Some(ids) => list(&joined(items(ids), quoted(point.kept).as_bytes())),
        None if route == Route::Chat => messages(request, prompt, point.kept)?,
        None => quoted(&(prompt.string()? + point.kept)),
    };
    seam.repeated_space = point.trimmed.to_owned();
    seam.may_recount = (point.may_lag || !point.trimmed.is_empty()) && !point.is_by_ids && !transcript.is_recounted;

    let limits = remaining_limits(asked, settings, left, output);
    let mut edits = vec![Edit::Set(fields::prompt_field(route, request)?, &longer_prompt)];
    if route == Route::Chat && !point.kept.is_empty() {
        edits.extend([Edit::Set(&["continue_final_message"], "true"), Edit::Set(&["add_generation_prompt"], "false")]);
    }
    if route == Route::Generate && point.is_by_ids {
        edits.push(Edit::Remove(&["text"]));
    }
    edits.extend(&limits);
    let body = asked.splice(&edits)?;

    transcript.output = output;
    transcript.output_in_text = output;
    Some(Resumption { next: Next::Request(Sequel { body, limits, output }), seam: Some(seam) })
}

/// The last events of a stream whose output is complete. None if the gateway cannot write them.
fn ending(route: Route, transcript: &Transcript, seam: &Seam) -> Option<Bytes> {
    match route {
        Route::Chat | Route::Completions if transcript.has_choices => Some(seam.ending(transcript, "", "length")),
        Route::Completions if transcript.has_finished => Some(Bytes::new()),
        _ if transcript.has_finished => Some(Bytes::from_static(DONE)),
        _ => None,
    }
}

/// The edits that keep the output to the `left` tokens, and lower its minimum by the `output` so far.
fn remaining_limits(asked: &Prompt, settings: Value<'_>, left: Option<u64>, output: u64) -> Vec<Edit<'static>> {
    let mut limits = left.map(|left| asked.output_cap(left, &[])).unwrap_or_default();
    for path in LEAST_OUTPUT {
        if let Some(least) = settings.at(path).and_then(Value::integer) {
            limits.push(Edit::Cap { path, most: least.saturating_sub(output), adds: false });
        }
    }
    limits
}

/// The messages with `text` as the start of the model's answer, or added to the start that the client has given.
fn messages(request: Value<'_>, messages: Value<'_>, text: &str) -> Option<String> {
    let last = messages.elements().last()?;
    let is_begun = last.get("role").is_some_and(|role| role.is("assistant"));
    // Without the flag, engines disagree on what such a message is.
    if is_begun != fields::is_set(request, "continue_final_message")
        || REASONING_MARKS.iter().any(|mark| text.contains(mark))
    {
        return None;
    }
    if text.is_empty() {
        return Some(messages.json());
    }
    if !is_begun {
        let answer = format!(r#"{{"role":"assistant","content":{}}}"#, quoted(text));
        return Some(list(&joined(items(messages), answer.as_bytes())));
    }

    let content = last.get("content")?;
    let (before, rest) = messages.raw().split_at(content.range().start - messages.range().start);
    let after = &rest[content.raw().len()..];
    let longer = quoted(&(content.string()? + text));
    Some(String::from_utf8_lossy(&[before, longer.as_bytes(), after].concat()).into_owned())
}
