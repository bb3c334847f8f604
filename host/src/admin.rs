//! The admin port: metrics, explanations, and the routes that change the gateway.

mod broadcast;
mod budgets;
mod candidates;
mod dashboard;
mod decisions;
mod exposition;
mod filters;
mod guard;
mod listing;
mod openapi;
mod policies;
mod problem;
pub mod replies;
mod routes;
mod state;
mod timeline;
mod upload;
mod waiters;
mod workers;

pub use guard::Guard;
pub use routes::{public_routes, routes};
pub use state::Admin;
