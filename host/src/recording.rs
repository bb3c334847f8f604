//! Writes down what became of requests: in the access log, as a trace for the simulator, and in memory if they went wrong.

mod access_log;
mod file;
mod recorder;
mod summary;
mod unserved;
mod writer;

use std::path::Path;

use anyhow::{Context, ensure};

use crate::config::about::about;
pub use access_log::AccessLog;
pub use recorder::{RecordSettings, Recorder, Recording};
pub use summary::{Fault, Summary};
pub use unserved::{Cause, MAX_NAMED, Tally, Unserved, UnservedKind, UnservedRequest};

pub fn check_paths(access_log: Option<&Path>, trace: Option<&Path>) -> anyhow::Result<()> {
    for (flag, path, format) in
        [("--access-log", access_log, access_log::FORMAT), ("--record-trace", trace, recorder::FORMAT)]
    {
        if let Some(path) = path {
            file::check_path(path, format).with_context(|| about(flag).says(path.display()))?;
        }
    }
    let [access_log, trace] = [access_log, trace].map(|path| std::path::absolute(path?).ok());
    ensure!(
        access_log.is_none() || access_log != trace,
        about("--access-log").says("is the file of --record-trace too")
    );
    Ok(())
}
