//! HTTP plumbing that both ports and the sources share: listening, reaching workers, TLS, keys and errors.

mod activity;
mod body;
mod client;
mod connection_limit;
mod error;
mod failure;
mod handshake;
mod http2;
mod keys;
mod listener;
mod occasional;
mod pool;
mod sealed;
mod sockets;
mod stream;
mod timeout;
pub mod tls;
mod upstream;

pub use body::{ReadError, cut_short, discard, read_answer, read_limited, read_up_to};
pub use client::{Answer, Command, EngineClient};
pub use error::{ApiError, ErrorReply};
pub use failure::Failure;
pub use http2::Peer;
pub use keys::{Keys, WorkerKeys, bearer, digest, offered_digests, remove_offered_keys};
pub use listener::{ListenSettings, Listener, raise_open_file_limit};
pub use occasional::Occasional;
pub use sealed::Sealed;
pub use sockets::{Sockets, resolve};
pub use timeout::within;
pub use upstream::{ReplyBody, Upstream, UpstreamSettings};
