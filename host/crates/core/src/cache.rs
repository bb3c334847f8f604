//! What the workers probably have in their KV caches.

mod accuracy;
pub mod events;
mod horizon;
mod index;
mod token_ratio;

pub use accuracy::Accuracy;
pub(crate) use accuracy::Divergence;
pub(crate) use horizon::Stamp;
pub(crate) use index::{Depths, Fork, Found, Insertion, PrefixIndex, Stamped};
pub(crate) use token_ratio::{PromptSize, TokenRatio};
