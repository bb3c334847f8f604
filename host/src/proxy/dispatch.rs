//! Tries workers until one answers, and decides who is to blame for the tries that failed.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode};

use super::leg::{self, Cause, Payload, Setback, Target};
use super::relay::Reply;
use super::retries::Trouble;
use super::{Proxy, control, disaggregated};
use crate::budget::Share;
use crate::fleet::{Pool, Worker};
use crate::net::{ApiError, Failure};
use crate::policy::Request;
use crate::prompt::{Edit, Route};
use crate::routing::{Charge, Refusal, Symptom};

/// A connection that was never made costs a worker nothing, so these tries have their own, higher limit.
const MAX_UNREACHABLE: usize = 64;
const MAX_RETRY_AFTER_SECS: f64 = 86_400.0;

/// All that is needed to send a request again. It is dropped, body and all, once a reply is chosen.
pub struct Job {
    pub request: Arc<Request>,
    pub method: Method,
    pub route: Route,
    pub body: Bytes,
    /// Sent as `x-request-id` when the client sent none.
    pub upstream_id: HeaderValue,
    /// Whether a policy places it. Reads, such as /get_server_info, go to any worker.
    pub is_routed: bool,
    pub _buffered: Share,
}

impl Job {
    pub fn edited(&self, edits: &[Edit<'_>]) -> Payload {
        self.request.prompt.splice(edits).map_or(Payload::Original, Payload::Edited)
    }
}

pub enum Miss {
    Refused(Refusal),
    Setback(Setback),
}

impl From<Setback> for Miss {
    fn from(setback: Setback) -> Self {
        Self::Setback(setback)
    }
}

/// One request's tries so far.
pub struct Attempt<'a> {
    pub proxy: &'a Proxy,
    pub job: &'a Job,
    /// Ids of the workers not to be tried again.
    tried: Vec<u64>,
}

impl Attempt<'_> {
    /// None when the policy skips the pool.
    pub async fn place(&self, pool: Pool, prefill_worker: Option<Arc<Worker>>) -> Result<Option<Charge>, Miss> {
        let mut ticket = self.proxy.router.ticket(self.job.request.clone(), pool);
        ticket.tried.clone_from(&self.tried);
        ticket.prefill_worker = prefill_worker;
        self.proxy.router.place(ticket).await.map_err(Miss::Refused)
    }

    /// For a pool that cannot be skipped.
    pub async fn target(&self, pool: Pool, prefill_worker: Option<Arc<Worker>>) -> Result<Target, Miss> {
        if self.job.is_routed {
            return self
                .place(pool, prefill_worker)
                .await?
                .map(Target::from)
                .ok_or(Miss::Refused(Refusal::PolicyFailed));
        }
        Ok(Target { worker: self.any_worker(pool)?, charge: None })
    }

    pub fn any_worker(&self, pool: Pool) -> Result<Arc<Worker>, Miss> {
        let candidates = self.proxy.router.fleet.roster().candidates(&self.job.request.model, pool, &self.tried);
        let worker = candidates.and_then(|candidates| candidates.workers.first().cloned());
        worker.ok_or(Miss::Refused(Refusal::NoWorker(pool)))
    }

    /// Has one worker of the pool serve the whole request.
    pub async fn single(&self, pool: Pool) -> Result<Reply, Miss> {
        let target = self.target(pool, None).await?;
        // SGLang's /generate reads the rank from the body only, under one name or the other by version.
        let in_body = |_: &u32| match self.job.route {
            Route::Other => false,
            route => route == Route::Generate || target.worker.engine.state().is_sglang,
        };
        let payload = target.worker.spec.address.rank.filter(in_body).map_or(Payload::Original, |rank| {
            let rank = rank.to_string();
            self.job.edited(&[Edit::Set(&["routed_dp_rank"], &rank), Edit::Set(&["data_parallel_rank"], &rank)])
        });
        Ok(leg::send(self.proxy, self.job, target, payload).await?)
    }

    /// Notes a setback, and returns the budget that a retry would draw on, if any.
    fn note(&mut self, Setback { worker, cause }: &Setback) -> Option<Trouble> {
        let router = &self.proxy.router;
        self.tried.push(worker.id);
        router.metrics.worker_failures.with_label_values(&[cause_name(cause)]).inc();
        let failure = match cause {
            Cause::Status(_) if is_backpressure(cause) => return Some(Trouble::Busy),
            Cause::Status(_) => return Some(Trouble::Status),
            Cause::Failure(failure) => failure,
        };
        self.proxy.log_failure(&self.job.request.id, worker, failure);
        let symptom = match failure {
            Failure::Refused => Symptom::Gone,
            Failure::Unreachable(_) => Symptom::Silent,
            _ => return Some(Trouble::Transport),
        };
        router.engine_failed(&worker.engine, symptom, failure);
        let roster = router.fleet.roster();
        let ranks = roster.workers.iter().filter(|other| Arc::ptr_eq(&other.engine, &worker.engine));
        self.tried.extend(ranks.map(|rank| rank.id));
        None
    }
}

