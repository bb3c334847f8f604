//! The simulator: the gateway's own router and a real policy, in virtual time, over modelled engines.
//!
//! Nothing here reads the wall clock or draws an unseeded number, so one seed gives one result.

mod client;
mod engine;
mod html;
mod plot;
mod report;
mod run;
mod tally;
mod workload;

pub use engine::EngineModel;
pub use html::html;
pub use report::{Report, Traffic};
pub use run::{Setup, run};
pub use tally::limit;
pub use workload::Workload;
