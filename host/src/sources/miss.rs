//! Asking an engine for a page that it may not have.

use std::time::Duration;

use http::StatusCode;
use pointsman_core::fleet::Worker;
use pointsman_protocol::engines::Page;

use crate::net::{Answer, EngineClient, Failure};

/// Why a route gave nothing.
pub enum Miss {
    /// The engine does not have it, and asking again will not help.
    Absent,
    Failed(String),
}

impl Miss {
    /// The body of a good answer.
    pub fn check(route: &str, answer: Result<Answer, Failure>) -> Result<Vec<u8>, Self> {
        let Answer { status, body, .. } = answer.map_err(|failure| Self::Failed(format!("{route}: {failure}")))?;
        let is_transient = matches!(status.as_u16(), 408 | 429 | 500..) && status != StatusCode::NOT_IMPLEMENTED;
        if status.is_success() {
            Ok(body)
        } else if is_transient {
            Err(Self::Failed(format!("{route} answered {status}")))
        } else {
            Err(Self::Absent)
        }
    }
}

/// What the first of these pages that the engine has says.
pub async fn read_first<T>(
    client: &EngineClient,
    worker: &Worker,
    pages: &[Page<T>],
    timeout: Duration,
) -> Result<T, Miss> {
    for Page { route, read } in pages {
        match Miss::check(route, client.get(worker, route, timeout, false).await).map(|body| read(&body)) {
            Ok(Some(found)) => return Ok(found),
            Ok(None) | Err(Miss::Absent) => {}
            Err(failed) => return Err(failed),
        }
    }
    Err(Miss::Absent)
}
