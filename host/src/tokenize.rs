//! Turns a request's text into the token ids that its engine will see.

#[derive(Default)]
pub struct Tokenizers;
