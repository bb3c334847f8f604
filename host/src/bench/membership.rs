//! The time to add a worker over the admin port, in a small fleet and in a large one.

use std::time::Instant;

use serde_json::json;

use super::subject::Subject;
use super::workers::Workers;
use super::{quantile, table};

const SAMPLES: usize = 200;

pub async fn run(subject: &Subject, workers: &Workers) -> anyhow::Result<()> {
    table("µs to add a worker, probe included", &["Workers in the fleet", "p50", "p99"]);
    let engines = Workers::start(10).await?;
    let newcomer = Workers::start(1).await?.addresses[0];
    for ranks in [0, 1000] {
        let router = subject.start(workers, &["--disable-load-monitoring", "--disable-kv-events"]).await?;
        if ranks > 0 {
            for engine in &engines.addresses {
                router.admin.post("/workers", &json!({"url": engine, "ranks": format!("0-{}", ranks - 1)})).await?;
            }
        }
        let mut times = Vec::new();
        for _ in 0..SAMPLES {
            let began = Instant::now();
            router.admin.post("/workers", &json!({"url": newcomer})).await?;
            times.push(began.elapsed().as_secs_f64() * 1e6);
            router.admin.post(&format!("/remove_worker?url={newcomer}"), &json!({})).await?;
        }
        let size = workers.addresses.len() + engines.addresses.len() * ranks;
        println!("| {size} | {:.0} | {:.0} |", quantile(&mut times, 0.5), quantile(&mut times, 0.99));
    }
    Ok(())
}
