//! Finds engines in Kubernetes and in DNS.

mod cluster;
mod dns;
mod findings;
mod inference_pool;
mod pod;
mod pods;
mod selector;

pub use cluster::connect;
pub use dns::DnsName;
pub use findings::{Findings, Found};
pub use inference_pool::InferencePool;
pub use pod::Ports;
pub use pods::PodWatch;
pub use selector::{Selector, is_namespace};
