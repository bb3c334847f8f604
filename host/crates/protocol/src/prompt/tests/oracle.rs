//! Holds the scanner to serde_json on any bytes. The property tests and the fuzz target both run it.

use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::prompt::{Edit, Prompt, Route};

pub fn check(body: &[u8]) {
    let parse = |route| Prompt::parse(route, Bytes::copy_from_slice(body));
    let strict = serde_json::from_slice::<IgnoredAny>(body).is_ok();
    let Ok(prompt) = parse(Route::Completions) else {
        return assert!(!strict, "strict JSON was refused");
    };
    assert!(strict || may_be_lax(body), "broken JSON was accepted");

    for prompt in Route::ALL.into_iter().flat_map(parse) {
        let (text, blocks) = (prompt.text(usize::MAX), prompt.blocks("m"));
        for limit in [0, 1, 17, 100] {
            assert_eq!(prompt.text(limit), text.chars().take(limit).collect::<String>());
        }
        assert_eq!(blocks.hashes.len(), blocks.len.div_ceil(blocks.block));
    }
    let spliced = prompt.splice(&[Edit::Remove(&["a"]), Edit::Set(&["b"], "1")]);
    assert!(
        spliced.clone().is_none_or(|body| Prompt::parse(Route::Other, body).is_ok_and(|parsed| parsed.has_key("b")))
    );

    let Ok(mut value) = serde_json::from_slice::<Value>(body) else { return };
    check_fields(&prompt, "", &value);
    assert_eq!(prompt.model(), value["model"].as_str().filter(|model| !model.is_empty()));
    if let Some(text) = value["prompt"].as_str() {
        assert_eq!(prompt.text(usize::MAX), text);
        let respelled = serde_json::json!({"prompt": text}).to_string();
        assert!(
            Prompt::parse(Route::Completions, respelled.into())
                .is_ok_and(|parsed| parsed.text_bytes() == prompt.text_bytes())
        );
    }
    if let Ok(tokens) = serde_json::from_value::<Vec<u32>>(value["prompt"].clone()) {
        assert_eq!(prompt.tokens(), tokens);
    }
    let expected = value.as_object_mut().map(|object| {
        object.remove("a");
        object.insert("b".into(), 1.into());
        Value::from(object.clone())
    });
    assert_eq!(spliced.and_then(|body| serde_json::from_slice(&body).ok()), expected);
}

/// Whether the body has something that only Python, or only we, may accept.
fn may_be_lax(body: &[u8]) -> bool {
    let odd_escape = |pair: &[u8]| pair[0] == b'\\' && !b"\"\\/bfnrt".contains(&pair[1]);
    body.iter().any(|byte| matches!(byte, ..b' ' | b'N' | b'I' | 0xEF | 0xFE..)) || body.windows(2).any(odd_escape)
}

fn check_fields(prompt: &Prompt, pointer: &str, value: &Value) {
    if pointer.matches('/').count() > 20 {
        return;
    }
    assert_eq!(prompt.field(pointer).and_then(|json| serde_json::from_str::<Value>(&json).ok()).as_ref(), Some(value));
    for (key, child) in value.as_object().into_iter().flatten() {
        check_fields(prompt, &format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")), child);
    }
    if let Some(children) = value.as_array() {
        for (index, child) in children.iter().enumerate() {
            check_fields(prompt, &format!("{pointer}/{index}"), child);
        }
        assert_eq!(prompt.field(&format!("{pointer}/{}", children.len())), None);
    }
}
