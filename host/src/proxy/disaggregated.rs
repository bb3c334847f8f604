//! Serves a request with two workers: one computes the prompt's KV cache, the other generates from it.
//!
//! Returning early drops whichever leg is still running, which closes its connection and releases its
//! reservation. A retry then starts from a fresh pair.

use std::future::pending;
use std::pin::pin;

use bytes::Bytes;
use http::header;
use pointsman_core::fleet::Pool;
use pointsman_core::policy::End;
use pointsman_protocol::engines::{LogprobMerge, sglang, vllm};
use pointsman_protocol::prompt::Edit;
use pointsman_protocol::reply::{Meter, Usage};
use tokio::sync::Notify;

use super::attempt::{Attempt, DispatchError};
use super::failures;
use super::leg::{self, LegError, Reply};
use super::opening::non_empty;
use super::payload::Payload;
use super::state::Proxy;
use crate::config::plan::Handoff;
use crate::net::Failure;
use crate::pipeline::{Job, Target};

/// A prefill reply has one token, but may have log-probabilities for a long prompt.
const MAX_READ_BYTES: usize = 256 << 20;

/// Why a pair stopped short.
enum Stop {
    Dispatch(DispatchError),
    /// A leg's error that no other worker would answer differently, such as a 400.
    Final(Box<Reply>),
}

impl<T: Into<DispatchError>> From<T> for Stop {
    fn from(error: T) -> Self {
        Self::Dispatch(error.into())
    }
}

pub async fn serve(attempt: &mut Attempt<'_>, handoff: Handoff) -> Result<Reply, DispatchError> {
    let route = attempt.job.route;
    let request = &attempt.job.request;
    // No field can be added to a compressed body.
    let is_opaque = request.headers.contains_key(header::CONTENT_ENCODING);
    if !route.generates()
        || is_opaque
        || (handoff == Handoff::Sequential && !vllm::handoff::is_possible(&request.prompt))
    {
        return attempt.single(Pool::Decode).await;
    }

    // No prefill is started that nobody could finish.
    attempt.any_worker(Pool::Decode)?;
    let Some(prefill) = attempt.place(Pool::Prefill, None, None).await? else {
        return attempt.single(Pool::Decode).await;
    };
    let served = match handoff {
        Handoff::Sequential => sequential(attempt, prefill).await,
        Handoff::Concurrent => concurrent(attempt, prefill).await,
    };
    served.or_else(|stop| match stop {
        Stop::Final(reply) => Ok(*reply),
        Stop::Dispatch(error) => Err(error),
    })
}

async fn sequential(attempt: &mut Attempt<'_>, prefill: Target) -> Result<Reply, Stop> {
    let proxy = attempt.proxy;
    let job = attempt.job;
    let prefill_worker = prefill.worker.clone();
    let answer =
        run_prefill(proxy, job, prefill, &vllm::handoff::prefill_edits(job.route, &job.request.prompt)).await?;
    let transfer = vllm::handoff::transfer_params(answer);
    // The decode worker is chosen only now, on the loads of this moment. With nothing to fetch, it computes the prompt itself.
    let decode = attempt.target(Pool::Decode, transfer.is_some().then_some(prefill_worker), None).await?;
    let edit = transfer.as_deref().map(vllm::handoff::decode_edit);
    let payload = Payload::leg(proxy, job, &decode, edit.as_slice());
    Ok(leg::send(proxy, job, decode, payload).await?)
}

async fn concurrent(attempt: &mut Attempt<'_>, mut prefill: Target) -> Result<Reply, Stop> {
    let proxy = attempt.proxy;
    let job = attempt.job;
    let worker = prefill.worker.clone();
    let decode = attempt.target(Pool::Decode, Some(worker.clone()), prefill.reservation.as_mut()).await?;
    let prompt = &job.request.prompt;
    let ranks = [worker.rank(), decode.worker.rank()];
    let handoff =
        sglang::Handoff::new(prompt, &worker.engine.base.host, worker.spec.bootstrap_port, ranks, || fastrand::u64(..));

    let wants_logprobs = sglang::Handoff::wants_logprobs(prompt);
    let mut payload = Payload::leg(proxy, job, &decode, &handoff.decode_edits());
    payload.is_read_here |= wants_logprobs;
    let prefilled = Notify::new();
    let edits = handoff.prefill_edits();
    let prefilling = async {
        let answer = run_prefill(proxy, job, prefill, &edits).await;
        if answer.is_ok() {
            prefilled.notify_one();
        }
        answer
    };
    // Decode's headers do not show that it is well, and prefill would wait minutes for a peer that has failed.
    let decoding = read_leg(proxy, job, decode, payload, prefilled.notified());
    let (answer, mut reply) = tokio::try_join!(prefilling, decoding)?;
    if wants_logprobs {
        reply.rewrite = LogprobMerge::new(&answer, reply.is_event_stream());
    }
    Ok(reply)
}

/// Sends a leg, and gathers its reply in `first` until it ends or `enough` is ready.
async fn read_leg(
    proxy: &Proxy,
    job: &Job,
    target: Target,
    payload: Payload,
    enough: impl Future<Output = ()>,
) -> Result<Reply, Stop> {
    let mut reply = leg::send(proxy, job, target, payload).await?;
    if !reply.head.status.is_success() {
        return Err(Stop::Final(Box::new(reply)));
    }

    let mut whole = reply.first.take().map(Vec::from).unwrap_or_default();
    let read = async {
        while let Some(chunk) = reply.body.chunk().await.transpose()? {
            whole.extend_from_slice(&chunk);
            if whole.len() > MAX_READ_BYTES {
                return Err(Failure::Broken(format!("its reply during the handoff is over {MAX_READ_BYTES} bytes")));
            }
        }
        Ok(())
    };
    let read = tokio::select! {
        biased;
        () = enough => Ok(()),
        read = async { leg::watched(proxy, job, &reply.target.worker, &mut reply.watchdog, pin!(read)).await } => read,
    };
    if let Err(failure) = read {
        return Err(LegError::failure(reply.target, failure).into());
    }

    let whole = Bytes::from(whole);
    let is_stream = reply.is_event_stream();
    reply.first = non_empty(whole.clone());
    if !sglang::Handoff::has_failed(&whole, is_stream) {
        return Ok(reply);
    }

    let mut meter = Meter::new(is_stream);
    meter.feed(&whole);
    if let Some(reservation) = &mut reply.target.reservation
        && let Some(status) = meter.error()
    {
        reservation.answered(status);
    }
    reply.target.finish(End::Failed, Usage::default());
    Err(match meter.error().and_then(|status| failures::of_reply(job, status, &whole)) {
        Some(failure) => LegError::reply(failure, reply).into(),
        None => Stop::Final(Box::new(reply)),
    })
}

/// Sends the prefill leg, reads its whole reply and releases its worker.
async fn run_prefill(proxy: &Proxy, job: &Job, prefill: Target, edits: &[Edit<'_>]) -> Result<Bytes, Stop> {
    let payload = Payload { is_read_here: true, ..Payload::leg(proxy, job, &prefill, edits) };
    let reply = read_leg(proxy, job, prefill, payload, pending()).await?;
    let mut meter = Meter::new(reply.is_event_stream());
    let answer = reply.first.unwrap_or_default();
    let mut target = reply.target;
    meter.feed(&answer);
    if let Some(reservation) = &mut target.reservation {
        reservation.prefilled();
    }
    proxy.pipeline.cluster().record_result(&target.worker, true);
    let cache_report = target.worker.engine.features().cache_report;
    target.finish(End::Completed, cache_report.interpret(job.route, meter.usage()));
    Ok(answer)
}
