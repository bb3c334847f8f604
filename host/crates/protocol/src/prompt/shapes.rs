//! Finds the prompt in each API's request body, in the order in which an engine lays it out.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::ids;
use super::json::Value;
use super::media::{Media, MediaKind};
use super::route::Route;
use super::text::Text;

/// How far parts may nest in a message; an image in a document in a tool result is at 6. Deeper ones are left out.
const MAX_PART_DEPTH: usize = 8;
/// How far a digest looks into a value regardless of key order. Below that it takes the compact text.
const DIGEST_DEPTH: usize = 3;
/// Anthropic's cache marker moves from turn to turn, and never reaches the model.
const CACHE_MARKER: &[u8] = b"cache_control";

/// Further media in one prompt count as no tokens. No engine takes nearly so many.
const MAX_MEDIA: usize = 16_384;

/// How the line starts that Claude Code puts before its system prompt.
pub const BILLING_LINE: &str = "x-anthropic-billing-header";

/// Declares a struct that takes the named members of an object in one pass. Null counts as absent.
macro_rules! members {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident { $($field:ident: $key:pat,)* }) => {
        $(#[$doc])*
        #[derive(Default)]
        $visibility struct $name<'a> { $($visibility $field: Option<Value<'a>>,)* }

        impl<'a> $name<'a> {
            $visibility fn of(object: Value<'a>) -> Self {
                let mut found = Self::default();
                for (key, value) in object.members() {
                    let slot = match &*key.spelling() {
                        $($key => &mut found.$field,)*
                        _ => continue,
                    };
                    *slot = (!value.is_null()).then_some(value);
                }
                found
            }
        }
    };
}

members! {
    /// The top level of a request to any of the APIs.
    pub struct Body {
        model: b"model",
        stream: b"stream",
        n: b"n",
        sampling_params: b"sampling_params",
        session_id: b"session_id",
        session_params: b"session_params",
        metadata: b"metadata",
        vllm_xargs: b"vllm_xargs",
        prompt_cache_key: b"prompt_cache_key",
        lora_path: b"lora_path",
        cache_salt: b"cache_salt",
        extra_key: b"extra_key",
        system: b"system",
        instructions: b"instructions",
        tools: b"tools",
        functions: b"functions",
        messages: b"messages",
        prompt: b"prompt",
        input: b"input",
        content: b"content",
        text: b"text",
        input_ids: b"input_ids",
        token_ids: b"token_ids",
        query: b"query",
        documents: b"documents",
        image_data: b"image_data",
        audio_data: b"audio_data",
        video_data: b"video_data",
        features: b"features",
        instances: b"instances",
        input_extra: b"input_extra",
        input_prefix: b"input_prefix",
        input_suffix: b"input_suffix",
        texts: b"texts",
        items: b"items",
        state: b"state",
    }
}

members! {
    /// A message, a content part, a tool call or a tool result. The APIs never give one key two meanings.
    struct Item {
        kind: b"type",
        role: b"role",
        text: b"text",
        content: b"content",
        refusal: b"refusal",
        reasoning_content: b"reasoning_content",
        reasoning: b"reasoning",
        thinking: b"thinking",
        summary: b"summary",
        tool_calls: b"tool_calls",
        function_call: b"function_call",
        function: b"function",
        custom: b"custom",
        name: b"name",
        arguments: b"arguments",
        input: b"input",
        output: b"output",
        source: b"source",
        // Only their presence matters, so several keys can share a slot.
        picture: b"image_url" | b"image" | b"image_embeds" | b"file" | b"file_id" | b"file_data" | b"file_url",
        sound: b"audio_url" | b"input_audio" | b"audio_embeds",
        video: b"video_url" | b"video",
        // vLLM takes this name alone for media that it has cached.
        uuid: b"uuid",
    }
}

