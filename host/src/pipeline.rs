//! What happens to a request whichever front door it came through.
//!
//! A front door begins an [`Exchange`], which admits the request, turns it into a [`Job`] and places it. The door
//! moves the bytes itself, and shows the reply to a [`Follower`]. The job lasts for as long as the request could be sent again, and the
//! exchange until the reply's last byte.

mod aborts;
mod concurrency;
mod demand;
mod exchange;
mod follower;
mod intake;
mod job;
mod naming;
mod owner;
mod spans;
mod state;
mod stored;
mod tenant_names;

pub use aborts::Owners;
pub use concurrency::ConcurrencySettings;
pub use demand::base_name;
pub use exchange::Exchange;
pub use follower::{Follower, is_event_stream};
pub use job::{Job, Target, submits};
pub use naming::{model_error, renamed_form};
pub use owner::Owner;
pub use spans::Tracer;
pub use state::{AWAITS_POLICY, Pipeline, Settings};
pub use stored::{MAX_NEEDS, entries, new_entry};
