//! The KV cache events that engines publish over ZeroMQ.

mod batch;
mod endpoint;
mod msgpack;

pub use batch::{Batch, Event, Stored};
pub use endpoint::{Endpoint, EventSource};
