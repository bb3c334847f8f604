//! What the continuation of a broken stream must know of an engine.

#[derive(Clone, Copy)]
pub struct Habits {
    /// The limit on a completion that sets none.
    pub completion_limit: Option<u64>,
    pub output_ids: OutputIds,
    /// With stop strings, the engine holds back text whose tokens it has already counted and sent.
    pub text_lags_tokens: bool,
    /// The chat template may cut the white space from the end of the message that is continued.
    pub trims_messages: bool,
    /// The penalties that count the prompt's tokens too. Any other would start afresh.
    pub lasting_penalties: &'static [&'static str],
    /// Told to stop, the engine ends its streams just as if they had been aborted.
    pub aborts_at_exit: bool,
}

/// How a completion whose prompt is token ids can be continued.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputIds {
    /// By `return_token_ids`.
    InChoice,
    /// By `nvext.extra_fields`.
    InNvext,
    /// A prompt can mix ids and text.
    NotNeeded,
}
