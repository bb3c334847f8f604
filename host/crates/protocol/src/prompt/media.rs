//! The pictures, sounds and videos in a prompt, which take tokens and have no text.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MediaKind {
    /// Also a document, of which the model is shown pictures.
    Picture,
    Sound,
    Video,
}

impl MediaKind {
    pub const COUNT: usize = 3;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Media {
    pub kind: MediaKind,
    /// Where it ends in the bytes that the prompt's text is hashed from. Media beside the prompt are at 0.
    pub end: u32,
}
