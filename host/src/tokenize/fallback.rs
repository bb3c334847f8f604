//! Why a prompt has no tokens. No message holds any of the prompt, since each may be logged.

use minijinja::ErrorKind;

/// The limit on a body, and on the text that a template makes of it. About two million tokens.
pub const MAX_PROMPT_BYTES: usize = 8 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fallback {
    #[error("no tokenizer is given for the model")]
    NoTokenizer,
    #[error("the tokens of images, audio and video are known only to the engine")]
    Media,
    #[error("the prompt is over a limit on size or depth")]
    TooLarge,
    #[error("the request has {0}")]
    Request(&'static str),
    #[error("the model has no usable chat template; give one with --chat-template")]
    NoTemplate,
    /// Without the template's own message, which may quote the prompt.
    #[error("the chat template failed on its line {line}: {kind}")]
    Template { kind: ErrorKind, line: usize },
    #[error("the tokenizer failed")]
    Tokenizer,
    #[error("the tokenizing threads are busy")]
    Busy,
}

impl Fallback {
    /// The label in metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoTokenizer => "no_tokenizer",
            Self::Media => "media",
            Self::TooLarge => "too_large",
            Self::Request(_) => "request",
            Self::NoTemplate | Self::Template { .. } => "template",
            Self::Tokenizer => "tokenizer",
            Self::Busy => "busy",
        }
    }
}
