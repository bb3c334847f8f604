//! What the gateway listens to: its workers, the cluster, other replicas, and policies that may change.

pub mod discovery;
pub mod gauges;
pub mod kv_events;
mod probes;
mod registry;
mod replicas;
mod watch;

pub use probes::{ProbeSettings, Probes};
pub use registry::{Artifact, Registry};
pub use replicas::share_state;
pub use watch::FileWatch;