/// What a request gives the model to read.
#[derive(Default)]
pub struct Content {
    pub text: Text,
    pub tokens: Vec<u32>,
    pub total_tokens: usize,
    pub batch: Option<usize>,
    pub has_media: bool,
    /// The media whose tokens are not among `tokens`, in the prompt's order.
    pub media: Vec<Media>,
    /// A digest of what keeps equal prompts apart in an engine's cache.
    pub scope: u64,
    /// The prompt has a system prompt or tools.
    pub has_preamble: bool,
    /// How many messages there are besides the system prompt.
    pub turns: usize,
    pub billing_line: Option<BillingDigests>,
    /// The digest of the billing line as the engine keeps it, or 0.
    pub text_scope: u64,
    /// A system prompt is being read.
    is_in_system: bool,
}

/// Digests of the billing line, which is not in the text.
#[derive(Default)]
pub struct BillingDigests {
    pub as_sent: u64,
    pub without_stamp: u64,
}

impl Item<'_> {
    fn is_system(&self) -> bool {
        self.role.is_some_and(|role| role.is("system") || role.is("developer"))
    }

    /// None unless the item is a picture, a sound or a video.
    fn media_kind(&self) -> Option<MediaKind> {
        let is_name_alone = self.uuid.is_some() && self.text.is_none() && self.content.is_none();
        if self.role.is_some() {
            None
        } else if self.sound.is_some() {
            Some(MediaKind::Sound)
        } else if self.video.is_some() {
            Some(MediaKind::Video)
        } else if self.picture.is_some() || is_name_alone {
            Some(MediaKind::Picture)
        } else {
            None
        }
    }
}

impl Content {
    pub fn of(route: Route, body: &Body<'_>) -> Content {
        let mut content = Content::default();
        let beside = [body.image_data, body.audio_data, body.video_data];
        for (kind, value) in [MediaKind::Picture, MediaKind::Sound, MediaKind::Video].into_iter().zip(beside) {
            let count = value.map_or(0, |value| count_items(value, 2)).min(MAX_MEDIA);
            content.media.extend(std::iter::repeat_n(Media { kind, end: 0 }, count));
        }

        match route {
            Route::Chat => content.chat(body),
            Route::Completions => content.prompts(body.prompt),
            Route::Responses => content.conversation(body.instructions, body.tools, body.input),
            Route::Messages => content.conversation(body.system, body.tools, body.messages),
            Route::Embeddings if body.messages.is_some() => content.chat(body),
            Route::Embeddings => content.prompts(body.input.or(body.content)),
            Route::Rerank => {
                for part in [body.query, body.documents].into_iter().flatten() {
                    content.part(part, 0);
                }
            }
            Route::Generate => {
                content.prompts(body.text.or(body.prompt));
                content.prompts(body.input_ids);
            }
            Route::TokenGenerate => content.prompts(body.token_ids),
            Route::OtherPrompt => content.any_prompt(body),
            Route::Other => {}
        }

        // Media beside the prompt has no known place in it, so it sets the whole prompt apart.
        let media = [body.image_data, body.audio_data, body.video_data, body.features]
            .map(|media| media.filter(|&media| !holds_nothing(media)));
        content.has_media |= media.iter().any(Option::is_some);
        // A single adapter is part of the model's identity, however it is named.
        let adapters = body.lora_path.filter(|adapters| !adapters.is_string());
        for (field, value) in (0..).zip([adapters, body.cache_salt, body.extra_key].iter().chain(&media)) {
            content.scope ^= value.map_or(0, |value| digest(value, field, DIGEST_DEPTH));
        }
        content
    }

    /// The rarer APIs each have some of these fields.
    fn any_prompt(&mut self, body: &Body<'_>) {
        match body.messages {
            Some(chats) if chats.first_or_self().is_array() => {
                self.batch = Some(chats.elements().count());
                for message in chats.elements().flat_map(Value::elements) {
                    self.message(message, &Item::of(message));
                }
            }
            Some(_) => self.chat(body),
            None => {}
        }
        let parts = [body.system, body.input_extra, body.input_prefix, body.instances, body.state, body.query];
        for part in parts.into_iter().chain([body.documents, body.items, body.texts]).flatten() {
            self.part(part, 0);
        }
        for prompts in [body.prompt, body.input, body.text, body.input_ids, body.input_suffix] {
            self.prompts(prompts);
        }
    }

