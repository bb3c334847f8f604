//! Which requests can be continued. A field that is not known to be harmless rules one out, unless it is switched off.

use crate::engines::Habits;
use crate::prompt::{OUTPUT_LIMITS, Route, Value};

/// These fields mean the same for the rest of the output as for all of it, or the continuation rewrites them.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "model", "messages", "prompt", "text", "input_ids", "token_ids", "stream", "stream_options", "stream_interval",
    "temperature", "top_p", "top_k", "min_p", "typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold", "samplers",
    "dynatemp_range", "dynatemp_exponent", "min_keep", "logit_bias", "allowed_token_ids", "ignore_eos",
    "stop", "stop_token_ids", "include_stop_str_in_output", "no_stop_trim", "min_tokens", "min_new_tokens",
    "skip_special_tokens", "spaces_between_special_tokens", "add_special_tokens", "detokenize", "continue_final_message",
    "logprobs", "top_logprobs", "n_probs", "post_sampling_probs", "return_logprob", "top_logprobs_num",
    "token_ids_logprob", "return_text_in_logprobs", "return_tokens_as_token_ids", "timings_per_token",
    "tools", "parallel_tool_calls", "chat_template", "chat_template_kwargs", "documents", "reasoning_effort",
    "separate_reasoning", "stream_reasoning", "include_reasoning", "reasoning_format", "verbosity",
    "image_data", "audio_data", "video_data", "mm_processor_kwargs", "lora_path",
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "priority", "cache_salt", "extra_key", "cache_prompt", "session_id", "rid", "request_id", "log_metrics",
    // Inside `nvext`.
    "extra_fields", "agent_hints", "greed_sampling",
];

/// Each penalty, with the value at which it does nothing.
const PENALTIES: [(&str, f64); 5] = [
    ("presence_penalty", 0.0),
    ("frequency_penalty", 0.0),
    ("repetition_penalty", 1.0),
    ("repeat_penalty", 1.0),
    ("dry_multiplier", 0.0),
];

fn number(value: Value<'_>) -> Option<f64> {
    str::from_utf8(value.raw()).ok()?.parse().ok()
}

fn is_off(value: Value<'_>) -> bool {
    matches!(value.raw(), b"null" | b"false" | b"[]" | b"{}" | b"\"\"")
}

/// A member of the request itself, or of its `sampling_params`.
pub fn setting<'a>(request: Value<'a>, key: &str) -> Option<Value<'a>> {
    request.get(key).or_else(|| request.get("sampling_params")?.get(key))
}

pub fn is_set(request: Value<'_>, key: &str) -> bool {
    setting(request, key).is_some_and(|value| !is_off(value))
}

/// The member that has the prompt, or its messages.
pub fn prompt_field(route: Route, request: Value<'_>) -> Option<&'static [&'static str]> {
    Some(match route {
        Route::Chat => &["messages"],
        Route::Completions => &["prompt"],
        Route::Generate if is_set(request, "input_ids") => &["input_ids"],
        Route::Generate => &["text"],
        Route::TokenGenerate => &["token_ids"],
        _ => return None,
    })
}

/// The one prompt, which may be the only item of a list.
pub fn prompt(route: Route, request: Value<'_>) -> Option<Value<'_>> {
    let value = request.at(prompt_field(route, request)?)?;
    let mut items = value.elements();
    match items.next() {
        Some(first) if route == Route::Completions && (first.is_string() || first.is_array()) => {
            items.next().is_none().then_some(first)
        }
        _ => Some(value),
    }
}

pub fn has_prompt_ids(route: Route, request: Value<'_>) -> bool {
    prompt(route, request).and_then(|prompt| prompt.elements().next()?.integer()).is_some()
}

pub fn can_continue(route: Route, request: Value<'_>, habits: &Habits) -> bool {
    let has_one_prompt = prompt(route, request).is_some_and(|prompt| match route {
        Route::Chat => prompt.is_array(),
        _ => prompt.is_string() || has_prompt_ids(route, request),
    });
    has_one_prompt && are_harmless(route, request, request, habits)
}

fn are_harmless(route: Route, request: Value<'_>, fields: Value<'_>, habits: &Habits) -> bool {
    fields.members().all(|(key, value)| {
        let key = key.inside().and_then(|key| str::from_utf8(key).ok()).unwrap_or_default();
        match key {
            _ if HARMLESS.contains(&key) || value.is_null() => true,
            "sampling_params" | "nvext" => {
                let is_top = fields.range() == request.range();
                is_top && value.is_object() && are_harmless(route, request, value, habits)
            }
            "n" | "best_of" | "n_cmpl" => number(value) == Some(1.0),
            "seed" | "logprob_start_len" | "id_slot" => number(value) == Some(-1.0),
            "tool_choice" => value.is("auto") || value.is("none"),
            "response_format" => value.get("type").is_some_and(|kind| kind.is("text")),
            "output_mode" => value.is("tokens"),
            "add_generation_prompt" => value.is_true() != is_set(request, "continue_final_message"),
            // A chat is continued from its text, which may give other ids than the client has.
            "return_token_ids" => route != Route::Chat || is_off(value),
            _ if OUTPUT_LIMITS.iter().any(|path| path.last() == Some(&key)) => number(value).is_some(),
            _ => match PENALTIES.iter().find(|(penalty, _)| *penalty == key) {
                Some((_, off)) => number(value) == Some(*off) || habits.lasting_penalties.contains(&key),
                None => is_off(value),
            },
        }
    })
}
