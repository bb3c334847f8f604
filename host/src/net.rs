//! HTTP plumbing that both ports and the feeds share: listening, reaching workers, TLS, keys and errors.

mod body;
mod client;
mod error;
mod failure;
mod keys;
mod listener;
mod pool;
mod stream;
pub mod tls;
mod upstream;

pub use body::{cut_short, discard, read_up_to};
pub use client::{Answer, EngineClient};
pub use error::ApiError;
pub use failure::Failure;
pub use keys::{Keys, bearer};
pub use listener::{ListenSettings, Listener, raise_open_file_limit};
pub use upstream::{ReplyBody, Upstream, UpstreamSettings};
