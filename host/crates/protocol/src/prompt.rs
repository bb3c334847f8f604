//! Reads what routing needs from a request body: model, session, text, tokens and block hashes.
//!
//! There is no schema and no tree. One pass validates the JSON and notes where its large values end;
//! the prompt is then a list of ranges in the body, which are hashed in place and decoded on demand.

mod blocks;
mod encoding;
mod ids;
mod json;
mod route;
mod session;
mod shapes;
pub(crate) mod simd;
mod splice;
mod strings;
#[cfg(test)]
mod tests;
mod text;
mod validate;

use std::borrow::Cow;

use bytes::Bytes;

pub use self::blocks::Blocks;
pub use self::json::{Document, Value};
pub use self::route::Route;
use self::session::InBody;
pub use self::shapes::BILLING_LINE;
use self::shapes::{Body, Content};
pub use self::splice::Edit;
pub use self::validate::ParseError;

/// The longest JSON text that [`Prompt::field`] returns, as the policy contract states.
const MAX_FIELD_BYTES: usize = 64 * 1024;

/// The members of a request that can have a client's text or secrets.
const PROMPT_KEYS: &str = "system instructions tools functions messages prompt input content text input_ids token_ids query \
    documents image_data audio_data video_data features suffix prediction cache_salt extra_key";

/// A request body, as routing sees it. It has no `Debug`, so that it cannot reach a log.
#[derive(Default)]
pub struct Prompt {
    document: Document,
    model: Option<String>,
    lora_path: Option<String>,
    session: Option<String>,
    session_in_body: InBody,
    streamed: bool,
    samples: Option<u64>,
    content: Content,
}

impl Prompt {
    /// Accepts whatever Python's `json.loads` does. A body of an unknown shape has an empty prompt.
    pub fn parse(route: Route, body: Bytes) -> Result<Prompt, ParseError> {
        let document = Document::parse(body)?;
        let body = Body::of(document.root());
        let nested_session = body.session_params.and_then(|params| params.get("session_id"));
        let nested_samples = || body.sampling_params.and_then(|params| params.first_or_self().get("n"));
        Ok(Prompt {
            model: body.model.and_then(name),
            lora_path: body.lora_path.and_then(|paths| paths.elements().chain([paths]).find_map(name)),
            session: nested_session.and_then(session::key).or_else(|| body.session_id.and_then(session::key)),
            session_in_body: InBody::of([body.metadata, body.vllm_xargs, body.session_params, body.prompt_cache_key]),
            streamed: body.stream.is_some_and(|stream| stream.raw() == b"true"),
            samples: body.n.or_else(nested_samples).and_then(Value::integer),
            content: Content::of(route, &body),
            document,
        })
    }

    /// The prompt of a request without a JSON body.
    pub fn empty() -> Prompt {
        Prompt::default()
    }

    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// SGLang's name for an adapter; of a batch, the first.
    pub fn lora_path(&self) -> Option<&str> {
        self.lora_path.as_deref()
    }

    /// The memory that it takes beside a body of `body_bytes`.
    pub fn derived_bytes(&self, body_bytes: usize) -> usize {
        let transcoded = if self.document.bytes().len() == body_bytes { 0 } else { self.document.bytes().len() };
        transcoded + self.document.index_bytes() + self.content.text.heap_bytes() + size_of_val(self.tokens())
    }

    /// `session_params.session_id`, else `session_id`.
    pub fn session(&self) -> Option<&str> {
        self.session.as_deref()
    }

    pub(crate) fn session_in_body(&self) -> &InBody {
        &self.session_in_body
    }

    pub(crate) fn opened_session(&self) -> Option<&str> {
        self.session_in_body.opened.as_deref()
    }

    /// Whether it is a system prompt or tools with at most one message after them, and so has no history.
    pub fn is_opening(&self) -> bool {
        self.content.has_preamble && self.content.turns <= 1
    }

    /// Whether Claude Code's billing line was left out of the text. That changes with each request.
    pub fn has_billing_line(&self) -> bool {
        self.content.billing_line.is_some()
    }

    /// For an engine that leaves the line in, where it sets the whole prompt apart.
    pub fn keep_billing_line(&mut self) {
        self.content.scope ^= self.content.billing_line.take().unwrap_or(0);
    }

    pub fn streamed(&self) -> bool {
        self.streamed
    }

    /// How many completions of each prompt are asked for; at least 1.
    pub fn samples(&self) -> u64 {
        self.samples.unwrap_or(1).max(1)
    }

    /// How many prompts there are, when they come as an array of strings or of id lists.
    pub fn batch(&self) -> Option<usize> {
        self.content.batch
    }

    /// The token ids that the client sent or a tokenizer found; of a batch, the first prompt's.
    pub fn tokens(&self) -> &[u32] {
        &self.content.tokens
    }

    /// The number of token ids in the whole batch.
    pub fn total_tokens(&self) -> usize {
        self.content.total_tokens
    }

    /// Makes the prompt as if it had come with these ids, and keeps its text. `total` counts the whole batch.
    pub fn set_tokens(&mut self, first: Vec<u32>, total: usize) {
        (self.content.tokens, self.content.total_tokens) = (first, total);
    }

    /// The whole body, for a reader that needs more of it than routing does.
    pub fn document(&self) -> &Document {
        &self.document
    }

    /// Up to `limit` leading characters, at a cost in proportion to `limit`.
    pub fn text(&self, limit: usize) -> String {
        self.content.text.decode(self.document.bytes(), limit)
    }

    /// The size of all the text in UTF-8 with JSON's minimal escapes: a line break in a string counts twice.
    pub fn text_bytes(&self) -> usize {
        self.content.text.size()
    }

    pub fn has_media(&self) -> bool {
        self.content.has_media
    }

    /// The JSON text at a JSON Pointer; none when absent or over 64 KiB.
    pub fn field(&self, pointer: &str) -> Option<String> {
        self.document.root().pointer(pointer).filter(|value| value.raw().len() <= MAX_FIELD_BYTES).map(Value::json)
    }

    /// The same, but None for what is a part of the prompt, or has one.
    pub fn field_outside_prompt(&self, pointer: &str) -> Option<String> {
        let key = pointer.split('/').nth(1)?;
        self.field(pointer).filter(|_| !PROMPT_KEYS.split(' ').any(|it| it == key))
    }

    /// Whether the body has this top-level key, whatever its value.
    pub fn has_key(&self, key: &str) -> bool {
        self.document.root().get(key).is_some()
    }

    /// The prompt's identity in a prefix cache of `model`, block by block.
    pub fn blocks(&self, model: &str) -> Blocks {
        Blocks::of(&self.content, self.document.bytes(), model)
    }

    /// The body in UTF-8 with `edits` applied in order and every other byte kept; none unless it is an object.
    pub fn splice(&self, edits: &[Edit<'_>]) -> Option<Bytes> {
        splice::apply(&self.document, edits)
    }
}

/// The JSON text of one member of an object, whatever its size.
pub fn top_level_field(json: Bytes, key: &str) -> Option<String> {
    Document::parse(json).ok()?.root().get(key).map(Value::json)
}

fn name(value: Value<'_>) -> Option<String> {
    value.string().filter(|name| !name.is_empty()).map(Cow::into_owned)
}
