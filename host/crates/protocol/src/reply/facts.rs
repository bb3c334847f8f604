//! Knows where each API's replies keep their tokens, their counts and their end.

use super::error::Error;
use super::usage::{Counts, Usage};

/// The objects of a reply that are worth reading.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Place {
    /// A reply or an event.
    #[default]
    Top,
    /// The message or response that an event wraps.
    Wrapped,
    Usage,
    PromptDetails,
    Timings,
    Error,
    /// Why SGLang's native API has stopped. The object has a status if the engine gave the request up.
    FinishReason,
    Choice,
    /// What an event adds to the output.
    Delta,
    /// A list in which any number is a generated token.
    TokenIds,
}

#[derive(Default)]
pub struct Facts {
    awaits_token: bool,
    /// Output is looked for after the first token too.
    watches_every_token: bool,
    /// The event being read has output.
    has_output: bool,
    token_events: u32,
    /// The event being read is the stream's last.
    ending: bool,
    done: bool,
    /// The error in the event being read.
    error: Error,
    /// The status of the first event that was an error.
    failed: Option<u16>,
    /// The event being read has a key of an API that we know.
    familiar: bool,
    counts: Counts,
    /// The sum over the finished replies of a batch.
    earlier: Usage,
}

impl Facts {
    pub fn new(awaits_token: bool) -> Facts {
        Facts { awaits_token, ..Facts::default() }
    }

    pub fn watching_every_token(self, watches_every_token: bool) -> Facts {
        Facts { watches_every_token: watches_every_token && self.awaits_token, ..self }
    }

    pub fn token_events(&self) -> u32 {
        self.token_events
    }

    fn output(&mut self) {
        self.has_output = self.awaits_token || self.watches_every_token;
        self.awaits_token = false;
    }

    pub fn awaits_token(&self) -> bool {
        self.awaits_token
    }

    pub fn done(&self) -> bool {
        self.done
    }

    pub fn usage(&self) -> Usage {
        self.earlier.plus(self.counts.usage())
    }

    pub fn error(&self) -> Option<u16> {
        self.failed
    }

    pub fn prefill_ms(&self) -> Option<f64> {
        self.counts.prefill_ms.get()
    }

    fn fail(&mut self) {
        self.ending = true;
        self.error.is_present = true;
    }

    fn notice(&mut self, place: Place, key: &[u8]) {
        const KNOWN: [&[u8]; 8] =
            [b"choices", b"type", b"usage", b"meta_info", b"text", b"content", b"delta", b"error"];
        self.familiar |= self.awaits_token && place == Place::Top && KNOWN.contains(&key);
    }

    /// The place of the object or array at `key`; none to skip it.
    pub fn enter(&mut self, outer: Place, key: &[u8]) -> Option<Place> {
        self.notice(outer, key);
        match (outer, key) {
            (Place::Top, b"usage" | b"meta_info") | (Place::Wrapped, b"usage") => Some(Place::Usage),
            (Place::Top, b"message" | b"response") => Some(Place::Wrapped),
            (Place::Top, b"timings") => Some(Place::Timings),
            (Place::Usage, b"prompt_tokens_details" | b"input_tokens_details") => Some(Place::PromptDetails),
            (Place::Usage, b"finish_reason") => Some(Place::FinishReason),
            (Place::Top | Place::Wrapped, b"error") => {
                self.fail();
                Some(Place::Error)
            }
            _ if !self.awaits_token && !self.watches_every_token => None,
            (Place::Top, b"choices") => Some(Place::Choice),
            (Place::Top, b"delta" | b"content_block" | b"item")
            | (Place::Choice, b"delta")
            | (Place::Delta, b"tool_calls" | b"function" | b"function_call" | b"audio") => Some(Place::Delta),
            (Place::Top, b"output_ids") | (Place::Choice, b"token_ids") => Some(Place::TokenIds),
            _ => None,
        }
    }

    /// Takes a string, or its start if it is long.
    pub fn string(&mut self, place: Place, key: &[u8], value: &[u8]) {
        self.notice(place, key);
        match (place, key, value) {
            (_, _, b"") => {}
            (Place::Top, b"error", _) | (Place::Top, b"type" | b"object", b"error" | b"response.failed") => self.fail(),
            (Place::Error, b"type" | b"code", _) | (Place::Top, b"code", _) => self.error.read_name(value),
            (Place::Top, b"type", b"message_stop" | b"response.completed" | b"response.incomplete") => {
                self.ending = true
            }
            // A model may stop with its first token, which then has no text.
            (Place::Choice, b"finish_reason", b"stop" | b"length") | (Place::Delta, b"stop_reason", _) => {
                self.awaits_token = false;
            }
            (Place::Top, b"delta" | b"text" | b"content", _)
            | (Place::Choice, b"text", _)
            | (
                Place::Delta,
                b"content" | b"text" | b"refusal" | b"reasoning" | b"reasoning_content" | b"thinking" | b"name"
                | b"arguments" | b"partial_json" | b"data",
                _,
            ) => self.output(),
            _ => {}
        }
    }

    /// Takes a number or a word without quotes.
    pub fn bare(&mut self, place: Place, key: &[u8], value: &[u8]) {
        let counts = &mut self.counts;
        let count = match (place, key) {
            (Place::Usage, b"prompt_tokens") => &mut counts.prompt,
            (Place::Usage, b"input_tokens") => &mut counts.input,
            (Place::Usage, b"total_tokens") => &mut counts.total,
            (Place::Usage, b"completion_tokens" | b"output_tokens") => &mut counts.completion,
            (Place::Usage | Place::PromptDetails, b"cached_tokens") => &mut counts.cached,
            (Place::Usage, b"cache_read_input_tokens") => &mut counts.cache_read,
            (Place::Usage, b"cache_creation_input_tokens") => &mut counts.cache_creation,
            (Place::Timings, b"cache_n") => &mut counts.timed_cached,
            (Place::Timings, b"prompt_n") => &mut counts.timed_prefill,
            (Place::Timings, b"prompt_ms") => &mut counts.prefill_ms,
            (Place::Timings, b"predicted_n") => &mut counts.timed_completion,
            (Place::Error | Place::Top, b"code") => return self.error.read_code(value),
            (Place::FinishReason, b"status_code") => {
                self.error.read_code(value);
                self.error.is_present |= self.error.has_code();
                return;
            }
            (Place::TokenIds, _) => return self.output(),
            // `[DONE]` reads as an array with one word in it.
            (Place::Top, b"") => {
                self.done |= value == b"DONE";
                return;
            }
            // llama.cpp's native stream.
            (Place::Top, b"stop") => {
                self.ending |= value == b"true";
                return;
            }
            _ => return,
        };
        count.update(value);
    }

    /// The end of an event, of a reply, or of one reply in the array that SGLang answers a batch with.
    pub fn close_top(&mut self, in_array: bool) {
        self.done |= self.ending;
        if std::mem::take(&mut self.has_output) {
            self.token_events = self.token_events.saturating_add(1);
        }
        let error = std::mem::take(&mut self.error);
        self.failed = self.failed.or(error.status());
        // What an unknown API streams is most likely its output.
        self.awaits_token &= std::mem::take(&mut self.familiar);
        if in_array {
            self.earlier = self.usage();
            self.counts = Counts::default();
        }
    }
}
