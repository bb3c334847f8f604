//! Units and small tools that everything else builds on.

mod budget;
mod histogram;
mod interval;
mod occupancy;
mod rule_name;
mod signal;
mod slots;
mod throttle;
mod time;
mod tokens;

pub use budget::{Budget, Share};
pub use histogram::Histogram;
pub use interval::interval;
pub use occupancy::Occupancy;
pub use rule_name::{Kind, RuleName};
pub use signal::Signal;
pub use slots::{BySlot, Position, Slot};
pub use throttle::Throttle;
pub use time::{Clock, Millis, Time};
pub use tokens::Tokens;
