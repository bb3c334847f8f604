//! What the workers probably have in their KV caches, and where client sessions live.

mod accuracy;
pub mod events;
mod horizon;
mod index;
mod sessions;
mod token_ratio;

pub use accuracy::{Accuracy, Divergence};
pub use index::{Guess, PrefixIndex};
pub use sessions::{SessionKey, Sessions};
pub use token_ratio::TokenRatio;
