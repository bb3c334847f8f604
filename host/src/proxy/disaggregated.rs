//! Serves a request with two workers: one computes the prompt's KV cache, the other generates from it.
//!
//! Returning early drops whichever leg is still running, which closes its connection and releases its
//! charge. A retry then starts from a fresh pair.

use std::future::pending;

use bytes::Bytes;
use http::header;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::dispatch::{Attempt, Miss};
use super::leg::{self, Payload, Setback, Target};
use super::logprobs::LogprobMerge;
use super::relay::Reply;
use crate::fleet::{Pool, Worker};
use crate::net::Failure;
use crate::policy::End;
use crate::prompt::{Edit, Prompt, Route, top_level_field};
use crate::reply::Meter;

/// A prefill reply has one token, but may have log-probabilities for a long prompt.
const MAX_READ_BYTES: usize = 256 << 20;

const REMOTE_DECODE: &str = r#"{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,"remote_host":null,"remote_port":null}"#;

/// How the KV cache gets from one worker to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handoff {
    /// vLLM: prefill first, whose reply tells decode where to fetch the cache.
    Sequential,
    /// SGLang: both at once, meeting in a room on the prefill worker's bootstrap port.
    Concurrent,
}

/// Why a pair stopped short.
enum Stop {
    Miss(Miss),
    /// A leg's error that no other worker would answer differently, such as a 400.
    Final(Box<Reply>),
}

impl<T: Into<Miss>> From<T> for Stop {
    fn from(miss: T) -> Self {
        Self::Miss(miss.into())
    }
}

pub async fn serve(attempt: &Attempt<'_>, handoff: Handoff) -> Result<Reply, Miss> {
    let (route, prompt) = (attempt.job.route, &attempt.job.request.prompt);
    let generates = !matches!(route, Route::Embeddings | Route::Rerank | Route::Other);
    // vLLM hands a cache to one consumer, and its reply describes one prompt.
    let fans_out = prompt.samples() > 1 || prompt.batch().is_some_and(|prompts| prompts > 1);
    // No field can be added to a compressed body.
    let is_opaque = attempt.job.request.headers.contains_key(header::CONTENT_ENCODING);
    if !generates || is_opaque || (handoff == Handoff::Sequential && fans_out) {
        return attempt.single(Pool::Decode).await;
    }
    // No prefill is started that nobody could finish.
    attempt.any_worker(Pool::Decode)?;
    let Some(prefill) = attempt.place(Pool::Prefill, None).await? else { return attempt.single(Pool::Decode).await };
    let served = match handoff {
        Handoff::Sequential => sequential(attempt, prefill.into()).await,
        Handoff::Concurrent => concurrent(attempt, prefill.into()).await,
    };
    served.or_else(|stop| match stop {
        Stop::Final(reply) => Ok(*reply),
        Stop::Miss(miss) => Err(miss),
    })
}

async fn sequential(attempt: &Attempt<'_>, prefill: Target) -> Result<Reply, Stop> {
    let Attempt { proxy, job, .. } = *attempt;
    let prefill_worker = prefill.worker.clone();
    let answer = run_prefill(attempt, prefill, &one_token_edits(job.route, &job.request.prompt)).await?;
    // The object is opaque: its fields vary with the connector and its version.
    let transfer = top_level_field(answer, "kv_transfer_params").filter(|json| json != "null");
    // Chosen only now, on the loads of this moment. With nothing to fetch, it computes the prompt itself.
    let decode = attempt.target(Pool::Decode, transfer.is_some().then_some(prefill_worker)).await?;
    let payload = transfer.map_or(Payload::Original, |json| job.edited(&[Edit::Set(&["kv_transfer_params"], &json)]));
    Ok(leg::send(proxy, job, decode, payload).await?)
}

fn one_token_edits(route: Route, prompt: &Prompt) -> Vec<Edit<'static>> {
    let mut edits = vec![
        Edit::Set(&["stream"], "false"),
        Edit::Remove(&["stream_options"]),
        Edit::Remove(&["min_tokens"]),
        Edit::Set(&["kv_transfer_params"], REMOTE_DECODE),
    ];
    match route {
        Route::Responses => edits.push(Edit::Set(&["max_output_tokens"], "1")),
        Route::TokenGenerate => {
            edits.push(Edit::Set(&["sampling_params", "max_tokens"], "1"));
            edits.push(Edit::Remove(&["sampling_params", "min_tokens"]));
        }
        _ => edits.push(Edit::Set(&["max_tokens"], "1")),
    }
    if prompt.has_key("max_completion_tokens") {
        edits.push(Edit::Set(&["max_completion_tokens"], "1"));
    }
    edits
}

