//! The lasting troubles of the gateway's own parts, each as a sentence for the dashboard.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use pointsman_protocol::text::first_line;
use prometheus::IntGauge;

const MAX_CAUSE_BYTES: usize = 300;

#[derive(Default)]
pub struct Warnings {
    of_gauges: Mutex<Vec<(IntGauge, String)>>,
    refusals: Mutex<Vec<Weak<str>>>,
}

/// The dashboard shows a refusal until its notice is dropped.
pub struct RefusalNotice {
    _text: Arc<str>,
}

impl Warnings {
    /// While the gauge is 0, that sentence is shown.
    pub fn show_unless(&self, gauge: &IntGauge, warning: String) {
        self.of_gauges.lock().push((gauge.clone(), warning));
    }

    /// For a change to something that the gateway follows, such as "the config file".
    pub fn refused(&self, what: &str, cause: &anyhow::Error) -> RefusalNotice {
        let cause = format!("{cause:#}");
        let cause = first_line(&cause, MAX_CAUSE_BYTES);
        let text: Arc<str> = format!("The last change to {what} is refused, so nothing has changed: {cause}").into();
        let mut refusals = self.refusals.lock();
        refusals.retain(|text| text.strong_count() > 0);
        refusals.push(Arc::downgrade(&text));
        RefusalNotice { _text: text }
    }

    pub fn all(&self) -> Vec<String> {
        let mut all: Vec<_> =
            self.refusals.lock().iter().filter_map(Weak::upgrade).map(|text| text.to_string()).collect();
        all.extend(self.of_gauges.lock().iter().filter(|(gauge, _)| gauge.get() == 0).map(|(_, text)| text.clone()));
        all
    }
}
