//! Reads the start of a reply, for as long as another worker could still take the request over.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use memchr::memmem::Finder;
use pointsman_protocol::reply::Meter;
use tokio::time::{Instant, timeout, timeout_at};

use crate::net::{Failure, ReplyBody, within};

/// Headers wait this long for the first chunk. They then leave in one packet, and a worker that dies between the two
/// can still be replaced. A stream's first events wait as long for a token or an error.
const FIRST_CHUNK_TIMEOUT: Duration = Duration::from_millis(100);
/// An engine may turn a request away only once its running batch is done, long after its headers.
const FIRST_EVENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The Responses API repeats a request's tools and instructions in each of its first events.
pub const MAX_GATHERED_BYTES: usize = 1 << 20;

static ERROR_WORDS: LazyLock<[Finder; 2]> = LazyLock::new(|| ["error\"", "status_code"].map(Finder::new));

pub struct Opening {
    pub bytes: Option<Bytes>,
    /// The status of an error that came before any token.
    pub error: Option<u16>,
}

pub fn non_empty(bytes: Bytes) -> Option<Bytes> {
    if bytes.is_empty() { None } else { Some(bytes) }
}

/// Whether a stream has ended or failed, so that no token can follow.
pub fn has_stopped(meter: &Meter) -> bool {
    meter.done() || meter.error().is_some()
}

impl Opening {
    /// Only the first chunk, if it comes at once.
    pub async fn first_chunk(body: &mut ReplyBody) -> Result<Self, Failure> {
        let bytes = within(|| FIRST_CHUNK_TIMEOUT, body.chunk()).await.flatten().transpose()?;
        Ok(Self { bytes, error: None })
    }

    /// Opens a reply that is one JSON value. With `needs_end`, it gathers the chunks that follow closely, up to the limit.
    pub async fn of_whole(body: &mut ReplyBody, needs_end: bool) -> Result<Self, Failure> {
        let Self { mut bytes, .. } = Self::first_chunk(body).await?;
        if needs_end && !body.is_finished() {
            let mut gathered = BytesMut::from(bytes.unwrap_or_default());
            while (1..MAX_GATHERED_BYTES).contains(&gathered.len())
                && let Some(chunk) = Self::first_chunk(body).await?.bytes
            {
                gathered.extend_from_slice(&chunk);
            }
            bytes = non_empty(gathered.freeze());
        }

        // Hardly any reply has these words, and looking for them costs far less than reading it.
        let may_be_error = |chunk: &&Bytes| ERROR_WORDS.iter().any(|word| word.find(chunk).is_some());
        let mut meter = Meter::new(false);
        if let Some(chunk) = bytes.as_ref().filter(may_be_error) {
            meter.feed(chunk);
        }
        Ok(Self { bytes, error: meter.error() })
    }

    /// Gathers a stream's events up to its first token, its error or its end, under one deadline.
    /// `has_substitute` tells whether waiting for an error could do any good.
    pub async fn of_stream(body: &mut ReplyBody, has_substitute: impl Fn() -> bool) -> Result<Self, Failure> {
        let mut next = match timeout(FIRST_CHUNK_TIMEOUT, body.chunk()).await {
            Ok(chunk) => chunk,
            Err(_) if has_substitute() => timeout(FIRST_EVENT_TIMEOUT, body.chunk()).await.unwrap_or(None),
            Err(_) => None,
        };

        let mut meter = Meter::new(true);
        let mut gathered = BytesMut::new();
        let deadline = Instant::now() + FIRST_CHUNK_TIMEOUT;
        let mut has_token = false;
        while let Some(chunk) = next.take().transpose()? {
            has_token = meter.feed(&chunk);
            if has_token && gathered.is_empty() {
                return Ok(Self { bytes: Some(chunk), error: None });
            }
            gathered.extend_from_slice(&chunk);
            if has_token || has_stopped(&meter) || gathered.len() >= MAX_GATHERED_BYTES {
                break;
            }
            next = timeout_at(deadline, body.chunk()).await.unwrap_or(None);
        }
        let error = if has_token { None } else { meter.error() };
        Ok(Self { bytes: non_empty(gathered.freeze()), error })
    }
}
