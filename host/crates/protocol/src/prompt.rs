//! Reads what routing needs from a request body: model, session, text, tokens and block hashes.
//!
//! There is no schema and no tree. One pass validates the JSON and notes where its large values end;
//! the prompt is then a list of ranges in the body, which are hashed in place and decoded on demand.

mod blocks;
mod encoding;
mod ids;
mod json;
mod key_set;
mod media;
mod opening;
mod output_limit;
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

use std::sync::OnceLock;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub use self::blocks::Blocks;
pub use self::json::{Document, Value};
use self::key_set::KeySet;
pub use self::media::{Media, MediaKind};
pub use self::opening::Opening;
pub use self::output_limit::OUTPUT_LIMITS;
pub use self::route::Route;
use self::session::InBody;
pub use self::shapes::{BILLING_LINE, BillingLine, without_billing_stamp};
use self::shapes::{BillingDigests, Body, Content};
pub use self::splice::Edit;
pub use self::validate::ParseError;
use crate::salt::{CacheGroup, SALT_FIELD};

/// The longest JSON text that [`Prompt::field`] returns, as the policy contract states.
const MAX_FIELD_BYTES: usize = 64 * 1024;

/// The most salts in one batch. A longer list is cut, and the engine then refuses it.
const MAX_SALTS: usize = 65_536;

/// The members of a request that can have a client's text or secrets.
const PROMPT_KEYS: &str = "system instructions tools functions messages prompt input content text input_ids token_ids query \
    documents image_data audio_data video_data features suffix prediction cache_salt extra_key instances input_extra \
    input_prefix input_suffix texts items state";

/// Whether a request's member of that name can have a client's text or secrets.
pub fn is_prompt_key(key: &str) -> bool {
    PROMPT_KEYS.split(' ').any(|known| known.eq_ignore_ascii_case(key))
}

/// A request body, as routing sees it. It has no `Debug`, so that it cannot reach a log.
#[derive(Default)]
pub struct Prompt {
    route: Route,
    document: Document,
    /// The keys of its top level, once a member has been asked for.
    keys: OnceLock<KeySet>,
    model: Option<String>,
    lora_path: Option<String>,
    session: Option<String>,
    session_in_body: InBody,
    streamed: bool,
    samples: Option<u64>,
    content: Content,
    /// The tokens come from the gateway's tokenizer.
    is_tokenized: bool,
    cache_group: Option<CacheGroup>,
}

impl Prompt {
    /// Accepts whatever Python's `json.loads` does. A body of an unknown shape has an empty prompt.
    pub fn parse(route: Route, body: Bytes) -> Result<Prompt, ParseError> {
        let document = Document::parse(body)?;
        let body = Body::of(document.root());
        let nested_session = body.session_params.and_then(|params| params.get("session_id"));
        let nested_samples = || body.sampling_params.and_then(|params| params.first_or_self().get("n"));
        Ok(Prompt {
            route,
            model: body.model.and_then(name),
            lora_path: body.lora_path.and_then(|paths| paths.elements_and_self().find_map(name)),
            session: nested_session.and_then(session::key).or_else(|| body.session_id.and_then(session::key)),
            session_in_body: InBody::of(&body),
            streamed: body.stream.is_some_and(Value::is_true),
            samples: body.n.or_else(nested_samples).and_then(Value::integer),
            content: Content::of(route, &body),
            document,
            keys: OnceLock::new(),
            is_tokenized: false,
            cache_group: None,
        })
    }

    /// The prompt of a request without a JSON body.
    pub fn empty() -> Prompt {
        Prompt::default()
    }

    /// The value at a path of keys.
    pub(crate) fn member(&self, path: &[&str]) -> Option<Value<'_>> {
        let root = self.document.root();
        let keys = self.keys.get_or_init(|| KeySet::of(root));
        if path.first().is_some_and(|key| !keys.may_have(key)) { None } else { root.at(path) }
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// SGLang's name for an adapter; of a batch, the first.
    pub fn lora_path(&self) -> Option<&str> {
        self.lora_path.as_deref()
    }

    /// The memory that the prompt takes beside a body of `body_bytes`.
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

    pub(crate) fn has_session_params(&self) -> bool {
        self.session_in_body.has_params
    }

    /// From now on the prompt shares prefixes only with the group's other prompts.
    pub fn set_cache_group(&mut self, group: CacheGroup) {
        self.cache_group = Some(group);
    }

    pub fn cache_group(&self) -> Option<&CacheGroup> {
        self.cache_group.as_ref()
    }

    /// The JSON that takes the place of the client's own salt in that field. None without a cache group.
    /// SGLang takes a list, with one salt for each prompt of a batch.
    pub fn salt_json(&self, field: &[&str]) -> Option<String> {
        let group = self.cache_group.as_ref()?;
        let salt = |own: Value<'_>| group.salt(&own.spelling());
        let json = match self.member(field).filter(|own| !own.is_null()) {
            Some(list) if list.is_array() => serde_json::Value::from_iter(list.elements().take(MAX_SALTS).map(salt)),
            Some(own) => salt(own).into(),
            None => group.salt(b"").into(),
        };
        Some(json.to_string())
    }

