//! The start of a conversation, by which its later turns can be told without a name.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Prompt, Value};

pub struct Opening {
    /// The hash of the text before the model's first reply. Markers that clients move from turn to turn are left out.
    pub hash: u64,
    /// The model has not replied yet.
    pub is_first_turn: bool,
}

fn with_text(hash: u64, content: Value<'_>) -> u64 {
    let add = |hash, text: Value<'_>| xxh3_64_with_seed(&text.spelling(), hash);
    if content.is_string() {
        return add(hash, content);
    }
    content.elements().filter_map(|part| part.get("text")).fold(hash, add)
}

impl Prompt {
    /// None for a request that has no messages.
    pub fn opening(&self) -> Option<Opening> {
        let root = self.document.root();
        let messages = root.get("messages").or_else(|| root.get("input"))?;
        let mut hash = if messages.is_string() { with_text(0, messages) } else { 0 };
        for message in messages.elements() {
            let is_clients = |role: Value<'_>| ["system", "developer", "user"].iter().any(|name| role.is(name));
            if !message.get("role").is_some_and(is_clients) {
                return (hash != 0).then_some(Opening { hash, is_first_turn: false });
            }
            if let Some(content) = message.get("content") {
                hash = with_text(hash, content);
            }
        }
        (hash != 0).then_some(Opening { hash, is_first_turn: true })
    }
}
