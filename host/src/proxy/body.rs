//! Reads a request's body into memory, within the size limit, the shared budget and a least speed.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::StatusCode;
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::Instant;

use super::payload::counted;
use super::state::Proxy;
use crate::net::{ApiError, cut_short, discard, within};

/// Each byte earns the sender this much more time, so a trickle cannot keep a request open: 1 KiB/s.
const TIME_PER_BYTE: Duration = Duration::from_millis(1);
/// Memory set aside on a `Content-Length` alone. A larger buffer grows as the bytes come.
const MAX_RESERVED_BYTES: usize = 16 << 20;

/// The bytes keep their share of the budget until the last clone of them is gone.
pub async fn read(proxy: &Proxy, account: Option<u64>, mut body: Body) -> Result<Bytes, ApiError> {
    let result = collect(proxy, account, &mut body).await;
    if result.as_ref().is_err_and(|error| error.status != StatusCode::REQUEST_TIMEOUT) {
        discard(body);
    }
    result
}

async fn collect(proxy: &Proxy, account: Option<u64>, body: &mut Body) -> Result<Bytes, ApiError> {
    let limit = proxy.settings.max_payload_bytes;
    let budget = &proxy.pipeline.buffered;
    let too_large = || {
        let message = format!(
            "the request body is over the limit of {limit} bytes set by --max-payload-size, or by a lower --max-buffered-bytes"
        );
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", message)
    };
    let no_room = || {
        ApiError::too_many(
            "buffers_full",
            "request bodies fill the memory that --max-buffered-bytes allows, in all or for this tenant",
        )
    };
    let too_slow = || ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", "the request body came too slowly");

    let declared =
        usize::try_from(body.size_hint().lower()).ok().filter(|&bytes| bytes <= limit).ok_or_else(too_large)?;
    if !budget.has_room(account, declared) {
        return Err(no_room());
    }

    let mut share = budget.empty_share(account);
    let mut whole = Vec::new();
    let mut deadline = Instant::now() + proxy.settings.client_timeout;
    while let Some(frame) = within(|| deadline - Instant::now(), body.frame()).await.ok_or_else(too_slow)? {
        let frame = frame.map_err(cut_short)?;
        let Ok(chunk) = frame.into_data() else { continue };
        if whole.len() + chunk.len() > limit {
            return Err(too_large());
        }
        if !share.grow(chunk.len()) {
            return Err(no_room());
        }

        if whole.is_empty() {
            // A body that comes in one chunk is not copied.
            if body.is_end_stream() {
                return Ok(counted(share, chunk));
            }
            whole.reserve_exact(declared.min(MAX_RESERVED_BYTES));
        } else if whole.len() + chunk.len() > whole.capacity() {
            whole.reserve_exact(declared.saturating_sub(whole.len()));
        }
        whole.extend_from_slice(&chunk);
        deadline = (deadline + TIME_PER_BYTE * chunk.len() as u32).min(Instant::now() + proxy.settings.client_timeout);
    }
    Ok(counted(share, whole))
}
