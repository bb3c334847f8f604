//! Reads a reply whole, to take out what is not for the client: an engine's secrets, or the prefix of a session's name.

use std::task::Poll;

use futures_util::stream;
use http::header;
use pointsman_protocol::secrets::redact;
use tokio::time::timeout;

use super::leg::Reply;
use super::opening::non_empty;
use super::state::Proxy;
use crate::net::{ApiError, read_limited};
use crate::pipeline::Job;

/// Far above the server info of an engine with a thousand ranks.
const MAX_BYTES: usize = 16 << 20;

/// A reply that cannot be checked is not passed on.
pub async fn apply(proxy: &Proxy, job: &Job, mut reply: Reply) -> Result<Reply, ApiError> {
    let kind = reply.head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let is_media = ["image/", "audio/", "video/"].iter().any(|media| kind.starts_with(media));
    if is_media || reply.is_event_stream() {
        return Ok(reply);
    }
    let unchecked = |cause: &dyn std::fmt::Display| {
        let message = format!("the worker's answer cannot be checked for secrets: {cause}");
        ApiError::bad_gateway("worker_failed", message)
    };
    if reply.is_compressed() {
        return Err(unchecked(&"it is compressed, though that was not asked for"));
    }
    let mut first = reply.first.take().map(Ok);
    let body = &mut reply.body;
    let chunks = stream::poll_fn(|cx| match first.take() {
        Some(chunk) => Poll::Ready(Some(chunk)),
        None => body.poll_chunk(cx),
    });
    let read = timeout(proxy.settings.first_byte_timeout, read_limited(chunks, MAX_BYTES)).await;
    let whole = read.map_err(|cause| unchecked(&cause))?.map_err(|cause| unchecked(&cause))?;

    let redacted = match job.session_prefix.as_str() {
        "" => redact(&whole, proxy.settings.worker_keys.secrets(&reply.target.worker)),
        prefix => Some(String::from_utf8_lossy(&whole).replacen(prefix, "", 1).into_bytes()),
    };
    if let Some(redacted) = &redacted {
        reply.head.headers.insert(header::CONTENT_LENGTH, redacted.len().into());
        reply.head.headers.remove(header::TRANSFER_ENCODING);
        reply.head.headers.remove(header::ETAG);
    }
    reply.first = non_empty(redacted.unwrap_or(whole).into());
    Ok(reply)
}
