//! Loads and runs routing policies. This is the only module that knows of wasmtime.
//!
//! A [`Runtime`] compiles bytes into a [`Program`], once for each digest. A program started with
//! settings is an [`Instance`], which is shown a [`View`] and answers with a [`Verdict`] or a
//! [`Fault`]. Nothing that a guest does can block, exhaust or crash the host.

pub mod builtins;
mod console;
mod contract;
mod disk_cache;
mod fault;
mod host;
mod inputs;
mod instance;
mod runtime;
mod sandbox;
mod source;
mod ticker;

pub use console::Console;
pub use contract::{LoadError, wit};
pub use fault::{Fault, FaultKind};
pub use inputs::{Annotation, End, Outcome, Rejection, Request, Verdict, View};
pub use instance::Instance;
pub use runtime::{Limits, Program, Runtime};
pub use source::Source;
