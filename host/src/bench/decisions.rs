//! The time of a whole decision: loads, index lookup, the policy's call, the reservation and the record.

use std::collections::VecDeque;
use std::time::Instant;

use pointsman_core::cluster::settings::Settings;
use pointsman_core::types::Tokens;
use pointsman_protocol::prompt::Route;
use pointsman_wasm::{Limits, Runtime, builtins};

use super::load::Prompts;
use super::rig::Rig;
use super::workers::Stream;
use super::{quantile, table};

const SAMPLES: usize = 20_000;
const BYTES_PER_TOKEN: usize = 4;
/// Requests in flight on each worker, so that the loads differ as they do in use.
const IN_FLIGHT: usize = 4;

pub fn run() -> anyhow::Result<()> {
    let columns = ["Policy", "Workers", "Prompt tokens", "Index MiB", "p50", "p99", "Scanning and hashing"];
    table("µs for a decision, and for the work on the prompt that comes before it", &columns);
    let runtime = Runtime::new(Limits::default(), None)?;
    for workers in [64, 1024, 10_240] {
        measure(&runtime, "prefix_hash", workers, 256, false)?;
    }
    for (workers, tokens) in [(64, 12_000), (1024, 12_000), (10_240, 12_000), (64, 120_000)] {
        measure(&runtime, builtins::DEFAULT_POLICY, workers, tokens, true)?;
    }
    Ok(())
}

fn measure(runtime: &Runtime, policy: &str, workers: usize, tokens: usize, fill: bool) -> anyhow::Result<()> {
    // Workers that never evict, or the index would free itself before it was full.
    let settings = Settings { worker_cache_tokens: Tokens(1 << 50), ..Settings::default() };
    let full = settings.index_bytes / 100 * 99;
    let rig = Rig::new(runtime, policy, settings, workers)?;
    let prompts = Prompts::new(tokens * BYTES_PER_TOKEN, Some(Stream { chunks: 1, gap_ms: 0 }));
    let mut in_flight = VecDeque::new();
    let mut one = || {
        let body = prompts.next();
        let began = Instant::now();
        let request = rig.prepare(Route::Chat, body, Default::default())?;
        let prepared = Instant::now();
        let mut reservation = rig.place(request)?;
        let times = [prepared.elapsed(), prepared - began].map(|time| time.as_secs_f64() * 1e6);
        reservation.first_token();
        in_flight.push_back(reservation);
        in_flight.drain(..in_flight.len().saturating_sub(workers * IN_FLIGHT));
        anyhow::Ok(times)
    };
    // Warming up also fills the buffer of records, so that each new one pays for dropping an old one.
    let mut rounds = 0;
    while rounds == 0 || (fill && rig.router.cluster().report().index_bytes < full) {
        rounds += 1;
        for _ in 0..SAMPLES / 2 {
            one()?;
        }
    }
    let mut deciding = Vec::new();
    let mut preparing = Vec::new();
    for _ in 0..SAMPLES {
        let [decide, prepare] = one()?;
        deciding.push(decide);
        preparing.push(prepare);
    }
    let [p50, p99] = [0.5, 0.99].map(|share| quantile(&mut deciding, share));
    let index_mib = rig.router.cluster().report().index_bytes >> 20;
    let before = quantile(&mut preparing, 0.5);
    println!("| `{policy}` | {workers} | {tokens} | {index_mib} | {p50:.1} | {p99:.1} | {before:.1} |");
    Ok(())
}
