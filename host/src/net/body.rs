//! Request bodies that are small enough to need no budget, and those that are refused unread.

use std::time::Duration;

use axum::body::Body;
use http_body::Body as _;
use http_body_util::BodyExt;

use super::ApiError;

/// A refused body is read on for this long, since many clients cannot see a reply while they send.
const LINGER: Duration = Duration::from_secs(5);

/// Closing a connection with unread data resets it, which can take our reply with it.
pub fn discard(mut body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(tokio::time::timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}

/// None when the body is over `limit`.
pub async fn read_up_to(mut body: Body, limit: usize) -> Result<Option<Vec<u8>>, ApiError> {
    let mut whole = Vec::new();
    while whole.len() as u64 + body.size_hint().lower() <= limit as u64 {
        let Some(frame) = body.frame().await else { return Ok(Some(whole)) };
        whole.extend_from_slice(&frame.map_err(cut_short)?.into_data().unwrap_or_default());
    }
    discard(body);
    Ok(None)
}

pub fn cut_short(_: axum::Error) -> ApiError {
    ApiError::bad_request("incomplete_body", "the request body was cut short")
}
