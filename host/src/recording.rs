//! Writes down what became of requests: in the access log, and as a trace for the simulator.

mod access_log;
mod file;
mod recorder;
mod summary;
mod writer;

pub use access_log::AccessLog;
pub use recorder::{RecordSettings, Recorder, Recording};
pub use summary::Summary;
