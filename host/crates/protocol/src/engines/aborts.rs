//! How a client names its requests and aborts them, and what an engine answers to one that it had not begun.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use serde_json::{Value, json};

use crate::prompt::{Document, Prompt, Route};

/// The most names that are read from a batch or an abort. An abort's further names reach only the engines.
const MAX_NAMES: usize = 4096;
/// SGLang's field for a request's name, which is the engine's own name for it too.
pub const RID: &str = "rid";

/// How an abort names its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abort {
    pub key: &'static str,
    /// Naming none means all of them.
    pub is_for_all_by_default: bool,
}

/// The names under `key`, which has one name or a list of them.
pub fn names_at(body: &Document, key: &str) -> impl Iterator<Item = String> {
    let values = body.root().get(key).into_iter().flat_map(|value| value.elements_and_self());
    values.filter_map(|value| value.string().map(String::from)).filter(|name| !name.is_empty()).take(MAX_NAMES)
}

impl Abort {
    /// The requests that a body names, or an empty list if it is for all. None if it is for none.
    pub fn names_in(self, body: &Bytes) -> Option<Vec<String>> {
        let Ok(body) = Document::parse(body.clone()) else { return self.is_for_all_by_default.then(Vec::new) };
        if body.root().get("abort_all").is_some_and(|all| all.is_true()) {
            return Some(Vec::new());
        }
        let names: Vec<_> = names_at(&body, self.key).collect();
        (self.is_for_all_by_default || !names.is_empty()).then_some(names)
    }
}

/// Every name by which an abort could name the request. vLLM puts a prefix before `request_id`, or before the
/// header's `id`.
pub fn names_of(prompt: &Prompt, id: &str) -> Vec<String> {
    let own = names_at(prompt.document(), "request_id").chain([id.to_owned()]);
    let prefixed =
        own.flat_map(|id| ["", "chatcmpl-", "cmpl-", "generate-tokens-"].map(|prefix| format!("{prefix}{id}")));
    names_at(prompt.document(), RID).chain(prefixed).collect()
}

/// Whether a choice of an unstreamed reply has been aborted. Inside a text, these quotes would be escaped.
pub fn is_in_reply(reply: &[u8]) -> bool {
    static ABORT: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""abort""#));
    ABORT.find_iter(reply).any(|at| reply[..at].trim_ascii_end().ends_with(br#""finish_reason":"#))
}

/// The reply, or the only event, for a request that has been aborted before its first token. None for an API that has
/// no way to say so but an error.
pub fn reply(prompt: &Prompt, id: &str, created: u64) -> Option<Value> {
    let id = names_at(prompt.document(), RID).next().unwrap_or_else(|| id.to_owned());
    let count = prompt.batch().unwrap_or(1).saturating_mul(prompt.samples() as usize).clamp(1, MAX_NAMES);
    let openai = |object: &str, key: &str, empty: Value| {
        let choices = (0..count).map(|index| json!({"index": index, key: empty, "finish_reason": "abort"}));
        let usage = json!({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0});
        json!({
            "id": id, "object": object, "created": created, "model": prompt.model(),
            "choices": Value::from_iter(choices), "usage": usage,
        })
    };
    let message = json!({"role": "assistant", "content": ""});
    Some(match prompt.route() {
        Route::Chat if prompt.streamed() => openai("chat.completion.chunk", "delta", message),
        Route::Chat => openai("chat.completion", "message", message),
        Route::Completions => openai("text_completion", "text", json!("")),
        Route::TokenGenerate => {
            json!({"request_id": id, "choices": openai("", "token_ids", json!([]))["choices"]})
        }
        Route::Generate => {
            let reason = json!({"type": "abort", "message": "Abort in the gateway's queue"});
            let meta_info = json!({
                "id": id, "finish_reason": reason, "prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0,
                "output_token_logprobs": [],
            });
            let one = json!({"text": "", "output_ids": [], "meta_info": meta_info});
            let is_list = !prompt.streamed() && (prompt.batch().is_some() || count > 1);
            if is_list { vec![one; count].into() } else { one }
        }
        _ => return None,
    })
}
