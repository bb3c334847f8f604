//! Records the traffic as a trace for the simulator: sizes and salted hashes, and no text.

mod cuts;
mod recorder;

pub use recorder::{Recorder, Recording};
