//! Records the traffic as a trace for the simulator.

mod file;
mod recorder;

pub use recorder::{RecordSettings, Recorder, Recording};
