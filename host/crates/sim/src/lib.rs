//! The simulator: the gateway's own router and a real policy, in virtual time, over modelled engines.
//!
//! Nothing here reads the wall clock or draws an unseeded number, so one seed gives one result.
//!
//! This crate is internal to Pointsman and has no stable API.

mod absences;
pub mod arrivals;
pub mod check;
pub mod client;
pub mod compare;
pub mod driver;
pub mod engine;
pub mod figures;
pub mod fit;
mod memory;
mod ranking;
pub mod report;
pub mod run;
mod schedule;
mod search;
mod setup;
pub mod sizing;
pub mod slo;
#[cfg(test)]
mod tests;
pub mod trace;
pub mod tune;
mod workload;

pub use engine::EngineModel;
pub use ranking::Objective;
pub use setup::{Routing, Setup, Worker};
pub use workload::Workload;
