//! Swapping policies, surviving bad ones, and the promises of the WIT. `guests/src/lib.rs` has the scripts.

mod compile_cache;
mod endurance;
mod faults;
mod files;
mod holding;
mod inputs;
mod limits;
mod observer;
mod recovery;
mod registry;
pub mod rig;
mod scopes;
mod stateless;
mod swap;
mod wasi;
