//! Traces of traffic, in Mooncake's format.

use std::path::Path;

use crate::policy::Request;
use crate::reply::Usage;

pub struct Recorder;

/// One request on its way into the trace.
pub struct Recording;

impl Recorder {
    pub fn create(_path: &Path) -> anyhow::Result<Self> {
        anyhow::bail!("recording is not built yet")
    }

    pub fn begin(&self, _request: &Request) -> Box<Recording> {
        Box::new(Recording)
    }

    pub fn flush(&self) {}
}

impl Recording {
    pub fn served(self: Box<Self>, _usage: Usage) {}
}
