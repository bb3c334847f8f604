//! What the engines say that they have cached.
//!
//! A batch of events goes to its rank's [`Mirror`], which turns the engine's opaque block hashes into marks: our own
//! hashes of the prefix that ends with each block. That needs no lock. The marks then go into the fleet's one
//! [`Holdings`], where a prompt is looked up before its decision begins.

mod chain;
mod evidence;
mod holdings;
mod matching;
mod mirror;
#[cfg(test)]
mod tests;
mod view;

pub use chain::Prefix;
pub use evidence::Mismatch;
pub use holdings::Holdings;
pub(crate) use matching::{EventIndex, EventMatch};
pub use mirror::{Mirror, Update};
pub(crate) use view::EventView;
pub use view::{CacheSource, Review};
