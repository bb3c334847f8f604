//! Turns a request's text into the token ids that its engine will see.
//!
//! `chat` shapes the messages as the engine does, `template` renders them as transformers does, and `encoder` tokenizes
//! the result in `pieces`, most of which an earlier turn has left in the `cache`. All that runs on the `pool`.
//! Whatever goes wrong is a `Fallback`: it is counted, and the request is routed on its text.

mod as_chat;
mod cache;
mod chat;
mod dump;
mod encoder;
mod fallback;
mod files;
mod hub;
mod pieces;
mod pool;
mod python;
mod service;
mod tags;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tools;
mod values;

#[cfg(feature = "bench")]
pub use cache::Cache;
pub use hub::Hub;
pub use service::Tokenizers;
pub use tokenizer::Tokenizer;
