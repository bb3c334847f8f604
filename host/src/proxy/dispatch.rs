//! Tries workers, and then other models, until one answers. The core says when to try another; this says what the client hears.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use pointsman_core::fleet::{Pool, Worker};
use pointsman_core::request::waiting::Abort;
use pointsman_core::router::attempts::{AttemptFailure, Delivery};
use pointsman_core::router::worker_wait::WorkerWait;
use pointsman_core::scheduler::{Refusal, Waited};
use pointsman_protocol::engines::aborts;

use super::attempt::{Attempt, DispatchError};
use super::leg::{self, Cause, LegError, Reply};
use super::payload::Payload;
use super::refusal::ABORTED;
use super::state::Proxy;
use super::{failures, first_token_timeout, serving};
use crate::net::{ApiError, Failure};
use crate::pipeline::{Exchange, Job, Target};
use crate::recording::Summary;

const CONCURRENT_ABORTS: usize = 32;

/// Why one model has not served a request.
pub enum ModelFailure {
    Refused(Refusal),
    /// The most telling of its workers' failures.
    Failed(Cause),
    TooSlow,
    /// No other model would do better.
    Final(ApiError),
}

impl From<DispatchError> for ModelFailure {
    fn from(error: DispatchError) -> Self {
        match error {
            DispatchError::Refused(refusal) => Self::Refused(refusal),
            DispatchError::Failed(error) => Self::Failed(error.cause),
            DispatchError::TooSlow => Self::TooSlow,
            DispatchError::Uneditable => {
                let message = "a rule edits this request, so its body must be a JSON object, and not compressed";
                Self::Final(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unreadable_body", message))
            }
        }
    }
}

/// A request's failures and waits so far, over all its models.
#[derive(Default)]
pub struct FailureHistory {
    first_failure: Option<Box<Cause>>,
    waits: WorkerWait,
}

pub async fn run(proxy: &Proxy, exchange: &mut Exchange, job: &mut Job) -> Result<Reply, ApiError> {
    let mut history = FailureHistory::default();
    loop {
        let failure = match try_workers(proxy, exchange, job).await {
            Ok(reply) => return Ok(reply),
            Err(failure) => failure,
        };
        if let Err(last) = Box::pin(recover(proxy, exchange, job, failure, &mut history)).await {
            return answer(*last);
        }
    }
}

/// Tries only the job's own model, since no other could continue what this one has begun.
pub async fn continue_stream(proxy: &Proxy, exchange: &mut Exchange, job: &Job) -> Result<Reply, ApiError> {
    try_workers(proxy, exchange, job).await.or_else(answer)
}

/// Makes the job one for the next model, or waits for a worker. The error is what the client is to hear of.
pub async fn recover(
    proxy: &Proxy,
    exchange: &mut Exchange,
    job: &mut Job,
    failure: ModelFailure,
    history: &mut FailureHistory,
) -> Result<(), Box<ModelFailure>> {
    let Err(last) = change_model(proxy, exchange, job, failure, &mut history.first_failure).await else {
        return Ok(());
    };

    let router = proxy.pipeline.router();
    let unreached = Refusal::NoWorker(router.cluster().settings.pools()[0]);
    let refusal = match &*last {
        _ if job.delivery != Delivery::Routed => return Err(last),
        ModelFailure::Refused(refusal) => refusal,
        // Such a worker has not run the request, and may be restarting.
        ModelFailure::Failed(Cause::Failure(Failure::Refused)) if proxy.settings.may_retry => &unreached,
        _ => return Err(last),
    };
    let Some(wait) = history.waits.after(router, &job.request, refusal) else { return Err(last) };
    let waited = match exchange.await_worker(job, wait).await {
        Ok(waited) => waited,
        // A fallback may have come up meanwhile, so it is tried once more.
        Err(Refusal::NoWorker(_)) => Waited::default(),
        Err(refusal) => return Err(Box::new(ModelFailure::Refused(refusal))),
    };
    exchange.choose_model_again(job, waited).await.map_err(|error| Box::new(ModelFailure::Final(error)))
}

async fn change_model(
    proxy: &Proxy,
    exchange: &mut Exchange,
    job: &mut Job,
    failure: ModelFailure,
    first_failure: &mut Option<Box<Cause>>,
) -> Result<(), Box<ModelFailure>> {
    let router = proxy.pipeline.router();
    let models = job.models.get_or_insert_default();
    let may_send_again = proxy.settings.may_retry && job.delivery == Delivery::Routed;
    let is_refusal = |cause: &Cause| matches!(cause, Cause::Reply(failure, _) if failure.is_refusal());
    let next = match failure {
        ModelFailure::Refused(refusal) => models.after(router, &job.request, refusal),
        ModelFailure::TooSlow => Ok(models.after_waiting(router.cluster(), &job.request)),
        ModelFailure::Failed(cause) if may_send_again && !is_refusal(&cause) => {
            first_failure.get_or_insert(Box::new(cause));
            models.after(router, &job.request, Refusal::NoWorker(Pool::Regular))
        }
        // A fallback's 401 or 404 says nothing about the client's key or model.
        ModelFailure::Failed(Cause::Reply(AttemptFailure::Denied(_), _)) if job.request.model.is_fallback() => {
            models.after(router, &job.request, Refusal::NoWorker(Pool::Regular))
        }
        last => return Err(Box::new(last)),
    };
    let model = next.map_err(|refusal| match (refusal, first_failure.take()) {
        (Refusal::NoWorker(_) | Refusal::FilteredOut(_), Some(cause)) => ModelFailure::Failed(*cause),
        (refusal, _) => ModelFailure::Refused(refusal),
    })?;
    exchange.change_model(job, model).await.map_err(|error| Box::new(ModelFailure::Final(error)))
}

pub fn answer(failure: ModelFailure) -> Result<Reply, ApiError> {
    match failure {
        ModelFailure::Refused(refusal) => Err(refused(refusal)),
        ModelFailure::Failed(cause) => answer_with(cause),
        ModelFailure::TooSlow => answer_with(Cause::Failure(Failure::TimedOut)),
        ModelFailure::Final(error) => Err(error),
    }
}

async fn try_workers(proxy: &Proxy, exchange: &mut Exchange, job: &Job) -> Result<Reply, ModelFailure> {
    let pipeline = &*proxy.pipeline;
    let request = &job.request;
    let mut attempt = Attempt::new(proxy, job, exchange).await.map_err(ModelFailure::Final)?;
    let mut most_telling = None;
    loop {
        let result = match first_token_timeout::of(&attempt) {
            None => serving::try_once(&mut attempt).await,
            Some((models, timeout)) => Box::pin(first_token_timeout::run(&mut attempt, models, timeout)).await,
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
            Err(DispatchError::Refused(Refusal::NoWorker(_))) if attempt.tries.keeper.is_some() => {
                let message = "the worker that keeps this response or session is down, or does not serve this model";
                return Err(ModelFailure::Final(ApiError::unavailable("no_healthy_worker", message)));
            }
            Err(DispatchError::Failed(error)) => error,
            Err(other) => return Err(other.into()),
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
                    .ok_or_else(|| ModelFailure::Final(ApiError::unavailable("gateway_overloaded", failure)))?;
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
    Err(most_telling.map_or(ModelFailure::Refused(Refusal::NoWorker(Pool::Regular)), ModelFailure::Failed))
}

/// Ends the named requests if they are held here. The abort then goes to the engines that have them, or to all that might.
pub async fn abort(proxy: &Proxy, job: &Job, kind: aborts::Abort) -> Result<Reply, ApiError> {
    let request = &job.request;
    let model = job.names_model.then_some(&*request.model.id);
    let tenant = job.owner.map(|_| request.caller.tenant_id());
    let abort = kind.names_in(&job.body).map(|names| Abort::new(&names, model, tenant));
    let owners = proxy.owners.as_ref().zip(abort.as_ref()).and_then(|(owners, abort)| owners.of(abort));
    if let Some(abort) = abort {
        proxy.pipeline.cluster().abort_held(abort);
    }

    let mut workers = owners.unwrap_or_else(|| {
        let mut all = proxy.pipeline.cluster().fleet().engines();
        all.retain(|worker| worker.engine.is_up() && (!job.names_model || worker.serves(&request.model.id)));
        all
    });
    // One worker stands for each engine that the proxy in front allows.
    let mut engines = HashSet::new();
    workers.retain(|worker| {
        let base = &worker.engine.base;
        job.subset.as_ref().is_none_or(|subset| subset.has(base)) && engines.insert(base.clone())
    });

    let send = |worker: Arc<Worker>| {
        proxy.pipeline.cluster().sending_abort(&worker.engine);
        let target = Target::unreserved(worker);
        let payload = Payload::whole(proxy, job, &target);
        leg::send(proxy, job, target, payload)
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
        Failure::Broken(_) => ApiError::bad_gateway("worker_failed", failure),
        _ => ApiError::unavailable("no_healthy_worker", failure),
    })
}

fn refused(refusal: Refusal) -> ApiError {
    match refusal {
        Refusal::NoWorker(_) => ApiError::unavailable("no_healthy_worker", refusal),
        Refusal::PolicyFailed => ApiError::unavailable("policy_failed", refusal),
        Refusal::FilterFailed(_) => ApiError::unavailable("filter_failed", refusal),
        Refusal::FilteredOut(_) => ApiError::unavailable("filtered_out", refusal),
        Refusal::HeldTooLong => ApiError::unavailable("held_too_long", refusal),
        Refusal::Moved(_) | Refusal::ModelUnknown(_) => ApiError::unavailable("no_healthy_worker", refusal),
        Refusal::ModelLoop(_) => ApiError::new(StatusCode::LOOP_DETECTED, "model_loop", refusal),
        Refusal::ModelNotAllowed(_) => ApiError::new(StatusCode::FORBIDDEN, "model_not_allowed", refusal),
        Refusal::Aborted => {
            ApiError::new(StatusCode::from_u16(Summary::CLIENT_LEFT).unwrap_or(StatusCode::GONE), ABORTED, refusal)
        }
        Refusal::HeldTooMany => ApiError::too_many("too_many_held", refusal),
        Refusal::Rejected(rejection) => ApiError::rejected(rejection),
    }
}
