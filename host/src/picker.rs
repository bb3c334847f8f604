//! The endpoint picker's port: Envoy's `ext_proc` and gRPC health.
//!
//! It only translates. Each call becomes a request to the public port's own service, which checks, reads and places it as
//! any other. Envoy then moves the bytes, and shows the reply here on its way back.

mod call;
mod messages;
mod routes;
mod translate;
mod trust;

pub use call::Picker;
pub use routes::{Health, serve};
pub use trust::Trust;
