//! Gives up on a stream whose first token does not come in time, if its model has a fallback.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use bytes::BytesMut;
use pointsman_core::router::models::ModelChoice;
use pointsman_protocol::reply::Meter;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::attempt::{Attempt, DispatchError};
use super::leg::{self, LegError, Reply};
use super::opening::{MAX_GATHERED_BYTES, has_stopped, non_empty};
use super::serving;
use super::state::Proxy;
use crate::pipeline::Job;

/// None unless the request could be given up for a fallback. Of a whole reply, nothing shows whether it has begun.
pub fn of<'a>(attempt: &Attempt<'a>) -> Option<(&'a ModelChoice, Duration)> {
    let models = attempt.job.models.as_deref()?;
    let timeout = models.patience()?;
    let may_give_up = attempt.proxy.settings.may_retry && attempt.job.request.prompt.streamed();
    // With a timeout of zero, a request leaves only a model that holds it.
    (may_give_up && timeout.0 > 0.0).then(|| (models, timeout.to_duration()))
}

/// One try, whose reply the client gets only with its first token.
pub async fn run(attempt: &mut Attempt<'_>, models: &ModelChoice, timeout: Duration) -> Result<Reply, DispatchError> {
    let proxy = attempt.proxy;
    let job = attempt.job;
    let pipeline = &*proxy.pipeline;
    let (on_placed, placed) = oneshot::channel();
    attempt.on_placed = Some(on_placed);
    let runs_out = async {
        if placed.await.is_err() {
            return pending().await;
        }
        loop {
            sleep(timeout).await;
            for fallback in models.healthy_fallbacks(pipeline.cluster()) {
                if pipeline.would_take(job, fallback).await {
                    return;
                }
            }
        }
    };
    tokio::select! {
        biased;
        reply = async { with_first_token(proxy, job, serving::try_once(attempt).await?).await } => reply,
        () = runs_out => Err(DispatchError::TooSlow),
    }
}

async fn with_first_token(proxy: &Proxy, job: &Job, mut reply: Reply) -> Result<Reply, DispatchError> {
    if !reply.head.status.is_success() || !reply.is_event_stream() || reply.is_compressed() {
        return Ok(reply);
    }
    let mut meter = Meter::new(true);
    let mut gathered = BytesMut::new();
    let mut chunk = reply.first.take().unwrap_or_default();
    loop {
        gathered.extend_from_slice(&chunk);
        if meter.feed(&chunk) || has_stopped(&meter) || gathered.len() > MAX_GATHERED_BYTES {
            break;
        }
        let next = async { reply.body.chunk().await.transpose() };
        let next = leg::watched(proxy, job, &reply.target.worker, &mut reply.watchdog, pin!(next)).await;
        chunk = match next {
            Ok(Some(chunk)) => chunk,
            Ok(None) => break,
            Err(failure) => return Err(LegError::failure(reply.target, failure).into()),
        };
    }
    reply.first = non_empty(gathered.freeze());
    Ok(reply)
}
