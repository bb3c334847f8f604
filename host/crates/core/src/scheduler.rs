//! Brings one scope's requests before its filters and its policy: held ones first, then new ones.
//!
//! A [`RouteRequest`] goes in, and a [`Placement`] comes out: a [`Reservation`] on a worker, or a [`Refusal`].

mod commit;
mod context;
mod counting;
mod decide;
mod filtering;
mod holding;
mod inbox;
mod placement;
mod queue;
mod reservation;
mod rounds;

pub(crate) use context::Context;
pub(crate) use inbox::{Cell, Waiting};
pub use placement::{Move, Placed, Placement, Refusal, RouteRequest, Update, Waited};
pub use reservation::Reservation;
pub use rounds::{Notify, PendingRequest, Scheduler, Submitted, Tick};