    /// A string, a list of ids, or a batch of either.
    fn prompts(&mut self, value: Option<Value<'_>>) {
        let Some(value) = value else { return };
        let first = value.first_or_self();
        if !value.is_array() {
            self.text.push_string(value);
        } else if first.is_array() {
            self.id_batch(value);
        } else if let Some(tokens) = ids::read(value.raw()) {
            self.total_tokens = tokens.len();
            self.tokens = tokens;
            self.batch = None;
        } else {
            // llama.cpp takes a mix of strings and ids as one prompt.
            let mut count = 0;
            let mut is_batch = true;
            for element in value.elements() {
                self.text.push_string(element);
                count += 1;
                is_batch &= element.is_string();
            }
            self.batch = is_batch.then_some(count);
        }
    }

    fn id_batch(&mut self, lists: Value<'_>) {
        let mut first = None;
        let mut count = 0;
        let mut total = 0;
        for list in lists.elements() {
            let Some(tokens) = ids::read(list.raw()) else { return };
            count += 1;
            total += tokens.len();
            first.get_or_insert(tokens);
        }
        if let Some(tokens) = first {
            self.tokens = tokens;
            self.total_tokens = total;
            self.batch = Some(count);
        }
    }

    /// Chat templates put the tools after the system prompt.
    fn chat(&mut self, body: &Body<'_>) {
        let mut tools = body.tools.or(body.functions);
        for message in body.messages.into_iter().flat_map(Value::elements) {
            let item = Item::of(message);
            if tools.is_some() && !item.is_system() {
                self.tools(tools.take());
            }
            self.message(message, &item);
        }
        self.tools(tools);
    }

    fn conversation(&mut self, system: Option<Value<'_>>, tools: Option<Value<'_>>, turns: Option<Value<'_>>) {
        if let Some(system) = system {
            self.text.push_digest(xxh3_64(b"system"));
            self.has_preamble = true;
            self.is_in_system = true;
            self.part(system, 0);
            self.is_in_system = false;
        }
        self.tools(tools);
        let Some(turns) = turns else { return };
        if turns.is_string() {
            self.text.push_digest(xxh3_64(b"user"));
            self.text.push_string(turns);
        }
        for turn in turns.elements() {
            self.message(turn, &Item::of(turn));
        }
    }

    /// Keys keep their order here, as they do in the engine's template.
    fn tools(&mut self, tools: Option<Value<'_>>) {
        let Some(tools) = tools.filter(|tools| tools.elements().next().is_some()) else { return };
        self.has_preamble = true;
        self.text.push_json(|out| {
            out.reserve(tools.raw().len());
            write_list(*b"[]", tools.elements(), out, |tool, out| {
                if !tool.is_object() {
                    return tool.write_compact(out);
                }
                write_list(*b"{}", without_cache_marker(tool), out, |(key, value), out| {
                    key.write_compact(out);
                    out.push(b':');
                    value.write_compact(out);
                });
            });
        });
    }

    fn message(&mut self, message: Value<'_>, item: &Item<'_>) {
        if let Some(role) = item.role.or(item.kind) {
            self.text.push_digest(xxh3_64(&role.spelling()));
        }
        self.is_in_system = item.is_system();
        self.has_preamble |= self.is_in_system;
        self.turns += usize::from(!self.is_in_system);
        self.item(message, item, 0);
    }

    /// A string, an item, or a list of them.
    fn part(&mut self, value: Value<'_>, depth: usize) {
        if self.is_in_system && value.inside().is_some_and(|text| text.starts_with(BILLING_LINE.as_bytes())) {
            let text = value.string().unwrap_or_default();
            let (line, rest) = text.split_once('\n').unwrap_or((&text, ""));
            self.billing_line = Some(BillingDigests {
                as_sent: xxh3_64(line.as_bytes()),
                without_stamp: xxh3_64(without_billing_stamp(line).as_bytes()),
            });
            self.text.push_decoded(rest);
        } else if value.is_string() {
            self.text.push_string(value);
        } else if depth < MAX_PART_DEPTH && value.is_object() {
            self.item(value, &Item::of(value), depth);
        } else if depth < MAX_PART_DEPTH {
            for element in value.elements() {
                self.part(element, depth + 1);
            }
        }
    }

