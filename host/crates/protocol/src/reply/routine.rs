//! An event whose parts are known without parsing it.

/// An event that is unfinished, has no error, and comes after the first token. The last four fields make up its chunk.
#[derive(Clone, Copy, Default)]
pub struct RoutineEvent<'a> {
    /// The text as it is written between the quotes.
    pub text: &'a [u8],
    pub before_counts: &'a [u8],
    /// The key, with the comma before it and the colon. This field and the next two are empty for an event without counts.
    pub counts_key: &'a [u8],
    pub counts: &'a [u8],
    pub after_counts: &'a [u8],
}
