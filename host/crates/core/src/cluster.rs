//! The workers together with all that is known of them. Whatever watches the engines reports here, and every
//! policy decides on what it finds here.

pub mod accounting;
mod caches;
mod events;
mod exchange;
mod gauges;
mod health;
mod kv_events;
pub mod replicas;
mod report;
pub mod settings;
mod stalls;
mod state;
mod stored;
pub mod stored_table;

pub use exchange::Replicas;
pub use health::Symptom;
pub use kv_events::CacheFeed;
pub use report::{Report, WorkerReport};
pub(crate) use stalls::Wait;
pub use state::Cluster;
pub(crate) use state::HolderSignal;
