//! The latency that a router adds to a direct connection, at a fixed rate.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::load::{Client, Prompts};
use super::subject::Subject;
use super::workers::Workers;
use super::{quantile, table};

const EVERY: Duration = Duration::from_millis(2);
const REQUESTS: usize = 5000;

pub async fn run(subjects: &[Subject], workers: &Workers) -> anyhow::Result<()> {
    table("Latency in µs at 500 requests a second, 1 KiB prompts", &["Router", "p50", "p99", "Added p50", "Added p99"]);
    let direct = measure(&Client::new(&workers.addresses[0].to_string())?).await?;
    println!("| none | {:.0} | {:.0} | | |", direct[0], direct[1]);
    for subject in subjects {
        let [p50, p99] = measure(&subject.start(workers, &[]).await?.client).await?;
        println!("| {} | {p50:.0} | {p99:.0} | {:.0} | {:.0} |", subject.name, p50 - direct[0], p99 - direct[1]);
    }
    Ok(())
}

/// Each request leaves on time, whether or not the one before it is back.
async fn measure(client: &Client) -> anyhow::Result<[f64; 2]> {
    let prompts = Prompts::new(1 << 10, None);
    let ticks = stream::unfold(tokio::time::interval(EVERY), async |mut ticks| Some((ticks.tick().await, ticks)));
    let timed = async |_| {
        let sent = Instant::now();
        client.chat(&prompts).await.map(|_| sent.elapsed().as_secs_f64() * 1e6)
    };
    let mut times: Vec<f64> = ticks.take(REQUESTS).map(timed).buffer_unordered(REQUESTS).try_collect().await?;
    Ok([0.5, 0.99].map(|share| quantile(&mut times, share)))
}
