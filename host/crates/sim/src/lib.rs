//! The simulator: the gateway's own router and a real policy, in virtual time, over modelled engines.
//!
//! Nothing here reads the wall clock or draws an unseeded number, so one seed gives one result.
//!
//! This crate is internal to Pointsman and has no stable API.

pub mod check;
mod client;
mod driver;
mod engine;
pub mod flood;
mod html;
mod plot;
mod report;
mod run;
mod tally;
pub mod trace;
mod workload;

pub use engine::EngineModel;
pub use html::html;
pub use report::{PolicyResult, Report, Setup, Traffic};
pub use run::run;
pub use tally::limit;
pub use workload::Workload;
