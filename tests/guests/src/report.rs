//! Calls every accessor of the WIT, and gives the answers as JSON.

use serde_json::{Value, json};

use crate::host::{self, Outcome, Request, Workers};

/// `names` are JSON Pointers into the body and names of headers.
pub fn view(request: &Request, workers: &Workers, names: &[&str]) -> Value {
    let look_up = |name: &&str| if name.starts_with('/') { request.field(name) } else { request.header(name) };
    json!({
        "id": request.id(),
        "ticket": request.ticket(),
        "path": request.path(),
        "model": request.model(),
        "named": names.iter().map(look_up).collect::<Vec<_>>(),
        "session": request.session(),
        "tokens": request.tokens(3),
        "text": request.text(3),
        "prompt_tokens": request.prompt_tokens(),
        "held_ms": request.held_ms(),
        "can_hold": request.can_hold(),
        "others_held": request.others_held(),
        "count": workers.count(),
        "worker_type": workers.worker_type(),
        "ids": workers.ids(),
        "weights": workers.weights(),
        "labels": (["url", "rank", "model", "zone"].map(|name| workers.label(name))),
        "in_flight": workers.in_flight(),
        "prefill_tokens": workers.prefill_tokens(),
        "active_tokens": workers.active_tokens(),
        "prefill_rate": workers.prefill_rate(),
        "prefill_wait_ms": workers.prefill_wait_ms(),
        "gauge": workers.gauge("kv-usage", -1.0),
        "gauges": (["running", "waiting", "external", "other"].map(|name| workers.gauge(name, -1.0))),
        "adapter_loaded": workers.adapter_loaded(),
        "cached_tokens": workers.cached_tokens(),
        "sessions": workers.sessions(),
        "session_home": workers.session_home(),
        "prefill_worker_id": workers.prefill_worker_id(),
        "prefill_worker_url": workers.prefill_worker_label("url"),
        "now_ms": host::now_ms(),
        "random": host::random(),
    })
}

pub fn outcome(outcome: &Outcome) -> Value {
    json!({
        "ticket": outcome.ticket(),
        "end": outcome.end(),
        "worker_id": outcome.worker_id(),
        "status": outcome.status(),
        "first_token_ms": outcome.first_token_ms(),
        "total_ms": outcome.total_ms(),
        "usage": (["prompt", "cached", "completion", "other"].map(|name| outcome.usage(name))),
    })
}
