//! Finds the output in one event of any stream that can be continued.

use crate::prompt::{Route, Value};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    /// The event has text or tokens, or nothing but a role or counts.
    #[default]
    Plain,
    /// The output is complete.
    Finish,
    Abort,
    Error {
        /// The fault is the engine's, so another engine might succeed.
        is_engines: bool,
    },
    Reasoning,
    /// A tool call, or anything else that no request can take up.
    Other,
}

#[derive(Default)]
pub struct Event<'a> {
    pub kind: Kind,
    /// A JSON string.
    pub text: Option<Value<'a>>,
    pub ids: Option<Value<'a>>,
    pub prompt_ids: Option<Value<'a>>,
    /// The object that has the token counts.
    pub counts: Option<Value<'a>>,
    /// The tokens of all the output so far.
    pub output: Option<u64>,
    /// The tokens of the prompt.
    pub prompt: Option<u64>,
    /// The event has `choices`, as OpenAI's events do.
    pub has_choices: bool,
    pub has_role: bool,
}

#[derive(Default)]
pub struct TokenCounts {
    pub prompt: Option<u64>,
    pub output: Option<u64>,
}

impl TokenCounts {
    /// Reads a `usage`, `meta_info` or `timings` object. llama.cpp's `timings` count a prompt in two parts.
    pub fn read(object: Value<'_>) -> Self {
        let mut counts = Self::default();
        for (key, value) in object.members() {
            match key.inside().unwrap_or_default() {
                b"completion_tokens" | b"predicted_n" => counts.output = value.integer(),
                b"prompt_tokens" | b"prompt_n" | b"cache_n" => {
                    if let Some(part) = value.integer() {
                        counts.prompt = Some(part.saturating_add(counts.prompt.unwrap_or(0)));
                    }
                }
                _ => {}
            }
        }
        counts
    }
}

/// Without a status, the engine has failed in its own way.
fn failure(status: Option<Value<'_>>) -> Kind {
    Kind::Error { is_engines: status.and_then(Value::integer).is_none_or(|status| status >= 500) }
}

impl<'a> Event<'a> {
    pub fn read(route: Route, root: Value<'a>) -> Self {
        let mut event = Self::default();
        let mut is_known = false;
        for (key, value) in root.members().filter(|(_, value)| !value.is_null()) {
            match key.inside().unwrap_or_default() {
                b"error" => return Self { kind: failure(value.get("code")), ..Self::default() },
                b"choices" => {
                    event.has_choices = true;
                    for choice in value.elements() {
                        event.read_choice(choice);
                    }
                }
                b"usage" | b"timings" => event.read_counts(value),
                b"nvext" => event.ids = value.get("completion_token_ids"),
                b"prompt_token_ids" => event.prompt_ids = Some(value),
                // SGLang's `/generate`.
                b"meta_info" if route == Route::Generate => {
                    is_known = true;
                    event.read_counts(value);
                    event.read_reason(value.get("finish_reason"));
                }
                b"text" | b"content" => event.text = Some(value),
                b"output_ids" | b"tokens" => event.ids = Some(value),
                // llama.cpp's `/completion`.
                b"stop" if route == Route::Completions => {
                    is_known = true;
                    if value.is_true() && event.kind == Kind::Plain {
                        event.kind = Kind::Finish;
                    }
                }
                b"tokens_predicted" => event.output = value.integer(),
                b"tokens_evaluated" => event.prompt = value.integer(),
                _ => {}
            }
        }
        if !(is_known || event.has_choices) || event.text.is_some_and(|text| !text.is_string()) {
            event.kind = Kind::Other;
        }
        event
    }

    fn read_counts(&mut self, counts: Value<'a>) {
        let TokenCounts { prompt, output } = TokenCounts::read(counts);
        self.counts = Some(counts);
        self.prompt = self.prompt.or(prompt);
        self.output = self.output.or(output);
    }

    fn read_reason(&mut self, reason: Option<Value<'a>>) {
        let Some(reason) = reason.filter(|reason| !reason.is_null()) else { return };
        let name = reason.get("type").unwrap_or(reason);
        self.kind = match reason.get("status_code").filter(|status| !status.is_null()) {
            Some(status) => failure(Some(status)),
            None if name.is("error") => failure(None),
            None if name.is("abort") => Kind::Abort,
            None if self.kind == Kind::Plain => Kind::Finish,
            None => self.kind,
        };
    }

    fn read_choice(&mut self, choice: Value<'a>) {
        for (key, value) in choice.members().filter(|(_, value)| !value.is_null()) {
            match key.inside().unwrap_or_default() {
                b"index" if value.raw() != b"0" => self.kind = Kind::Other,
                b"text" => self.text = Some(value),
                b"token_ids" => self.ids = Some(value),
                b"prompt_token_ids" => self.prompt_ids = Some(value),
                b"finish_reason" => self.read_reason(Some(value)),
                b"delta" => self.read_delta(value),
                _ => {}
            }
        }
    }

    fn read_delta(&mut self, delta: Value<'a>) {
        for (key, value) in delta.members().filter(|(_, value)| !matches!(value.raw(), b"null" | b"\"\"" | b"[]")) {
            match key.inside().unwrap_or_default() {
                b"content" => self.text = Some(value),
                b"role" => self.has_role = true,
                b"reasoning" | b"reasoning_content" => self.kind = Kind::Reasoning,
                _ => self.kind = Kind::Other,
            }
        }
    }

    /// The text as it is written between the quotes.
    pub fn raw_text(&self) -> &'a [u8] {
        self.text.and_then(Value::inside).unwrap_or_default()
    }

    pub fn id_count(&self) -> u64 {
        self.ids.map_or(0, |ids| ids.elements().count() as u64)
    }
}
