//! Bodies that are small enough to need no budget, and those that are refused unread.

use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body::Body as _;
use http_body_util::BodyExt;

use super::error::ApiError;

/// A refused body is read on for this long, since many clients cannot see a reply while they send.
const LINGER: Duration = Duration::from_secs(5);

/// Closing a connection with unread data resets it, which can take our reply with it.
pub fn discard(mut body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(tokio::time::timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError<E> {
    #[error("it is over the size limit")]
    TooLarge,
    #[error(transparent)]
    Broken(E),
}

/// Gathers chunks, and stops as soon as they are more than `limit` bytes.
pub async fn read_limited<E>(
    chunks: impl Stream<Item = Result<Bytes, E>>,
    limit: usize,
) -> Result<Vec<u8>, ReadError<E>> {
    let append = |mut whole: Vec<u8>, chunk: Bytes| {
        if whole.len() + chunk.len() > limit {
            return std::future::ready(Err(ReadError::TooLarge));
        }
        whole.extend_from_slice(&chunk);
        std::future::ready(Ok(whole))
    };
    chunks.map_err(ReadError::Broken).try_fold(Vec::new(), append).await
}

/// The error leaves the URL out, which may hold a password or a signature.
pub async fn read_answer(answer: reqwest::Response, limit: usize) -> Result<Vec<u8>, ReadError<reqwest::Error>> {
    read_limited(answer.bytes_stream().map_err(reqwest::Error::without_url), limit).await
}

/// A request's body. None when it is over `limit`.
pub async fn read_up_to(mut body: Body, limit: usize) -> Result<Option<Vec<u8>>, ApiError> {
    if body.size_hint().lower() <= limit as u64 {
        match read_limited((&mut body).into_data_stream(), limit).await {
            Ok(whole) => return Ok(Some(whole)),
            Err(ReadError::Broken(cause)) => return Err(cut_short(cause)),
            Err(ReadError::TooLarge) => {}
        }
    }
    discard(body);
    Ok(None)
}

pub fn cut_short(_: axum::Error) -> ApiError {
    ApiError::bad_request("incomplete_body", "the request body was cut short")
}
