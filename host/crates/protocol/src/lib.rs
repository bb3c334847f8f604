//! Turns bytes into facts: requests, replies, KV events and gauge pages, as each engine spells them.
//!
//! Nothing here does I/O or keeps state between requests. This crate is internal to Pointsman and has no stable API.

pub mod caller;
pub mod continuation;
pub mod editable;
pub mod engines;
pub mod gauges;
pub mod host;
pub mod kv_events;
pub mod paths;
mod percent;
pub mod prompt;
pub mod reply;
pub mod reserved;
pub mod salt;
pub mod secrets;
pub mod session;
pub mod stored;
pub mod text;
