//! Gives up on a stream whose first token does not come in time, if its model has a fallback.

use std::future::pending;
use std::time::Duration;

use bytes::BytesMut;
use pointsman_core::router::models::ModelChoice;
use pointsman_protocol::reply::Meter;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout_at};

use super::attempt::{Attempt, DispatchError};
use super::leg::{LegError, Reply};
use super::opening::MAX_GATHERED_BYTES;
use crate::net::Failure;

/// None unless the request could be given up for a fallback. Of a whole reply, nothing shows whether it has begun.
pub fn of<'a>(attempt: &Attempt<'a>) -> Option<(&'a ModelChoice, Duration)> {
    let models = attempt.job.models.as_deref()?;
    let patience =
        models.patience().filter(|_| attempt.proxy.settings.may_retry && attempt.job.request.prompt.streamed())?;
    // With none at all, it only leaves a model that holds it.
    (patience.0 > 0.0).then(|| (models, patience.to_duration()))
}

/// One try, whose reply the client gets only with its first token.
pub async fn run(attempt: &mut Attempt<'_>, models: &ModelChoice, patience: Duration) -> Result<Reply, DispatchError> {
    let (pipeline, job) = (&*attempt.proxy.pipeline, attempt.job);
    let (on_placed, placed) = oneshot::channel();
    attempt.on_placed = Some(on_placed);
    let runs_out = async {
        if placed.await.is_err() {
            return pending().await;
        }
        loop {
            sleep(patience).await;
            for fallback in models.healthy_fallbacks(pipeline.cluster()) {
                if pipeline.would_take(job, fallback).await {
                    return;
                }
            }
        }
    };
    tokio::select! {
        biased;
        reply = async { with_first_token(attempt.once().await?).await } => reply,
        () = runs_out => Err(DispatchError::TooSlow),
    }
}

async fn with_first_token(mut reply: Reply) -> Result<Reply, DispatchError> {
    if !reply.head.status.is_success() || !reply.is_event_stream() || reply.is_compressed() {
        return Ok(reply);
    }
    let (mut meter, mut gathered) = (Meter::new(true), BytesMut::new());
    let mut chunk = reply.first.take().unwrap_or_default();
    loop {
        gathered.extend_from_slice(&chunk);
        if meter.feed(&chunk) || meter.done() || meter.error().is_some() || gathered.len() > MAX_GATHERED_BYTES {
            break;
        }
        chunk = match timeout_at(reply.first_byte_deadline, reply.body.chunk()).await {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(None) => break,
            Ok(Some(Err(failure))) => return Err(LegError::failure(reply.target, failure).into()),
            Err(_) => return Err(LegError::failure(reply.target, Failure::TimedOut).into()),
        };
    }
    reply.first = Some(gathered.freeze()).filter(|bytes| !bytes.is_empty());
    Ok(reply)
}
