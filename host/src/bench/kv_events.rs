//! How fast the index takes blocks from KV events: parsing, the mirror, and the shared view under its lock.

use std::time::{Duration, Instant};

use rmp::encode::{write_array_len, write_map_len, write_nil, write_str, write_uint};

use super::rig::Rig;
use super::workers::MODEL;
use super::{quantile, table};
use pointsman_core::cluster::CacheFeed;
use pointsman_core::cluster::settings::Settings;
use pointsman_protocol::kv_events::Batch;
use pointsman_protocol::prompt::Route;
use pointsman_wasm::{Limits, Runtime, builtins};

const WORKERS: u64 = 64;
/// Of each worker's cache. Once it is full, each batch evicts as many blocks as it stores.
const CACHE_BLOCKS: u64 = 8192;
const BLOCKS: u64 = 3_000_000;

pub fn run() -> anyhow::Result<()> {
    let columns = ["Tokens in a block", "Blocks in a batch", "Index MiB", "Blocks stored a second"];
    table(&format!("KV events from {WORKERS} workers with full caches, on one core"), &columns);
    let runtime = Runtime::new(Limits::default(), None)?;
    for (block_size, per_batch) in [(16, 1), (16, 64), (64, 64)] {
        let rig = Rig::new(&runtime, builtins::DEFAULT_POLICY, Settings::default(), WORKERS as usize)?;
        let mut feeds = feeds(&rig);
        let mut spent = Duration::ZERO;
        let mut stored = 0;
        for first in (0..BLOCKS / WORKERS).step_by(per_batch as usize) {
            for feed in &mut feeds {
                let payload = batch(first, &random_tokens(per_batch * block_size), block_size)?;
                let started = Instant::now();
                let update = feed.apply(&Batch::parse(&payload).events);
                if first >= CACHE_BLOCKS {
                    spent += started.elapsed();
                    stored += per_batch;
                }
                anyhow::ensure!(update.orphans + update.refused == 0, "blocks were left out");
            }
        }
        let index_mib = rig.router.cluster().report().index_bytes >> 20;
        let rate = stored as f64 / spent.as_secs_f64();
        println!("| {block_size} | {per_batch} | {index_mib} | {rate:.0} |");
    }
    cached_prompt(&runtime)
}

fn random_tokens(count: u64) -> Vec<u64> {
    (0..count).map(|_| fastrand::u64(..150_000)).collect()
}

fn feeds(rig: &Rig) -> Vec<CacheFeed> {
    rig.workers.iter().map(|worker| CacheFeed::new(rig.router.cluster().clone(), worker.clone())).collect()
}

/// Decides again and again on one long prompt that every worker has.
fn cached_prompt(runtime: &Runtime) -> anyhow::Result<()> {
    table(
        "µs for a decision on a cached prompt of 131,072 tokens, 8 workers",
        &["KV events", "To decide", "Under the lock", "With the lookup"],
    );
    let tokens = random_tokens(CACHE_BLOCKS * 16);
    let body = serde_json::json!({"model": MODEL, "prompt": tokens}).to_string();
    for has_events in [false, true] {
        let rig = Rig::new(runtime, builtins::DEFAULT_POLICY, Settings::default(), 8)?;
        let mut feeds = if has_events { feeds(&rig) } else { Vec::new() };
        for feed in &mut feeds {
            feed.set_live(true);
            feed.begin();
            feed.apply(&Batch::parse(&batch(0, &tokens, 16)?).events);
        }
        let request = rig.prepare(Route::Completions, body.clone().into(), Default::default())?;
        let mut locked = Vec::new();
        let mut whole = Vec::new();
        let mut deciding = Vec::new();
        for _ in 0..2000 {
            let before = rig.decisions_us();
            let began = Instant::now();
            let mut reservation = rig.place(request.clone())?;
            whole.push(began.elapsed().as_secs_f64() * 1e6);
            let after = rig.decisions_us();
            deciding.push(after.deciding - before.deciding);
            locked.push(after.locked - before.locked);
            reservation.first_token();
        }
        let cached = rig.router.decisions().newest(1)[0].summary().cached_tokens;
        anyhow::ensure!(cached > Some(130_000), "the prompt was not found in the cache");
        println!(
            "| {} | {:.1} | {:.1} | {:.1} |",
            if has_events { "Yes" } else { "No" },
            quantile(&mut deciding, 0.5),
            quantile(&mut locked, 0.5),
            quantile(&mut whole, 0.5)
        );
    }
    Ok(())
}

/// As vLLM encodes it. Every 256th block starts a prompt, and each eviction is an event of its own.
fn batch(first: u64, tokens: &[u64], block_size: u64) -> anyhow::Result<Vec<u8>> {
    let count = tokens.len() as u64 / block_size;
    let hash = |block: u64| (block + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let evicted = first.checked_sub(CACHE_BLOCKS).map_or(0..0, |oldest| oldest..oldest + count);
    let mut out = Vec::new();
    write_array_len(&mut out, 2)?;
    write_uint(&mut out, first)?;
    write_array_len(&mut out, evicted.clone().count() as u32 + 1)?;
    let start = |out: &mut Vec<u8>, kind, fields, blocks: std::ops::Range<u64>| {
        write_map_len(out, fields)?;
        for word in ["type", kind, "medium", "GPU", "block_hashes"] {
            write_str(out, word)?;
        }
        write_array_len(out, blocks.clone().count() as u32)?;
        for block in blocks {
            write_uint(out, hash(block))?;
        }
        anyhow::Ok(())
    };
    for block in evicted {
        start(&mut out, "BlockRemoved", 3, block..block + 1)?;
    }
    start(&mut out, "BlockStored", 6, first..first + count)?;
    write_str(&mut out, "parent_block_hash")?;
    match first % 256 {
        0 => write_nil(&mut out)?,
        _ => _ = write_uint(&mut out, hash(first - 1))?,
    }
    write_str(&mut out, "block_size")?;
    write_uint(&mut out, block_size)?;
    write_str(&mut out, "token_ids")?;
    write_array_len(&mut out, (count * block_size) as u32)?;
    for &token in tokens {
        write_uint(&mut out, token)?;
    }
    Ok(out)
}