    /// The salt that an engine's KV events show for this prompt, empty if there is none. None if that cannot be told.
    pub fn cache_salt(&self) -> Option<String> {
        let own = self.member(SALT_FIELD).filter(|salt| !salt.is_null());
        match (own, &self.cache_group) {
            (Some(own), _) if !own.is_string() => None,
            (own, Some(group)) => Some(group.salt(&own.map(Value::spelling).unwrap_or_default())),
            (own, None) => Some(own.and_then(Value::string).unwrap_or_default().into_owned()),
        }
    }

    /// Whether the prompt is a system prompt or tools with at most one message after them, and so has no history.
    pub fn is_opening(&self) -> bool {
        self.content.has_preamble && self.content.turns <= 1
    }

    /// Whether Claude Code's billing line was left out of the text.
    pub fn has_billing_line(&self) -> bool {
        self.content.billing_line.is_some()
    }

    /// Where an engine leaves the line in, the line sets the whole text apart. Exact tokens hold the line themselves.
    pub fn treat_billing_line(&mut self, treatment: BillingLine) {
        let BillingDigests { as_sent, without_stamp } = self.content.billing_line.take().unwrap_or_default();
        self.content.text_scope = match treatment {
            BillingLine::Dropped => 0,
            BillingLine::Kept => as_sent,
            BillingLine::KeptWithoutStamp => without_stamp,
        };
    }

    /// Whether a request to the Responses API asks its engine to keep the response, as it does by default.
    pub fn stores_response(&self) -> bool {
        self.field("/store").is_none_or(|store| store != "false")
    }

    /// Whether the request asks the Responses API to go on without the client, who then needs the response's id at once.
    pub fn runs_in_background(&self) -> bool {
        self.route == Route::Responses && self.member(&["background"]).is_some_and(Value::is_true)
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
        self.content.tokens = first;
        self.content.total_tokens = total;
        self.is_tokenized = true;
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

    /// How many items of each [`MediaKind`] the prompt has.
    pub fn media_counts(&self) -> [u32; MediaKind::COUNT] {
        let mut counts = [0; MediaKind::COUNT];
        for media in self.media() {
            counts[media.kind as usize] += 1;
        }
        counts
    }

    /// The media whose tokens are not among [`Prompt::tokens`], in the prompt's order.
    pub fn media(&self) -> &[Media] {
        &self.content.media
    }

    /// Up to `limit` bytes of the JSON text at a JSON Pointer. A tenant's `cache_salt` is the one that the
    /// gateway gives it, so that a policy which hashes prompts can keep tenants apart as their caches do.
    pub fn long_field(&self, pointer: &str, limit: usize) -> Option<String> {
        if self.cache_group.is_some() && pointer.strip_prefix('/') == Some(SALT_FIELD[0]) {
            return self.salt_json(SALT_FIELD).map(|json| crate::text::clip(&json, limit).to_owned());
        }
        let raw = self.document.root().pointer(pointer)?.raw();
        Some(strings::lossy(&raw[..raw.len().min(limit)]).into_owned())
    }

    /// The whole JSON text at a JSON Pointer; none if it is over 64 KiB.
    pub fn field(&self, pointer: &str) -> Option<String> {
        self.long_field(pointer, MAX_FIELD_BYTES + 1).filter(|json| json.len() <= MAX_FIELD_BYTES)
    }

    /// Like [`Prompt::field`], but None for what is a part of the prompt, or has one.
    pub fn field_outside_prompt(&self, pointer: &str) -> Option<String> {
        let key = pointer.split('/').nth(1)?;
        if is_prompt_key(key) { None } else { self.field(pointer) }
    }

    /// Whether the body has this top-level key, whatever its value.
    pub fn has_key(&self, key: &str) -> bool {
        self.member(&[key]).is_some()
    }

    /// The prompt's identity in a prefix cache of `model`, block by block.
    pub fn blocks(&self, model: &str) -> Blocks {
        match self.tokens() {
            [] => Blocks::of_text(&self.content, self.document.bytes(), self.seed(model)),
            tokens => Blocks::of_tokens(tokens, self.seed(model)),
        }
    }

    /// For a prompt that the gateway has tokenized: the identity that it would have had otherwise.
    pub fn blocks_as_text(&self, model: &str) -> Option<Blocks> {
        self.is_tokenized.then(|| Blocks::of_text(&self.content, self.document.bytes(), self.seed(model)))
    }

    fn seed(&self, model: &str) -> u64 {
        let scope = self.cache_group.as_ref().map_or(self.content.scope, |group| group.seed(self.content.scope));
        xxh3_64_with_seed(model.as_bytes(), scope)
    }

    /// The body in UTF-8 with `edits` applied in order and every other byte kept; none unless it is an object.
    pub fn splice(&self, edits: &[Edit<'_>]) -> Option<Bytes> {
        self.document.splice(edits)
    }
}

/// The JSON text of one member of an object, whatever its size.
pub fn top_level_field(json: Bytes, key: &str) -> Option<String> {
    Document::parse(json).ok()?.root().get(key).map(Value::json)
}

fn name(value: Value<'_>) -> Option<String> {
    value.string().filter(|name| !name.is_empty()).map(Cow::into_owned)
}
