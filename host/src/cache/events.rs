//! What the engines say that they have cached.
//!
//! A [`Batch`] of events goes to its rank's [`Mirror`], which turns the engine's opaque block hashes
//! into marks: our own hashes of the prefix that ends with each block. That needs no lock. The marks
//! then go into the fleet's one [`Holdings`], where prompts are looked up.

mod batch;
mod chain;
mod holdings;
mod mirror;
mod msgpack;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Event};
pub use chain::Prefix;
pub use holdings::Holdings;
pub use mirror::{Mirror, Steps, Update};
