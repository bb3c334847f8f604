//! What a slow policy does to running streams, the health route and the admin port, and what a second core gives it.

use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use super::load::{Client, Prompts, read_stream};
use super::subject::Subject;
use super::workers::{Stream, Workers};
use super::{quantile, table};

const STREAM: Stream = Stream { chunks: 400, gap_ms: 20 };
const STREAMS: usize = 20;
const BUSY_FOR: Duration = Duration::from_secs(5);

pub async fn run(subject: &Subject, workers: &Workers, policy: &Path) -> anyhow::Result<()> {
    beside_streams(subject, workers, policy).await?;
    on_two_cores(&subject.on_both_cores(), workers, policy).await
}

async fn beside_streams(subject: &Subject, workers: &Workers, policy: &Path) -> anyhow::Result<()> {
    let columns = ["CPU for a decision", "Decisions a second", "Longest pause in a stream", "/health p99", "Admin p99"];
    table("A policy kept busy beside streams of a chunk every 20 ms; times in ms", &columns);
    for burn_ms in [0, 80] {
        let flags = ["--policy", &policy.to_string_lossy(), "--policy-set", &format!("select=burn {burn_ms}")];
        let router = subject.start(workers, &flags).await?;
        let streamed = Prompts::new(64, Some(STREAM));
        let plain = Prompts::new(64, None);
        let open = try_join_all((0..STREAMS).map(|_| router.client.open(&streamed))).await?;
        let (mut pauses, served, health, admin) = tokio::try_join!(
            try_join_all(open.into_iter().map(|response| read_stream(response, STREAM))),
            router.client.saturate(&plain, 4, BUSY_FOR),
            p99_ms(&router.client, "/health"),
            p99_ms(&router.admin, "/admin/policy"),
        )?;
        let rate = served / BUSY_FOR.as_secs_f64();
        let pause = quantile(&mut pauses, 1.0);
        println!("| {burn_ms} | {rate:.0} | {pause:.0} | {health:.1} | {admin:.1} |");
    }
    Ok(())
}

async fn on_two_cores(subject: &Subject, workers: &Workers, policy: &Path) -> anyhow::Result<()> {
    table("A policy that takes 2 ms of CPU, with the gateway on two cores", &["Policy", "Decisions a second"]);
    let policy = policy.to_string_lossy();
    let slow = ["--policy", &policy, "--policy-set", "select=burn 2"];
    let stateless = [&slow[..], &["--policy-set", "configure=declare stateless"]].concat();
    for (name, flags) in [("Keeps state", &slow[..]), ("Stateless", &stateless)] {
        let router = subject.start(workers, flags).await?;
        let served = router.client.saturate(&Prompts::new(64, None), 8, BUSY_FOR).await?;
        println!("| {name} | {:.0} |", served / BUSY_FOR.as_secs_f64());
    }
    Ok(())
}

async fn p99_ms(client: &Client, path: &str) -> anyhow::Result<f64> {
    let began = Instant::now();
    let mut times = Vec::new();
    while began.elapsed() < BUSY_FOR {
        let sent = Instant::now();
        client.get(path).await?;
        times.push(sent.elapsed().as_secs_f64() * 1e3);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(quantile(&mut times, 0.99))
}
