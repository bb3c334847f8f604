//! The public port: takes a client's request, has the pipeline place it, sends it on and relays the reply.
//!
//! `inbound` checks and reads a request. `dispatch` tries workers until one answers, each `attempt` being a `leg`, or
//! two in `disaggregated` serving. From its first byte on, the reply belongs to `relay`. Around those
//! two, `stream` keeps a streamed reply alive and mends it. Behind Envoy, `delegated` takes the place of `dispatch` and `relay`.

mod access;
mod additions;
mod alarm;
mod attempt;
mod body;
mod commands;
mod cors;
mod delegated;
mod disaggregated;
mod dispatch;
mod failures;
mod headers;
mod inbound;
mod keepers;
mod leg;
mod models;
mod opening;
mod patience;
mod payload;
mod redaction;
mod refusal;
mod relay;
mod routes;
mod state;
mod stream;
mod stream_lookup;
mod vigil;
pub mod websocket;

pub use access::Access;
pub use cors::Cors;
pub use delegated::Delegated;
pub use inbound::Sender;
pub use routes::{Service, service};
pub use state::{Proxy, Settings};
