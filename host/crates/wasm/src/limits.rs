//! What one policy may use.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// CPU time for one call. JavaScript's collector takes 25 ms for a rule that keeps 100,000 objects.
    pub call_cpu: Duration,
    /// Linear memory of one instance. JavaScript settles at about 16 MiB, and at 90 if it was built without our template.
    pub memory_bytes: usize,
    /// Size of a component. One written in Python has about 18 MiB.
    pub component_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { call_cpu: Duration::from_millis(100), memory_bytes: 256 << 20, component_bytes: 64 << 20 }
    }
}
