//! How fast the index takes blocks from KV events: parsing, the mirror, and the ledger under its lock.

use std::time::{Duration, Instant};

use rmp::encode::{write_array_len, write_map_len, write_nil, write_str, write_uint};

use super::table;
use crate::cache::events::Batch;
use crate::clock::Clock;
use crate::fleet::{Pool, WorkerSpec};
use crate::policy::{Limits, Runtime, Source, builtins};
use crate::routing::kv_events::CacheFeed;
use crate::routing::{Deployment, Router, Settings};

const WORKERS: u64 = 64;
/// Of each worker's cache. Once it is full, each batch evicts as many blocks as it stores.
const CACHE_BLOCKS: u64 = 8192;
const BLOCKS: u64 = 3_000_000;

pub fn run() -> anyhow::Result<()> {
    let columns = ["Tokens in a block", "Blocks in a batch", "Index MiB", "Blocks stored a second"];
    table(&format!("KV events from {WORKERS} workers with full caches, on one core"), &columns);
    let runtime = Runtime::new(Limits::default(), None)?;
    for (block_size, per_batch) in [(16, 1), (16, 64), (64, 64)] {
        let deployment = Deployment::open(&runtime, &Source::builtin(builtins::DEFAULT)?, serde_json::Map::new())?;
        let router = Router::new(Settings::default(), Clock::real(), 1, deployment)?;
        let mut feeds = Vec::new();
        for number in 0..WORKERS {
            let worker = router.add_worker(WorkerSpec::new(format!("worker-{number}:8000").parse()?, Pool::Regular))?;
            feeds.push(CacheFeed::new(router.clone(), worker));
        }
        let (mut spent, mut stored) = (Duration::ZERO, 0);
        for first in (0..BLOCKS / WORKERS).step_by(per_batch as usize) {
            for feed in &mut feeds {
                let payload = batch(first, per_batch, block_size)?;
                let started = Instant::now();
                let update = feed.apply(&Batch::parse(&payload).events);
                if first >= CACHE_BLOCKS {
                    (spent, stored) = (spent + started.elapsed(), stored + per_batch);
                }
                anyhow::ensure!(update.orphans + update.refused == 0, "blocks were left out");
            }
        }
        let (index_mib, rate) = (router.report().index_bytes >> 20, stored as f64 / spent.as_secs_f64());
        println!("| {block_size} | {per_batch} | {index_mib} | {rate:.0} |");
    }
    Ok(())
}

/// As vLLM encodes it. Every 256th block starts a prompt, and each eviction is an event of its own.
fn batch(first: u64, count: u64, block_size: u64) -> anyhow::Result<Vec<u8>> {
    let hash = |block: u64| (block + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let evicted = first.checked_sub(CACHE_BLOCKS).map_or(0..0, |oldest| oldest..oldest + count);
    let mut out = Vec::new();
    write_array_len(&mut out, 2)?;
    write_uint(&mut out, first)?;
    write_array_len(&mut out, evicted.clone().count() as u32 + 1)?;
    let start = |out: &mut Vec<u8>, kind, fields, blocks: std::ops::Range<u64>| {
        write_map_len(out, fields)?;
        ["type", kind, "medium", "GPU", "block_hashes"].iter().try_for_each(|word| write_str(out, word))?;
        write_array_len(out, blocks.clone().count() as u32)?;
        blocks.map(hash).try_for_each(|hash| write_uint(out, hash).map(drop))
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
    (0..count * block_size).try_for_each(|_| write_uint(&mut out, fastrand::u64(..150_000)).map(drop))?;
    Ok(out)
}
