//! The fields and headers with which a router steers an engine: handoffs, ranks, priorities and peers to fetch KV from.
//! A client that sets them can jump the engine's queue, or make it connect to any address.

use http::{HeaderMap, HeaderName};
use memchr::memmem;

use crate::engines;
use crate::prompt::{Edit, Prompt};
use crate::stored::ID_FIELD;
use crate::text::matches_pattern;

/// The routing sidecar that llm-d puts in front of an engine connects to the addresses in these.
const SIDECAR_HEADERS: &[&str] = &["x-prefiller-*", "x-encoder-hosts-ports", "x-data-parallel-host-port"];
/// vLLM's MoRIIO connector reads its peers' addresses from a request id that has these marks.
const ADDRESS_MARKS: [&[u8]; 2] = [b"___prefill_addr_", b"___decode_addr_"];
const REQUEST_ID_HEADER: &str = "x-request-id";

fn names_address(request_id: &[u8]) -> bool {
    ADDRESS_MARKS.iter().any(|mark| memmem::find(request_id, mark).is_some())
}

/// Removes the reserved headers of every engine, since a proxy in front can hide what an engine is.
pub fn remove_headers(headers: &mut HeaderMap) {
    let is_reserved = |name: &str| {
        let mut patterns = engines::ALL.iter().flat_map(|dialect| dialect.reserved_headers).chain(SIDECAR_HEADERS);
        name.starts_with("x-") && patterns.any(|pattern| matches_pattern(pattern, name))
    };
    let reserved: Vec<HeaderName> = headers.keys().filter(|name| is_reserved(name.as_str())).cloned().collect();
    for name in reserved {
        headers.remove(name);
    }
    if headers.get_all(REQUEST_ID_HEADER).iter().any(|id| names_address(id.as_bytes())) {
        headers.remove(REQUEST_ID_HEADER);
    }
}

/// Whether a form's field is reserved, or can have a reserved field inside.
pub fn is_form_field(name: &str) -> bool {
    engines::ALL.iter().flat_map(|dialect| dialect.reserved_fields).any(|path| path[0] == name)
}

/// The edits that take the reserved fields out of a body. An ordinary body needs none, and so is not copied.
pub fn removals(prompt: &Prompt) -> Vec<Edit<'static>> {
    let mut edits = Vec::new();
    let mut remove = |path: &'static [&'static str]| {
        if !edits.contains(&Edit::Remove(path)) {
            edits.push(Edit::Remove(path));
        }
    };
    for (key, value) in prompt.document().root().members() {
        let key = key.spelling();
        let is_under_key = |path: &&[&str]| path[0].as_bytes() == &*key;
        let reserved = engines::ALL.iter().flat_map(|dialect| dialect.reserved_fields).copied();
        for path in reserved.filter(is_under_key) {
            if value.has_path(&path[1..]) {
                remove(path);
            }
        }
        if is_under_key(&ID_FIELD) && names_address(&value.spelling()) {
            remove(ID_FIELD);
        }
    }
    edits
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::prompt::Route;

    fn cleaned(body: &str) -> Value {
        let prompt = Prompt::parse(Route::Generate, body.to_owned().into()).unwrap();
        serde_json::from_slice(&prompt.splice(&removals(&prompt)).unwrap()).unwrap()
    }

    #[test]
    fn reserved_fields_go_however_they_are_spelled_repeated_or_nested() {
        let body = r#"{"priority": -9, "text": "a", "pri\u006frity": 1, "request_id": "___decode_addr_h_1",
            "vllm_xargs": {"kv_transfer_params": "{}", "mine": 1}, "vllm_xargs": {"mine": 2},
            "sampling_params": [{"n": 1}, {"custom_params": {"supernode_peer": "h"}}]}"#;
        let left =
            json!({"text": "a", "vllm_xargs": {"mine": 2}, "sampling_params": [{"n": 1}, {"custom_params": {}}]});
        assert_eq!(cleaned(body), left);
    }

    #[test]
    fn an_ordinary_body_needs_no_edit() {
        let body = r#"{"request_id": "r", "sampling_params": {"n": 1}, "metadata": {"priority": 1}}"#;
        assert!(removals(&Prompt::parse(Route::Generate, body.into()).unwrap()).is_empty());
    }
}
