//! A time limit for work that is usually done already.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

/// As `tokio::time::timeout`, but it reads the clock and makes a timer only if it has to wait. None after the limit.
pub async fn within<T>(limit: impl FnOnce() -> Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    match poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => Box::pin(tokio::time::timeout(limit(), work)).await.ok(),
    }
}
