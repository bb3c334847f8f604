//! Which sessions each worker has in its KV cache, and how soon sessions come back.
//!
//! A session here is one history: a run of requests, its turns, of which each extends the last. It is recognised by its
//! prompts, so a client need not name it, and one name can cover several. It is resident on its worker while a turn is
//! in flight, and after that for as long as sessions are usually away.

mod counters;
mod evictions;
mod footprint;
mod habits;
mod leaving;
mod returns;
mod session;
mod table;

pub use session::SessionView;
pub(crate) use table::{Owner, Residency};
