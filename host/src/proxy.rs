//! The public port: takes a client's request, has the pipeline place it, sends it on and relays the reply.
//!
//! `inbound` checks and reads a request. `dispatch` tries workers until one answers. Each `attempt` is one `leg`, or
//! two in `disaggregated` serving, and `serving` chooses which. From its first byte on, the reply belongs to `relay`.
//! For a streamed reply, `stream` wraps `dispatch` and `relay`, to send keep-alives and to mend breaks. Behind Envoy,
//! `delegated` takes the place of both.

mod access;
mod additions;
mod attempt;
mod body;
mod commands;
mod cors;
mod delegated;
mod disaggregated;
mod dispatch;
mod failures;
mod first_token_timeout;
mod headers;
mod inbound;
mod keepers;
mod lazy_timer;
mod leg;
mod models;
mod opening;
mod payload;
mod redaction;
mod refusal;
mod relay;
mod routes;
mod serving;
mod state;
mod stream;
mod stream_lookup;
mod watchdog;
pub mod websocket;

pub use access::Access;
pub use cors::Cors;
pub use delegated::Delegated;
pub use inbound::Sender;
pub use routes::{Service, service};
pub use state::{Proxy, Settings};