    fn item(&mut self, value: Value<'_>, item: &Item<'_>, depth: usize) {
        if let Some(source) = item.source.filter(|source| source.is_object()) {
            // Anthropic's images and documents. A document may be plain text.
            return match (source.get("type"), source.get("data").or_else(|| source.get("content"))) {
                (Some(kind), Some(data)) if kind.is("text") || kind.is("content") => self.part(data, depth + 1),
                _ => self.media(value, MediaKind::Picture),
            };
        }
        if let Some(kind) = item.media_kind() {
            return self.media(value, kind);
        }

        // Clients send the same reasoning under both of its names.
        let reasoning = item.reasoning_content.or(item.reasoning);
        let prose = [&item.text, &item.content, &item.refusal, &reasoning, &item.thinking, &item.summary];
        let calls = [&item.tool_calls, &item.function_call, &item.function, &item.custom, &item.output];
        for part in prose.into_iter().chain(calls).flatten() {
            self.part(*part, depth + 1);
        }

        if let Some(arguments) = item.arguments.or(item.input) {
            if let Some(name) = item.name {
                self.text.push_string(name);
            }
            if arguments.is_string() {
                self.text.push_string(arguments);
            } else {
                self.text.push_json(|out| arguments.write_compact(out));
            }
        }
    }

    fn media(&mut self, part: Value<'_>, kind: MediaKind) {
        self.has_media = true;
        self.text.push_digest(digest(part, 0, DIGEST_DEPTH));
        if self.media.len() < MAX_MEDIA {
            self.media.push(Media { kind, end: self.text.stream_size() as u32 });
        }
    }
}

/// SGLang takes one item, a list of them, or a list of such lists for a batch.
fn count_items(value: Value<'_>, lists: usize) -> usize {
    if value.is_array() && lists > 0 {
        value.elements().map(|element| count_items(element, lists - 1)).sum()
    } else {
        usize::from(!value.is_null())
    }
}

/// What an engine does with the billing line that opens Claude Code's system prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BillingLine {
    Dropped,
    Kept,
    /// The engine overwrites the `cch` stamp, which older releases of Claude Code change with each request.
    KeptWithoutStamp,
}

/// A text that starts with the billing line, with the five characters of its `cch` stamp overwritten as llama.cpp does.
pub fn without_billing_stamp(text: &str) -> String {
    if text.starts_with(BILLING_LINE)
        && let Some((before, stamped)) = text.split_once("cch=")
        && let Some(after) = stamped.get(5..).and_then(|rest| rest.strip_prefix(';'))
    {
        return format!("{before}cch=fffff;{after}");
    }
    text.to_owned()
}

/// SGLang's clients send `[]` or `[null]` for no media.
fn holds_nothing(value: Value<'_>) -> bool {
    value.is_array() && value.elements().all(Value::is_null)
}

fn without_cache_marker(object: Value<'_>) -> impl Iterator<Item = (Value<'_>, Value<'_>)> {
    object.members().filter(|(key, _)| *key.spelling() != *CACHE_MARKER)
}

fn write_list<T>(
    [open, close]: [u8; 2],
    items: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    write: impl Fn(T, &mut Vec<u8>),
) {
    out.push(open);
    for (index, item) in items.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(item, out);
    }
    out.push(close);
}

/// A hash of a value that does not depend on escapes, white space or the order of keys.
fn digest(value: Value<'_>, seed: u64, depth: usize) -> u64 {
    if value.is_string() {
        xxh3_64_with_seed(&value.spelling(), seed)
    } else if depth > 0 && value.is_object() {
        without_cache_marker(value)
            .map(|(key, value)| digest(value, digest(key, seed, 0), depth - 1))
            .fold(seed, u64::wrapping_add)
    } else if depth > 0 && value.is_array() {
        value.elements().fold(seed, |seed, element| digest(element, seed, depth - 1))
    } else {
        let mut compact = Vec::new();
        value.write_compact(&mut compact);
        xxh3_64_with_seed(&compact, !seed)
    }
}
