//! Plays a trace, or agents, through each router's real binary, in front of the simulator's engines.

use std::path::PathBuf;

use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pointsman_protocol::reply::Meter;
use pointsman_sim::arrivals::Arrivals;
use pointsman_sim::figures::{self, Figures, Outcome, Served};
use pointsman_sim::trace::{self, Hints, Row};
use pointsman_sim::{EngineModel, Workload, client};
use tokio::time::{Instant, sleep_until};

use super::engines::{self, FastClock};
use super::load::Client;
use super::subject::Subject;
use super::table;
use super::workers::{MODEL, Workers};

#[derive(Args)]
pub struct ReplayArgs {
    /// The trace that the replay and agents sections play [default: a made-up workload]
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Their engines [default: 8, and for agents 4]
    #[arg(long)]
    workers: Option<usize>,
    /// How many agents there are
    #[arg(long, default_value_t = 64)]
    agents: usize,
    /// How many times faster than life they run [default: 10, and for agents 40]
    #[arg(long)]
    speed: Option<f64>,
}

pub async fn run(subjects: &[Subject], args: &ReplayArgs, is_for_agents: bool) -> anyhow::Result<()> {
    let (count, speed, workload) = if is_for_agents { (4, 40.0, Workload::Coding) } else { (8, 10.0, Workload::Chat) };
    let speed = args.speed.unwrap_or(speed);
    let (count, hints) = (args.workers.unwrap_or(count), Hints { is_for_agents, ..Hints::default() });
    let recorded = args.trace.as_deref().map(|path| trace::read(path, hints)).transpose()?;
    let rows: &[Row] = recorded.map_or_else(|| workload.rows(500 * count, count, 1.0, 1), |trace| trace.rows).leak();
    let model = EngineModel { cache_tokens: if is_for_agents { 512_000 } else { 1_024_000 }, ..EngineModel::default() };
    let columns =
        ["Router", "Hit rate", "First token, mean", "p99", "Longest", "Total, mean", "Requests a minute", "Failed"];
    table(&format!("{} requests on {count} modelled engines; times in the model's seconds", rows.len()), &columns);
    for subject in subjects.iter().filter_map(|subject| subject.for_routing(speed, is_for_agents.then_some(model))) {
        let clock = FastClock { origin: Instant::now(), speed };
        let workers = Workers::with(count, || engines::routes(model, rows, clock)).await?;
        let router = subject.start(&workers, &[]).await?;
        let arrivals =
            if is_for_agents { Arrivals::by_agents(rows, args.agents, model) } else { Arrivals::as_recorded(rows) };
        let clock = FastClock { origin: Instant::now(), ..clock };
        let outcomes = play(&router.client, rows, arrivals, clock).await;
        print(subject.name, rows, &outcomes, Some(clock.now_ms()));
    }
    print("One unbounded cache, and no queue", rows, &figures::limit(model, rows), None);
    Ok(())
}

fn print(name: &str, rows: &[Row], outcomes: &[Outcome], duration_ms: Option<f64>) {
    let Some(Figures { hit_rate, ttft_ms, total_ms, .. }) = Figures::of(rows.iter().zip(outcomes)) else {
        return println!("| {name} | nothing was served |");
    };
    let times =
        [ttft_ms.mean, ttft_ms.p99, ttft_ms.max, total_ms.mean].map(|ms| format!("{:.2}", ms / 1e3)).join(" | ");
    let served = outcomes.iter().filter(|it| it.served.is_some()).count();
    let rate = duration_ms.map(|ms| format!("{:.1}", served as f64 * 60e3 / ms)).unwrap_or_default();
    println!("| {name} | {hit_rate:.3} | {times} | {rate} | {} |", rows.len() - served);
}

async fn play(router: &Client, rows: &[Row], mut arrivals: Arrivals, clock: FastClock) -> Vec<Outcome> {
    let (mut outcomes, mut running) = (vec![Outcome::default(); rows.len()], FuturesUnordered::new());
    while arrivals.next_ms().is_some() || !running.is_empty() {
        tokio::select! {
            () = sleep_until(clock.instant(arrivals.next_ms())) => {
                running.extend(arrivals.pop().map(|at| async move { (at, send(router, at, &rows[at], clock).await) }));
            }
            Some((at, outcome)) = running.next() => {
                outcomes[at] = outcome;
                arrivals.answered(at, clock.now_ms());
            }
        }
    }
    outcomes
}

async fn send(router: &Client, number: usize, row: &Row, clock: FastClock) -> Outcome {
    let arrived_ms = clock.now_ms();
    let served = async {
        let mut response =
            router.send(client::body(number, row, MODEL, true).into(), client::headers(row)).await.ok()?;
        let (mut meter, mut ttft_ms) = (Meter::new(true), None);
        while let Some(chunk) = response.chunk().await.ok()? {
            if meter.feed(&chunk) {
                ttft_ms = Some(clock.now_ms() - arrived_ms);
            }
        }
        let cached_tokens = meter.usage().cached.map(|tokens| tokens as u32);
        meter.done().then(|| Served {
            worker: 0,
            cached_tokens,
            output_tokens: row.output_tokens,
            ttft_ms,
            total_ms: clock.now_ms() - arrived_ms,
        })
    };
    Outcome { arrived_ms, served: served.await }
}
