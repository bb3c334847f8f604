//! What the gateway listens to: its workers' health and models, and files that may change.

pub mod discovery;
pub mod gauges;
pub mod kv_events;
mod probes;
mod watch;

pub use probes::{ProbeSettings, Probes};
pub use watch::FileWatch;
