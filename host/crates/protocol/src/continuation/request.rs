//! Writes the request for the rest of a broken stream.

use bytes::Bytes;

use super::seam::Seam;
use super::transcript::{Transcript, items, joined};
use super::{DONE, Next, fields};
use crate::engines::{Habits, OutputIds};
use crate::prompt::{Document, Edit, Prompt, Route, Value};

/// Of SGLang's `/generate`, when a request does not name the field.
const GENERATE_LIMIT: u64 = 128;
const LEAST_OUTPUT: [&[&str]; 3] =
    [&["min_tokens"], &["sampling_params", "min_tokens"], &["sampling_params", "min_new_tokens"]];
/// Templates rewrite a message that has reasoning in it.
const REASONING_MARKS: [&str; 2] = ["<think>", "</think>"];

pub struct Sequel {
    pub body: Bytes,
    /// They keep the output to what is left. `body` has them, and they must follow any rule's edits again.
    pub limits: Vec<Edit<'static>>,
    /// The tokens that the client has.
    pub output: u64,
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn list(items: &[u8]) -> String {
    format!("[{}]", String::from_utf8_lossy(items))
}

fn limit(sent: &Prompt, habits: &Habits) -> Option<u64> {
    let (root, own) =
        (sent.document().root(), (habits.output_ids == OutputIds::NotNeeded).then_some(&["n_predict"][..]));
    let by_default = match sent.route() {
        Route::Completions => habits.completion_limit,
        Route::Generate => fields::setting(root, "max_new_tokens").is_none().then_some(GENERATE_LIMIT),
        _ => None,
    };
    sent.output_limit(own).map(|limit| limit as u64).or(by_default)
}

/// The seam is None if nothing is to be asked for.
pub fn after(
    transcript: &mut Transcript,
    asked: &Prompt,
    sent: &Prompt,
    habits: &Habits,
) -> Option<(Next, Option<Seam>)> {
    let (route, request, settings) = (asked.route(), asked.document().root(), sent.document().root());
    let first = Document::parse(transcript.first.clone().into()).ok()?;
    let text = Document::parse([b"\"", &*transcript.text, b"\""].concat().into()).ok()?;
    let text = text.root().string()?;
    let prompt = fields::prompt(route, request)?;

    // Ids are exact, and text is tokenized anew.
    let prompt_ids = match fields::has_prompt_ids(route, request) {
        true => Some(prompt),
        false if route == Route::Completions => {
            first.root().pointer("/choices/0/prompt_token_ids").filter(|ids| ids.is_array())
        }
        false => None,
    };
    let has_all_ids = transcript.id_count > 0 && transcript.id_count == transcript.output;
    // A stop string that is being held back, or half a character, is in the ids and not in the text.
    let may_lag = habits.text_lags_tokens && fields::is_set(settings, "stop");
    let text_has_all = !may_lag && (text.is_empty() || transcript.output_in_text == transcript.output);
    let by_ids = prompt_ids.filter(|_| has_all_ids && text_has_all);
    let kept = match route {
        Route::Chat if habits.trims_messages => text.trim_end_matches([' ', '\n', '\r', '\t']),
        _ => &text,
    };
    let output = match by_ids {
        Some(_) => transcript.output,
        None if kept.len() < text.len() => transcript.output_in_words,
        None => transcript.output_in_text,
    };

    let left = limit(sent, habits).map(|limit| limit.saturating_sub(output));
    let mut seam = Seam::new(transcript, &first, settings, &text, output)?;
    if transcript.has_finished || left == Some(0) {
        let ending = match route {
            Route::Chat | Route::Completions if transcript.has_choices => seam.ending(transcript, "", "length"),
            Route::Completions if transcript.has_finished => Bytes::new(),
            _ if transcript.has_finished => Bytes::from_static(DONE),
            _ => return None,
        };
        return Some((Next::End(ending), None));
    }

    let is_exact_needed = prompt_ids.is_some() && habits.output_ids != OutputIds::NotNeeded;
    let has_logprobs = ["logprobs", "n_probs"].iter().any(|key| fields::is_set(settings, key));
    let repeats_tokens = may_lag || output < transcript.output;
    let longer = match (by_ids, prompt_ids) {
        (Some(ids), _) => list(&joined(items(ids), &transcript.ids)),
        _ if is_exact_needed || (has_logprobs && repeats_tokens) => return None,
        (None, Some(ids)) => list(&joined(items(ids), quoted(kept).as_bytes())),
        _ if route == Route::Chat => messages(request, prompt, kept)?,
        _ => quoted(&(prompt.string()? + kept)),
    };
    seam.repeated_space = text[kept.len()..].to_owned();
    seam.may_recount = (may_lag || kept.len() < text.len()) && by_ids.is_none() && !transcript.is_recounted;

    let mut limits = left.map(|left| asked.output_cap(left, &[])).unwrap_or_default();
    for path in LEAST_OUTPUT {
        let least = settings.at(path).and_then(Value::integer);
        limits.extend(least.map(|least| Edit::Cap { path, most: least.saturating_sub(output), adds: false }));
    }
    let mut edits = vec![Edit::Set(fields::prompt_field(route, request)?, &longer)];
    if route == Route::Chat && !kept.is_empty() {
        edits.extend([Edit::Set(&["continue_final_message"], "true"), Edit::Set(&["add_generation_prompt"], "false")]);
    }
    if route == Route::Generate && by_ids.is_some() {
        edits.push(Edit::Remove(&["text"]));
    }
    edits.extend(&limits);
    let body = asked.splice(&edits)?;
    (transcript.output, transcript.output_in_text) = (output, output);
    Some((Next::Request(Sequel { body, limits, output }), Some(seam)))
}

/// With `text` as the start of the model's answer, or added to the start that the client has given it.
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
        return Some(list(&joined(
            items(messages),
            format!(r#"{{"role":"assistant","content":{}}}"#, quoted(text)).as_bytes(),
        )));
    }
    let content = last.get("content")?;
    let (all, at) = (messages.raw(), content.range().start - messages.range().start);
    let longer = quoted(&(content.string()? + text));
    Some(
        String::from_utf8_lossy(&[&all[..at], longer.as_bytes(), &all[at + content.raw().len()..]].concat())
            .into_owned(),
    )
}