async fn concurrent(attempt: &Attempt<'_>, prefill: Target) -> Result<Reply, Stop> {
    let job = attempt.job;
    let prompt = &job.request.prompt;
    let decode = attempt.target(Pool::Decode, Some(prefill.worker.clone())).await?;

    let [host, port, room] = bootstrap(&prefill.worker, prompt);
    let rank_of = |target: &Target| target.worker.spec.address.rank.map(|rank| rank.to_string());
    let (prefill_rank, decode_rank) = (rank_of(&prefill), rank_of(&decode));
    let mut to_prefill = vec![
        Edit::Set(&["bootstrap_host"], &host),
        Edit::Set(&["bootstrap_port"], &port),
        Edit::Set(&["bootstrap_room"], &room),
    ];
    let mut to_decode = to_prefill.clone();
    to_prefill.extend(prefill_rank.as_deref().map(|rank| Edit::Set(&["routed_dp_rank"], rank)));
    to_decode.extend(decode_rank.as_deref().map(|rank| Edit::Set(&["routed_dp_rank"], rank)));
    to_decode.extend(prefill_rank.as_deref().map(|rank| Edit::Set(&["disagg_prefill_dp_rank"], rank)));

    let wants_logprobs = prompt.field("/return_logprob").is_some_and(|value| value.contains("true"));
    let payload = if wants_logprobs { for_us(attempt, &to_decode) } else { job.edited(&to_decode) };
    let prefilled = Notify::new();
    let prefilling = async { run_prefill(attempt, prefill, &to_prefill).await.inspect(|_| prefilled.notify_one()) };
    // Decode's headers do not show that it is well, and prefill would wait minutes for a peer that has failed.
    let decoding = read_leg(attempt, decode, payload, prefilled.notified());
    let (answer, mut reply) = tokio::try_join!(prefilling, decoding)?;
    if wants_logprobs {
        reply.rewrite = LogprobMerge::new(&answer, reply.is_event_stream());
    }
    Ok(reply)
}

/// The JSON of `bootstrap_host`, `bootstrap_port` and `bootstrap_room`: lists, for a batch.
fn bootstrap(prefill: &Worker, prompt: &Prompt) -> [String; 3] {
    /// A longer batch gets a single room too, so that its lists do not outgrow its prompts.
    const MAX_LISTED_ROOMS: usize = 65_536;
    // The engine repeats a list for each sample, rooms and all. From a single room it counts up.
    let listed = prompt.batch().filter(|&items| items <= MAX_LISTED_ROOMS && prompt.samples() == 1);
    let each = |value: &dyn Fn() -> Value| match listed {
        Some(items) => Value::from_iter((0..items).map(|_| value())).to_string(),
        None => value().to_string(),
    };
    let base = &prefill.engine.base;
    // Older engines join host and port with a colon, and newer ones take either spelling.
    let host = if base.host.contains(':') { format!("[{}]", base.host) } else { base.host.clone() };
    // Counting up must not pass 2^63.
    let room = || json!(fastrand::u64(..i64::MAX as u64 - u64::from(u32::MAX)));
    [each(&|| json!(host)), each(&|| json!(prefill.spec.bootstrap_port)), each(&room)]
}

fn for_us(attempt: &Attempt<'_>, edits: &[Edit<'_>]) -> Payload {
    attempt.job.request.prompt.splice(edits).map_or(Payload::Original, Payload::ForUs)
}

/// Sends a leg, and gathers its reply in `first` until it ends or `enough` is ready.
async fn read_leg(
    attempt: &Attempt<'_>,
    target: Target,
    payload: Payload,
    enough: impl Future<Output = ()>,
) -> Result<Reply, Stop> {
    let Attempt { proxy, job, .. } = *attempt;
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
        read = leg::watched(proxy, job, &reply.target.worker, reply.first_byte_deadline, read) => read,
    };
    if let Err(failure) = read {
        return Err(Setback::failure(reply.target, failure).into());
    }
    let has_failed = reply.is_event_stream() && has_error_event(&whole);
    reply.first = (!whole.is_empty()).then(|| whole.into());
    if has_failed { Err(Stop::Final(Box::new(reply))) } else { Ok(reply) }
}

/// SGLang has sent status 200 before it looks at a streamed request, so it refuses one with an event.
fn has_error_event(stream: &[u8]) -> bool {
    let mut events = stream.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"));
    events.any(|event| event.trim_ascii_start().starts_with(br#"{"error""#))
}

/// Sends the prefill leg, reads its whole reply and releases its worker.
async fn run_prefill(attempt: &Attempt<'_>, prefill: Target, edits: &[Edit<'_>]) -> Result<Bytes, Stop> {
    let reply = read_leg(attempt, prefill, for_us(attempt, edits), pending()).await?;
    let mut meter = Meter::new(reply.is_event_stream());
    let (answer, mut target) = (reply.first.unwrap_or_default(), reply.target);
    meter.feed(&answer);
    if let Some(charge) = &mut target.charge {
        charge.prefilled();
    }
    attempt.proxy.router.judge(&target.worker, true);
    target.finish(End::Completed, meter.usage());
    Ok(answer)
}
