//! Runs routing policies that are WebAssembly components. This is the only crate that knows of wasmtime.
//!
//! A [`Runtime`] compiles bytes into the core's `Program`, once for each digest.
//! Nothing that a guest does can block, exhaust or crash the host.
//!
//! This crate is internal to Pointsman and has no stable API.

mod answers;
pub mod builtins;
mod compiled;
mod compiler;
mod contract;
mod diagnosis;
mod disk_cache;
mod effects;
mod host;
mod instance;
mod libraries;
mod limits;
mod module_type;
mod runtime;
mod sandbox;
mod ticker;

pub use compiler::lower_priority;
pub use contract::{LoadError, wit};
pub use limits::Limits;
pub use runtime::Runtime;
