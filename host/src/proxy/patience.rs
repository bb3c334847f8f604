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
use super::opening::MAX_GATHERED_BYTES;
use super::state::Proxy;
use crate::pipeline::Job;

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
    let (proxy, job) = (attempt.proxy, attempt.job);
    let pipeline = &*proxy.pipeline;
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
        reply = async { with_first_token(proxy, job, attempt.once().await?).await } => reply,
        () = runs_out => Err(DispatchError::TooSlow),
    }
}

async fn with_first_token(proxy: &Proxy, job: &Job, mut reply: Reply) -> Result<Reply, DispatchError> {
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
        let next = async { reply.body.chunk().await.transpose() };
        let next = leg::watched(proxy, job, &reply.target.worker, &mut reply.vigil, pin!(next)).await;
        chunk = match next {
            Ok(Some(chunk)) => chunk,
            Ok(None) => break,
            Err(failure) => return Err(LegError::failure(reply.target, failure).into()),
        };
    }
    reply.first = Some(gathered.freeze()).filter(|bytes| !bytes.is_empty());
    Ok(reply)
}
