//! A policy that has been compiled and checked.

use std::sync::Arc;

use pointsman_core::policy::{Kind, Source};
use wasmtime::Module;
use wasmtime::component::InstancePre;

use crate::limits::Limits;
use crate::sandbox::Sandbox;
use crate::ticker::Ticker;

/// Instances start from it in well under a millisecond, or a few for Python.
pub struct Compiled {
    pub sha256: String,
    pub kind: Kind,
    pub source: Source,
    pub ticker: Arc<Ticker>,
    pub pre: InstancePre<Sandbox>,
    /// The libraries are kept alive, so that another version of the rule finds them.
    pub _libraries: Vec<(String, Arc<Module>)>,
    pub limits: Limits,
    pub uses_wasi: bool,
    pub observes: bool,
}
