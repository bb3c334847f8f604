//! The steps that ask the gateway to do something, or that read what WIT 1.2 has added.

use serde_json::json;

use crate::pointsman::routing::host::{self, Request, Workers};
use crate::{Decision, Refusal, Step};

const MINUTE_MS: f64 = 60_000.0;

/// None if it is no such step. Otherwise its decision, if it makes one.
pub fn act(step: &Step, request: &Request, workers: &Workers) -> Option<Option<Decision>> {
    let reject =
        |status, message, retry_after_ms| Some(Some(Decision::Reject(Refusal { status, message, retry_after_ms })));
    let key = request.header("x-user").unwrap_or_default();
    match step.0[..] {
        ["set-field", pointer, json] => request.set_field(pointer, json),
        ["remove-field", pointer] => request.remove_field(pointer),
        ["cap", _] => request.cap_output(step.number(1)),
        ["set-header", name, value] => request.set_header(name, value),
        ["remove-header", name] => request.remove_header(name),
        ["reply-header", name, value] => request.set_reply_header(name, value),
        // The first worker's URL.
        ["name-worker", pointer] => request.set_field(pointer, &json!(workers.label("url")[0]).to_string()),
        ["send", from, to] if request.model().as_deref() == Some(from) || from == "*" => request.send_to_model(to),
        ["send", ..] => {}
        ["limit", name, _] if request.counter(name, &key, MINUTE_MS) >= step.number(2) => {
            let wait_ms = request.counter_wait_ms(name, &key, MINUTE_MS, step.number::<f64>(2) - 1.0);
            return reject(429, format!("{}", request.counter(name, &key, MINUTE_MS)), Some(wait_ms));
        }
        ["limit", name, _] => request.count(name, &key, MINUTE_MS, 1.0),
        ["spend", name, ..] => {
            request.count_usage(name, &key, MINUTE_MS, step.number(2), step.number(3), step.number(4))
        }
        ["metric", name] => host::add_metric(name, &[("user".to_owned(), key)], 1.0),
        ["inputs", gauge] => {
            let media = ["image", "audio", "video"].map(|kind| request.media(kind));
            let inputs =
                json!({"media": media, "context": workers.context_length(), "gauge": workers.gauge(gauge, -1.0)});
            return reject(418, inputs.to_string(), None);
        }
        _ => return None,
    }
    Some(None)
}
