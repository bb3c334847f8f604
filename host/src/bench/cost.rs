//! CPU time for each request and each streamed chunk, idle memory, and the routing lock's share.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::load::{Prompts, read_stream};
use super::subject::{Running, Subject};
use super::workers::{Stream, Workers};
use super::{quantile, table};

const SIZES: [usize; 4] = [1 << 10, 48 << 10, 480 << 10, 4800 << 10];
const CONNECTIONS: usize = 32;
const RUN: Duration = Duration::from_secs(1);
const RUNS: usize = 5;
const STREAMS: usize = 200;
const STREAM: Stream = Stream { chunks: 300, gap_ms: 25 };

pub async fn run(subjects: &[Subject], workers: &Workers) -> anyhow::Result<()> {
    let columns = ["Router", "1 KiB", "48 KiB", "480 KiB", "4,800 KiB", "Chunk", "Idle MiB"];
    table("CPU µs for a request, by prompt size, and for a streamed chunk", &columns);
    let (mut routers, filtered) = (Vec::new(), subjects[0].with_filters());
    let compared = || subjects.iter().chain([&filtered]);
    for subject in compared() {
        let router = subject.start(workers, &[]).await?;
        routers.push((router.resident_kib()? / 1024.0, router, SIZES.map(|_| Vec::new())));
    }
    for (column, size) in SIZES.into_iter().enumerate() {
        let prompts = Prompts::new(size, None);
        // In turn, so that a slow spell of the machine falls on all of them.
        for _ in 0..RUNS {
            for (_, router, runs) in &mut routers {
                runs[column].push(cpu_us_per_request(router, &prompts).await?.0);
            }
        }
    }
    for (subject, (idle_mib, router, runs)) in compared().zip(routers) {
        let cells = runs.map(|mut runs| format!("{:.0}", quantile(&mut runs, 0.5))).join(" | ");
        println!("| {} | {cells} | {:.1} | {idle_mib:.0} |", subject.name, cpu_us_per_chunk(&router).await?);
    }

    let columns = ["Prompt", "CPU µs", "µs to decide", "µs under the lock", "Share", "Ceiling, requests a second"];
    table("The routing lock, with the gateway on two cores", &columns);
    for size in &SIZES[..2] {
        let router = subjects[0].on_both_cores().start(workers, &[]).await?;
        let (cpu_us, served) = cpu_us_per_request(&router, &Prompts::new(*size, None)).await?;
        let locked_us = router.metric("pointsman_decision_locked_seconds_total").await? * 1e6 / served;
        let took_us = router.metric("pointsman_decision_duration_seconds_sum").await? * 1e6 / served;
        let (share, ceiling) = (locked_us / cpu_us * 100.0, 1e6 / locked_us);
        println!("| {} KiB | {cpu_us:.0} | {took_us:.1} | {locked_us:.1} | {share:.0}% | {ceiling:.0} |", size >> 10);
    }
    Ok(())
}

/// And the number of requests.
async fn cpu_us_per_request(router: &Running, prompts: &Prompts) -> anyhow::Result<(f64, f64)> {
    let before = router.cpu_us()?;
    let served = router.client.saturate(prompts, CONNECTIONS, RUN).await?;
    Ok(((router.cpu_us()? - before) / served, served))
}

async fn cpu_us_per_chunk(router: &Running) -> anyhow::Result<f64> {
    let (prompts, before) = (Prompts::new(64, Some(STREAM)), router.cpu_us()?);
    try_join_all((0..STREAMS).map(async |_| read_stream(router.client.open(&prompts).await?, STREAM).await)).await?;
    Ok((router.cpu_us()? - before) / (STREAMS * STREAM.chunks) as f64)
}
