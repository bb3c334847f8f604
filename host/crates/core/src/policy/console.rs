//! Carries what a policy prints and logs into the gateway's log, at a bounded rate.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pointsman_protocol::text::clip;
use tracing::Level;

use super::fault::Fault;
use crate::types::{Throttle, Time};

const MAX_LINE_BYTES: usize = 2048;
const MAX_NAME_BYTES: usize = 64;

/// Shared by every instance of one deployed policy, so that a rebuild does not refill the allowance.
pub struct Console {
    policy: Arc<str>,
    lines: Mutex<Throttle>,
    /// Apart from `lines`, so that a chatty policy cannot hide its own traceback.
    faults: Mutex<Throttle>,
    hidden_header: OnceLock<String>,
    missing_label: OnceLock<String>,
}

impl Console {
    pub fn name(&self) -> &str {
        &self.policy
    }

    pub fn new(policy: Arc<str>) -> Arc<Self> {
        let throttle = |per_second, burst| Mutex::new(Throttle::new(per_second, burst));
        Arc::new(Self {
            policy,
            lines: throttle(20.0, 100.0),
            faults: throttle(1.0, 20.0),
            hidden_header: OnceLock::new(),
            missing_label: OnceLock::new(),
        })
    }

    /// The guest has asked for a header that may have been kept from it. The first is kept.
    pub fn note_hidden_header(&self, name: &str) {
        self.hidden_header.get_or_init(|| clip(name, MAX_NAME_BYTES).to_owned());
    }

    /// The guest has asked for a label that none of its candidates has. The first is kept.
    pub fn note_missing_label(&self, name: &str) {
        self.missing_label.get_or_init(|| clip(name, MAX_NAME_BYTES).to_owned());
    }

    pub(crate) fn missing_label(&self) -> Option<&str> {
        self.missing_label.get().map(String::as_str)
    }

    pub(crate) fn hidden_header(&self) -> Option<&str> {
        self.hidden_header.get().map(String::as_str)
    }

    pub fn line(&self, level: Level, request_id: Option<&str>, text: &str, now: Time) {
        if level > tracing::level_filters::LevelFilter::current() {
            return;
        }
        let Some(dropped) = self.lines.lock().admit(now) else { return };
        let policy = &*self.policy;
        let text = clip(text, MAX_LINE_BYTES);
        let lines_dropped = (dropped > 0).then_some(dropped);
        match level {
            Level::ERROR => tracing::error!(policy, request_id, text, lines_dropped, "policy output"),
            Level::WARN => tracing::warn!(policy, request_id, text, lines_dropped, "policy output"),
            Level::INFO => tracing::info!(policy, request_id, text, lines_dropped, "policy output"),
            _ => tracing::debug!(policy, request_id, text, lines_dropped, "policy output"),
        }
    }

    pub fn fault(&self, request_id: Option<&str>, fault: &Fault, now: Time) {
        let Some(dropped) = self.faults.lock().admit(now) else { return };
        tracing::warn!(
            policy = &*self.policy,
            request_id,
            kind = fault.kind.name(),
            cause = fault.message,
            output = (!fault.output.is_empty()).then_some(&*fault.output),
            faults_not_logged = (dropped > 0).then_some(dropped),
            "the policy faulted"
        );
    }
}
