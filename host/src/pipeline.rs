//! What happens to a request whichever front door it came through.
//!
//! A front door begins an [`Exchange`], has it admitted, has the [`Pipeline`] prepare and place the request, and shows
//! the reply to a [`Follower`]. Moving the bytes is its own job.

mod admission;
mod exchange;
mod follower;
mod intake;
mod naming;
mod spans;
mod state;
mod stored;

pub use admission::AdmissionSettings;
pub use exchange::Exchange;
pub use follower::Follower;
pub use intake::Prepared;
pub use naming::model_error;
pub use spans::{Span, Tracer};
pub use state::{Pipeline, Settings};
pub use stored::{Owner, name_of, new_entry};
