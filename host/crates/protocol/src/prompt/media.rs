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

    /// Finds a kind by its name in the WIT.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "image" => Some(Self::Picture),
            "audio" => Some(Self::Sound),
            "video" => Some(Self::Video),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Media {
    pub kind: MediaKind,
    /// Where the item ends in the bytes that the prompt's text is hashed from. Media beside the prompt are at 0.
    pub end: u32,
}
