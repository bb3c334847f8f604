//! An event whose parts are known without parsing it.

/// It is unfinished, has no error, and comes after the first token. Its last four parts make up its chunk.
#[derive(Clone, Copy, Default)]
pub struct RoutineEvent<'a> {
    /// As it is written between the quotes.
    pub text: &'a [u8],
    pub before_counts: &'a [u8],
    /// With the comma before it and the colon. It and the rest are empty for an event without counts.
    pub counts_key: &'a [u8],
    pub counts: &'a [u8],
    pub after_counts: &'a [u8],
}
