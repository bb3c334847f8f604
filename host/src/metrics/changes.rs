//! When policies and filters were changed, for the dashboard's charts.

use std::collections::VecDeque;

use parking_lot::Mutex;
use pointsman_core::policy::{Kind, Scope};
use serde::Serialize;

const MAX_CHANGES: usize = 512;

#[derive(Clone, Serialize, utoipa::ToSchema)]
pub struct Change {
    unix_ms: i64,
    scope: String,
    /// `policy` or `filter`.
    kind: String,
    name: String,
    /// `start`, `push`, `reload`, `rollback`, `takeover`, `trial`, `promotion` or `removal`.
    cause: &'static str,
}

#[derive(Default)]
pub struct Changes(Mutex<VecDeque<Change>>);

impl Changes {
    pub(super) fn push(&self, scope: &Scope, kind: Kind, name: &str, cause: &'static str) {
        let mut all = self.0.lock();
        let unix_ms = jiff::Timestamp::now().as_millisecond();
        if all.len() == MAX_CHANGES {
            all.pop_front();
        }
        all.push_back(Change {
            unix_ms,
            scope: scope.to_string(),
            kind: kind.to_string(),
            name: name.to_owned(),
            cause,
        });
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Change> {
        self.0.lock().clone().into()
    }
}
