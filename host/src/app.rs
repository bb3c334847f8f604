//! Start-up and shutdown. Every long-lived task and thread is started from here.

pub mod demo;
mod discovery;
mod gateway;
mod kv_events;
pub mod logging;
mod picker;
mod prepared;
mod replicas;
mod running;
pub mod settings;
mod state;
mod tokenizers;
mod traces;
mod upgrade;

pub use gateway::{Gateway, block_on, reload_at_hangup};
pub use prepared::Prepared;
