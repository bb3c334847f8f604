//! Gives an error inside a reply the status that it would have had, if the engine had not sent 200 already.

use memchr::memmem;

/// What engines say of a prompt that their context cannot hold: vLLM and SGLang, vLLM again, and llama.cpp.
const TOO_LONG: [&[u8]; 4] = [b"context length", b"maximum model length", b"longer than the", b"context size"];

/// What a reply has said of its error so far.
#[derive(Default)]
pub struct Error {
    pub is_present: bool,
    code: Option<u16>,
    by_name: Option<u16>,
}

impl Error {
    /// Reads a number that may be an HTTP status.
    pub fn read_code(&mut self, digits: &[u8]) {
        let code = str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
        self.code = code.filter(|code| (400..600).contains(code)).or(self.code);
    }

    /// Reads one of OpenAI's or Anthropic's names for a kind of error.
    pub fn read_name(&mut self, name: &[u8]) {
        let status = match name {
            b"invalid_request_error" | b"invalid_prompt" | b"context_length_exceeded" | b"BadRequestError" => 400,
            b"authentication_error" => 401,
            b"permission_error" => 403,
            b"not_found_error" => 404,
            b"request_timeout_error" => 408,
            b"request_too_large" => 413,
            b"rate_limit_error" | b"rate_limit_exceeded" => 429,
            b"overloaded_error" | b"server_is_overloaded" => 503,
            _ => return self.read_code(name),
        };
        self.by_name = Some(status);
    }

    pub fn has_code(&self) -> bool {
        self.code.is_some()
    }

    /// An error that does not say whose fault it is counts as the engine's.
    pub fn status(&self) -> Option<u16> {
        self.is_present.then(|| self.code.or(self.by_name).unwrap_or(500))
    }
}

/// Whether the start of an engine's refusal says that the request is longer than its context.
pub fn says_too_long(refusal: &[u8]) -> bool {
    TOO_LONG.iter().any(|words| memmem::find(refusal, words).is_some())
}
