//! The workers: where they are, what they serve and whether they can.

mod address;
mod aliases;
mod census;
mod engine;
mod gauges;
mod health;
mod marking;
mod marks;
mod members;
mod model;
mod names;
mod snapshot;
mod spec;
mod worker;

pub use address::{Address, BaseUrl, MAX_RANKS, Subset};
pub use aliases::{Alias, Aliases, MAX_ALIASES, MAX_TARGETS, Target};
pub use census::{Census, Conflict, FleetFull, MAX_WORKERS};
pub use engine::{Engine, EngineState, Pulse};
pub use gauges::{Gauge, Gauges, Reading};
pub use health::{Breaker, BreakerSettings, Health, Mishap, Thresholds};
pub use marks::{Confirmation, MarkId, Marks, Pause, WeightMark};
pub use members::{Fleet, MAX_KNOWN_MODELS};
pub use model::Model;
pub use names::{Detour, ServedModel};
pub use snapshot::{Candidates, FleetSnapshot, ModelError};
pub use spec::{Pool, Ranks, WorkerSpec};
pub use worker::Worker;
pub(crate) use worker::dialect_of;
