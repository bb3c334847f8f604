//! Tries workers until one answers. The core says when to try another; this says what the client hears.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use pointsman_core::fleet::{Pool, Worker};
use pointsman_core::placement::Refusal;

use super::attempt::{Attempt, DispatchError};
use super::leg::{self, Cause, LegError, Reply};
use super::payload::Payload;
use super::state::Proxy;
use super::{disaggregated, failures};
use crate::net::{ApiError, Failure};
use crate::pipeline::{Exchange, Job, Target};

const MAX_RETRY_AFTER_SECS: f64 = 86_400.0;
const CONCURRENT_ABORTS: usize = 32;

pub async fn run(proxy: &Proxy, exchange: &mut Exchange, job: &Job) -> Result<Reply, ApiError> {
    let (pipeline, request) = (&*proxy.pipeline, &job.request);
    let mut attempt = Attempt::new(proxy, job, exchange).await?;
    let (mut most_telling, kept_in) = (None, attempt.tries.keeper.as_ref().map(|keeper| keeper.spec.pool));
    loop {
        // A prefill worker lacks the history that the keeper has, so that one does it all.
        let result = match proxy.settings.handoff.filter(|_| kept_in.is_none()) {
            None => attempt.single(kept_in.unwrap_or(Pool::Regular)).await,
            Some(handoff) => Box::pin(disaggregated::serve(&mut attempt, handoff)).await,
        };
        let LegError { worker, cause } = match result {
            Ok(reply) if reply.head.status.is_success() => {
                attempt.tries.succeeded();
                return Ok(reply);
            }
            Ok(reply) => return Ok(reply),
            Err(DispatchError::Refused(Refusal::NoWorker(_) | Refusal::FilteredOut(_))) if most_telling.is_some() => {
                break;
            }
            Err(DispatchError::Refused(Refusal::NoWorker(_))) if kept_in.is_some() => {
                let message = "the worker that keeps this response or session is down, or does not serve this model";
                return Err(ApiError::unavailable("no_healthy_worker", message));
            }
            Err(DispatchError::Failed(error)) => error,
            Err(other) => return Err(refusal(other)),
        };
        let (failure, name, words) = match &cause {
            Cause::Reply(failure, reply) => {
                if reply.head.status == StatusCode::NOT_FOUND && request.model.adapter.is_some() {
                    Box::pin(pipeline.doubt_models()).await;
                }
                (*failure, failure.name(), String::new())
            }
            Cause::Failure(failure) => {
                pipeline.log_failure(&request.id, &worker, failure);
                let kind = failures::of_connection(failure)
                    .ok_or_else(|| ApiError::unavailable("gateway_overloaded", failure))?;
                (kind, failure.name(), failure.to_string())
            }
        };
        let next = failures::record(proxy, &mut attempt.tries, &worker, failure, name, &words);
        if next.is_most_telling {
            most_telling = Some(cause);
        }
        if !next.should_retry {
            break;
        }
        attempt.retry_cause = Some(name);
    }
    attempt.tries.gave_up();
    most_telling.map_or(Err(refused(Refusal::NoWorker(Pool::Regular))), answer_with)
}

/// Goes to the engines that have the named requests, or to all that might.
pub async fn abort(proxy: &Proxy, job: &Job, key: &str) -> Result<Reply, ApiError> {
    let request = &job.request;
    let mut workers = proxy.owners.as_ref().and_then(|owners| owners.of(&request.prompt, key)).unwrap_or_else(|| {
        let mut all = proxy.pipeline.cluster().fleet().engines();
        all.retain(|it| it.engine.is_up() && (!job.names_model || it.serves(&request.model.id)));
        all
    });
    let mut engines = HashSet::new();
    workers.retain(|it| {
        job.subset.as_ref().is_none_or(|subset| subset.has(&it.engine.base)) && engines.insert(it.engine.base.clone())
    });
    let send = |worker: Arc<Worker>| {
        let payload = Payload::whole(proxy, job, &worker);
        leg::send(proxy, job, Target::unreserved(worker), payload)
    };
    let mut results = stream::iter(workers).map(send).buffer_unordered(CONCURRENT_ABORTS);
    let mut answer = Err(refused(Refusal::NoWorker(Pool::Regular)));
    let mut has_failed = false;
    // The client hears of a failure if there is one, since the request may be on that very engine.
    while let Some(result) = results.next().await {
        if !has_failed {
            has_failed = !result.as_ref().is_ok_and(|reply| reply.head.status.is_success());
            answer = result.or_else(|error| answer_with(error.cause));
        }
    }
    answer
}

fn answer_with(cause: Cause) -> Result<Reply, ApiError> {
    let failure = match cause {
        Cause::Reply(_, reply) => return Ok(*reply),
        Cause::Failure(failure) => failure,
    };
    Err(match failure {
        Failure::TimedOut => ApiError::new(StatusCode::GATEWAY_TIMEOUT, "worker_timeout", failure),
        Failure::Broken(_) => ApiError::new(StatusCode::BAD_GATEWAY, "worker_failed", failure),
        _ => ApiError::unavailable("no_healthy_worker", failure),
    })
}

pub fn refusal(error: DispatchError) -> ApiError {
    match error {
        DispatchError::Refused(refusal) => refused(refusal),
        DispatchError::Failed(LegError { worker, .. }) => refused(Refusal::NoWorker(worker.spec.pool)),
    }
}

fn refused(refusal: Refusal) -> ApiError {
    match refusal {
        Refusal::NoWorker(_) => ApiError::unavailable("no_healthy_worker", refusal),
        Refusal::PolicyFailed => ApiError::unavailable("policy_failed", refusal),
        Refusal::FilterFailed(_) => ApiError::unavailable("filter_failed", refusal),
        Refusal::FilteredOut(_) => ApiError::unavailable("filtered_out", refusal),
        Refusal::HeldTooLong => ApiError::unavailable("held_too_long", refusal),
        Refusal::HeldTooMany => ApiError::too_many("too_many_held", refusal),
        Refusal::Rejected(rejection) => {
            let status = StatusCode::from_u16(rejection.status).unwrap_or(StatusCode::FORBIDDEN);
            let error = ApiError::new(status, "rejected_by_policy", rejection.message);
            match rejection.retry_after {
                Some(wait) => error.retry_after(wait.as_secs().ceil().clamp(0.0, MAX_RETRY_AFTER_SECS) as u64),
                None => error,
            }
        }
    }
}