pub async fn run(proxy: &Proxy, job: &Job) -> Result<Reply, ApiError> {
    let (router, budget) = (&proxy.router, &proxy.retry_budget);
    let mut attempt = Attempt { proxy, job, tried: Vec::new() };
    // Workers that failed in a way that may be the request's fault.
    let mut suspects: Vec<Arc<Worker>> = Vec::new();
    let mut last: Option<(Setback, Option<Trouble>)> = None;
    let (mut reached, mut unreachable) = (0_usize, 0);
    loop {
        let result = match proxy.settings.handoff {
            None => attempt.single(Pool::Regular).await,
            Some(handoff) => Box::pin(disaggregated::serve(&attempt, handoff)).await,
        };
        let setback = match result {
            Ok(reply) => {
                if reply.head.status.is_success() {
                    suspects.iter().for_each(|worker| router.judge(worker, false));
                    if let Some((_, Some(trouble))) = last {
                        budget.saved(trouble, router.clock.now_ms());
                    }
                    if !job.is_routed && control::empties_cache(job.request.uri.path()) {
                        router.flushed(&reply.target.worker);
                    }
                }
                return Ok(reply);
            }
            Err(Miss::Refused(Refusal::NoWorker(_))) if last.is_some() => break,
            Err(Miss::Refused(refusal)) => return Err(refused(refusal)),
            Err(Miss::Setback(setback)) => setback,
        };
        if let Cause::Failure(local @ Failure::Local(_)) = &setback.cause {
            proxy.log_failure(&job.request.id, &setback.worker, local);
            return Err(ApiError::unavailable("gateway_overloaded", local));
        }
        let trouble = attempt.note(&setback);
        if job.is_routed && matches!(trouble, Some(Trouble::Status | Trouble::Transport)) {
            suspects.push(setback.worker.clone());
        }
        *(if trouble.is_some() { &mut reached } else { &mut unreachable }) += 1;
        let may_retry = match trouble {
            None => proxy.settings.max_retries > 0 && unreachable < MAX_UNREACHABLE,
            // A control request that reached one engine must not quietly reach a second.
            Some(_) if !job.is_routed && !job.method.is_safe() => false,
            Some(trouble) => reached <= proxy.settings.max_retries && budget.allows(trouble, router.clock.now_ms()),
        };
        let has_others = may_retry && attempt.any_worker(setback.worker.spec.pool).is_ok();
        if has_others {
            router.metrics.retries.with_label_values(&[cause_name(&setback.cause)]).inc();
        }
        // A worker's own words say more than another's refused connection.
        if trouble.is_some() || last.as_ref().is_none_or(|(_, earlier)| earlier.is_none()) {
            last = Some((setback, trouble));
        }
        if !has_others {
            break;
        }
    }
    let Some((Setback { worker, cause }, trouble)) = last else {
        return Err(refused(Refusal::NoWorker(Pool::Regular)));
    };
    if let Some(trouble) = trouble {
        budget.wasted(trouble, reached - 1, router.clock.now_ms());
    }
    // A failure counts against a worker only if another then serves the request. With retries off there
    // is no such second opinion, so all count but a 500, which is how llama.cpp answers bad input.
    let is_500 = matches!(&cause, Cause::Status(reply) if reply.head.status == StatusCode::INTERNAL_SERVER_ERROR);
    if proxy.settings.max_retries == 0 && !suspects.is_empty() && !is_500 {
        router.judge(&worker, false);
    }
    match cause {
        Cause::Status(reply) => Ok(*reply),
        Cause::Failure(failure) => Err(failed(&failure)),
    }
}

/// A busy worker is not a broken one.
fn is_backpressure(cause: &Cause) -> bool {
    matches!(cause, Cause::Status(reply) if matches!(reply.head.status.as_u16(), 408 | 429 | 503))
}

fn cause_name(cause: &Cause) -> &'static str {
    match cause {
        Cause::Failure(failure) => failure.name(),
        Cause::Status(_) if is_backpressure(cause) => "busy",
        Cause::Status(_) => "server_error",
    }
}

fn failed(failure: &Failure) -> ApiError {
    match failure {
        Failure::TimedOut => ApiError::new(StatusCode::GATEWAY_TIMEOUT, "worker_timeout", failure),
        Failure::Broken(_) => ApiError::new(StatusCode::BAD_GATEWAY, "worker_failed", failure),
        _ => ApiError::unavailable("no_healthy_worker", failure),
    }
}

fn refused(refusal: Refusal) -> ApiError {
    match refusal {
        Refusal::NoWorker(_) => ApiError::unavailable("no_healthy_worker", refusal),
        Refusal::PolicyFailed => ApiError::unavailable("policy_failed", refusal),
        Refusal::HeldTooLong => ApiError::unavailable("held_too_long", refusal),
        Refusal::HeldTooMany => ApiError::too_many("too_many_held", refusal),
        Refusal::Rejected(rejection) => {
            let status = StatusCode::from_u16(rejection.status).unwrap_or(StatusCode::FORBIDDEN);
            let error = ApiError::new(status, "rejected_by_policy", rejection.message);
            match rejection.retry_after_ms {
                Some(ms) => error.retry_after((ms / 1e3).ceil().clamp(0.0, MAX_RETRY_AFTER_SECS) as u64),
                None => error,
            }
        }
    }
}

impl Proxy {
    pub(super) fn log_failure(&self, request_id: &str, worker: &Worker, cause: &Failure) {
        if let Some(dropped) = self.failure_log.lock().admit(self.router.clock.now_ms()) {
            let failures_not_logged = (dropped > 0).then_some(dropped);
            tracing::warn!(request_id, worker = &*worker.name, %cause, failures_not_logged, "a request to a worker failed");
        }
    }
}
