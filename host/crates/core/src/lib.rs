//! Decides where requests go.
//!
//! The caller drives the core: it submits a request to the [`Router`](router::Router), reports on the
//! [`Reservation`](scheduler::Reservation) that it gets, and calls `tick` when that is due. Nothing here starts a
//! thread or does I/O, and time and chance are given from outside. So the gateway, the simulator and `policy check`
//! all run this same code.
//!
//! This crate is internal to Pointsman and has no stable API.

// Each module imports only those above it.
pub mod types;

pub mod counters;

pub mod fleet;

pub mod request;

pub mod cache;

pub mod sessions;

pub mod cluster;

pub mod policy;

pub mod routing;

pub mod scheduler;

pub mod router;

#[cfg(test)]
mod tests;
