//! The time of a whole decision: loads, index lookup, the policy's call, the charge and the record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use http::{HeaderMap, Uri};

use super::load::Prompts;
use super::workers::{MODEL, Stream};
use super::{quantile, table};
use crate::clock::Clock;
use crate::fleet::{Model, Pool, WorkerSpec};
use crate::policy::{Limits, Request, Runtime, Source, builtins};
use crate::prompt::{Prompt, Route};
use crate::routing::{Charge, Deployment, Router, Settings};

const SAMPLES: usize = 20_000;
const BYTES_PER_TOKEN: usize = 4;
/// Requests in flight on each worker, so that the loads differ as they do in use.
const IN_FLIGHT: usize = 4;

pub async fn run() -> anyhow::Result<()> {
    let columns = ["Policy", "Workers", "Prompt tokens", "Index MiB", "p50", "p99", "Scanning and hashing"];
    table("µs for a decision, and for the work on the prompt that comes before it", &columns);
    let runtime = Runtime::new(Limits::default(), None)?;
    for workers in [64, 1024, 10_240] {
        measure(&runtime, "prefix_hash", workers, 256, false).await?;
    }
    for (workers, tokens) in [(64, 12_000), (1024, 12_000), (10_240, 12_000), (64, 120_000)] {
        measure(&runtime, builtins::DEFAULT, workers, tokens, true).await?;
    }
    Ok(())
}

async fn measure(runtime: &Runtime, policy: &str, workers: usize, tokens: usize, fill: bool) -> anyhow::Result<()> {
    // Workers that never evict, or the index would free itself before it was full.
    let settings = Settings { worker_cache_tokens: 1e15, ..Settings::default() };
    let full = settings.index_bytes / 100 * 99;
    let deployment = Deployment::open(runtime, &Source::builtin(policy)?, serde_json::Map::new())?;
    let router = Router::new(settings, Clock::real(), 1, deployment)?;
    for number in 0..workers {
        let worker = router.add_worker(WorkerSpec::new(format!("worker-{number}:8000").parse()?, Pool::Regular))?;
        router.fleet.update(&worker.engine, |state| state.models = [Model::named(MODEL)].into());
        router.engine_answered(&worker.engine);
    }

    let prompts = Prompts::new(tokens * BYTES_PER_TOKEN, Some(Stream { chunks: 1, gap_ms: 0 }));
    let mut in_flight: VecDeque<Charge> = VecDeque::new();
    let mut one = async || {
        let body = prompts.next();
        let began = Instant::now();
        let request = prepare(&router, body)?;
        let (prepared, ticket) = (Instant::now(), router.ticket(request.clone(), Pool::Regular));
        let mut charge = router.place(ticket).await?.context("the policy skipped")?;
        let times = [prepared.elapsed(), prepared - began].map(|time| time.as_secs_f64() * 1e6);
        charge.first_token();
        in_flight.push_back(charge);
        in_flight.drain(..in_flight.len().saturating_sub(workers * IN_FLIGHT));
        anyhow::Ok(times)
    };
    // Warming up also fills the buffer of records, so that each new one pays for dropping an old one.
    let mut rounds = 0;
    while rounds == 0 || (fill && router.report().index_bytes < full) {
        rounds += 1;
        for _ in 0..SAMPLES / 2 {
            one().await?;
        }
    }
    let (mut deciding, mut preparing) = (Vec::new(), Vec::new());
    for _ in 0..SAMPLES {
        let [decide, prepare] = one().await?;
        deciding.push(decide);
        preparing.push(prepare);
    }
    let [p50, p99] = [0.5, 0.99].map(|share| quantile(&mut deciding, share));
    let (index_mib, before) = (router.report().index_bytes >> 20, quantile(&mut preparing, 0.5));
    println!("| `{policy}` | {workers} | {tokens} | {index_mib} | {p50:.1} | {p99:.1} | {before:.1} |");
    Ok(())
}

fn prepare(router: &Router, body: bytes::Bytes) -> anyhow::Result<Arc<Request>> {
    let (bytes, uri) = (body.len(), Uri::from_static("/v1/chat/completions"));
    Ok(router.prepare("id".into(), uri, HeaderMap::new(), MODEL.into(), Prompt::parse(Route::Chat, body)?, bytes))
}
