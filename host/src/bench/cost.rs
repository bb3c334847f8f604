//! CPU time for each request and each streamed chunk, idle memory, and the routing lock's share.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::load::{Prompts, read_stream};
use super::process::Process;
use super::subject::{Running, Subject};
use super::table;
use super::workers::{Stream, Workers};

const SIZES: [usize; 4] = [1 << 10, 48 << 10, 480 << 10, 4800 << 10];
const CONNECTIONS: usize = 32;
/// Short, since a shared machine's speed can halve from one second to the next.
pub const RUN: Duration = Duration::from_millis(200);
pub const RUNS: usize = 40;
/// For figures that are all taken at the same time.
const LONG_RUN: Duration = Duration::from_secs(5);
const STREAMS: usize = 200;
const STREAM_RUNS: u32 = 6;
const STREAM: Stream = Stream { chunks: 300, gap_ms: 25 };

/// A router and its row of the table.
struct Measured {
    name: &'static str,
    router: Running,
    idle_mib: f64,
    by_size: [Spent; SIZES.len()],
    chunk_us: f64,
}

pub async fn run(subjects: &[Subject], workers: &Workers) -> anyhow::Result<()> {
    let columns = ["Router", "1 KiB", "48 KiB", "480 KiB", "4,800 KiB", "Chunk", "Idle MiB"];
    table("CPU µs for a request, by prompt size, and for a streamed chunk", &columns);
    let ours = &subjects[0];
    let variants = [ours.with_filters(), ours.with_tenant_log_and_cel(workers.addresses[0]), ours.bare_hyper()];
    let mut rows = Vec::new();
    for subject in subjects.iter().chain(&variants) {
        let router = subject.start(workers, &[]).await?;
        let idle_mib = router.resident_kib()? / 1024.0;
        rows.push(Measured { name: subject.name, router, idle_mib, by_size: Default::default(), chunk_us: 0.0 });
    }

    for (column, size) in SIZES.into_iter().enumerate() {
        let prompts = Prompts::new(size, None);
        // In turn, so that a slow spell of the machine falls on all of them. With the longest prompts a run takes seconds.
        let runs = if size > 1 << 20 { RUNS / 8 } else { RUNS };
        for _ in 0..runs {
            for row in &mut rows {
                row.by_size[column] += saturate(&row.router, &prompts, RUN).await?;
            }
        }
    }
    for _ in 0..STREAM_RUNS {
        for row in &mut rows {
            row.chunk_us += cpu_us_per_chunk(&row.router).await? / f64::from(STREAM_RUNS);
        }
    }

    for Measured { name, idle_mib, by_size, chunk_us, .. } in rows {
        let cells = by_size.map(|spent| format!("{:.1}", spent.per_request())).join(" | ");
        println!("| {name} | {cells} | {chunk_us:.1} | {idle_mib:.0} |");
    }
    Ok(())
}

/// The part of a request's CPU time in which no other request can be decided.
pub async fn lock(subject: &Subject, workers: &Workers) -> anyhow::Result<()> {
    let columns = ["Rules", "Prompt", "CPU µs", "µs to decide", "µs alone", "Share", "Ceiling, requests a second"];
    table("Decisions that exclude each other, with the gateway on two cores", &columns);
    let [short, long, ..] = SIZES;
    let cases = [
        (subject.clone(), short),
        (subject.clone(), long),
        (subject.with_admission(""), short),
        // One long prompt fills a worker by the default rule, and requests that are held are decided in order.
        (subject.with_admission("--filter-set max_in_flight=1000"), long),
    ];
    for (subject, size) in cases {
        let router = subject.on_both_cores().start(workers, &[]).await?;
        let spent = saturate(&router, &Prompts::new(size, None), LONG_RUN).await?;
        let cpu_us = spent.per_request();
        let alone_us = router.metric("pointsman_decision_locked_seconds_total").await? * 1e6 / spent.served;
        let took_us = router.metric("pointsman_decision_duration_seconds_sum").await? * 1e6 / spent.served;
        let figures = format!("{cpu_us:.0} | {took_us:.1} | {alone_us:.1} | {:.1}%", alone_us / cpu_us * 100.0);
        println!("| {} | {} KiB | {figures} | {:.0} |", subject.name, size >> 10, 1e6 / alone_us);
    }
    Ok(())
}

/// Both processes are measured under the same load.
pub async fn behind_envoy(subjects: &[Subject; 2], workers: &Workers) -> anyhow::Result<()> {
    let columns = ["Set-up", "Picker, 1 KiB", "Envoy, 1 KiB", "Picker, chunk", "Envoy, chunk"];
    table("CPU µs for a request and for a streamed chunk, as an endpoint picker", &columns);
    for subject in subjects {
        let router = subject.start(workers, &[]).await?;
        let prompts = Prompts::new(SIZES[0], None);
        let envoy_us = || router.envoy.as_ref().map_or(Ok(0.0), Process::cpu_us);
        let before = envoy_us()?;
        let Spent { cpu_us, served } = saturate(&router, &prompts, LONG_RUN).await?;
        let picker_us = cpu_us / served;
        let between = envoy_us()?;
        let chunk_us = cpu_us_per_chunk(&router).await?;
        let chunks = (STREAMS * STREAM.chunks) as f64;
        let of_request = (between - before) / served;
        let of_chunk = (envoy_us()? - between) / chunks;
        println!("| {} | {picker_us:.0} | {of_request:.0} | {chunk_us:.1} | {of_chunk:.1} |", subject.name);
    }
    Ok(())
}

#[derive(Clone, Copy, Default, derive_more::AddAssign)]
pub struct Spent {
    cpu_us: f64,
    served: f64,
}

impl Spent {
    pub fn per_request(self) -> f64 {
        self.cpu_us / self.served
    }
}

pub async fn saturate(router: &Running, prompts: &Prompts, time: Duration) -> anyhow::Result<Spent> {
    let before = router.process.cpu_us()?;
    let served = router.client.saturate(prompts, CONNECTIONS, time).await?;
    Ok(Spent { cpu_us: router.process.cpu_us()? - before, served })
}

async fn cpu_us_per_chunk(router: &Running) -> anyhow::Result<f64> {
    let prompts = Prompts::new(64, Some(STREAM));
    let before = router.process.cpu_us()?;
    try_join_all((0..STREAMS).map(async |_| read_stream(router.client.open(&prompts).await?, STREAM).await)).await?;
    Ok((router.process.cpu_us()? - before) / (STREAMS * STREAM.chunks) as f64)
}
