//! Plays a trace, or agents, through each router's real binary, in front of the simulator's engines.

use std::path::PathBuf;

use clap::Args;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use pointsman_protocol::reply::Meter;
use pointsman_sim::arrivals::{Agents, Arrivals};
use pointsman_sim::figures::{self, Figures, Outcome, Served};
use pointsman_sim::trace::{self, Hints, Row};
use pointsman_sim::{EngineModel, Workload, client};
use tokio::time::{Instant, sleep_until};

use super::engines::{self, FastClock};
use super::load::Client;
use super::subject::{Running, Subject};
use super::table;
use super::workers::{MODEL, Workers};

#[derive(Args)]
pub struct ReplayArgs {
    /// The trace that the replay, replicas and agents sections play [default: a made-up workload]
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Only its first so many requests
    #[arg(long)]
    requests: Option<usize>,
    /// Their engines [default: 8, and for agents 4]
    #[arg(long)]
    workers: Option<usize>,
    /// How many agents there are
    #[arg(long, default_value_t = 64)]
    agents: usize,
    /// Cut the agents' longer pauses to this
    #[arg(long)]
    max_pause_secs: Option<f64>,
    /// How many times faster than life they run [default: 10, and for agents 40]
    #[arg(long)]
    speed: Option<f64>,
}

const COLUMNS: [&str; 8] =
    ["Router", "Hit rate", "First token, mean", "p99", "Longest", "Total, mean", "Requests a minute", "Failed"];

/// What is played, and on what.
pub struct Scene {
    rows: &'static [Row],
    workers: usize,
    model: EngineModel,
    pub speed: f64,
    agents: Option<Agents>,
}

impl Scene {
    /// Starts its table.
    pub fn new(args: &ReplayArgs, is_for_agents: bool) -> anyhow::Result<Self> {
        let (workers, speed, workload) =
            if is_for_agents { (4, 40.0, Workload::Coding) } else { (8, 10.0, Workload::Chat) };
        let workers = args.workers.unwrap_or(workers);
        let hints = Hints { is_for_agents, requests: args.requests, ..Hints::default() };
        let recorded = args.trace.as_deref().map(|path| trace::read(path, hints)).transpose()?;
        let made_up = || workload.rows(args.requests.unwrap_or(500 * workers), workers, 1.0, 1);
        let rows: &[Row] = recorded.map_or_else(made_up, |trace| trace.rows).leak();
        table(
            &format!("{} requests on {workers} modelled engines; times in the model's seconds", rows.len()),
            &COLUMNS,
        );
        let max_pause_ms = args.max_pause_secs.map(|seconds| seconds * 1e3);
        Ok(Self {
            rows,
            workers,
            model: EngineModel {
                cache_tokens: if is_for_agents { 512_000 } else { 1_024_000 },
                ..EngineModel::default()
            },
            speed: args.speed.unwrap_or(speed),
            agents: is_for_agents.then_some(Agents { count: args.agents, max_pause_ms }),
        })
    }

    /// Prints a row for so many of that router on new engines. Each request goes to one of them at random.
    pub async fn play(&self, name: &str, subject: &Subject, replicas: usize, flags: &[&str]) -> anyhow::Result<()> {
        let Self { rows, model, speed, .. } = *self;
        let clock = FastClock { origin: Instant::now(), speed };
        let workers = Workers::with(self.workers, || engines::routes(model, rows, clock)).await?;
        let mut routers = Vec::new();
        for _ in 0..replicas {
            routers.push(subject.start(&workers, flags).await?);
        }
        let arrivals = match self.agents {
            Some(agents) => Arrivals::by_agents(rows, agents, model),
            None => Arrivals::as_recorded(rows),
        };
        let clock = FastClock { origin: Instant::now(), ..clock };
        let outcomes = play(&routers, rows, arrivals, clock).await;
        print(name, rows, &outcomes, Some(clock.now_ms()));
        Ok(())
    }
}

pub async fn run(subjects: &[Subject], args: &ReplayArgs, is_for_agents: bool) -> anyhow::Result<()> {
    let scene = Scene::new(args, is_for_agents)?;
    for subject in
        subjects.iter().filter_map(|subject| subject.for_routing(scene.speed, is_for_agents.then_some(scene.model)))
    {
        scene.play(subject.name, &subject, 1, &[]).await?;
    }
    print("One unbounded cache, and no queue", scene.rows, &figures::limit(scene.model, scene.rows, &[]), None);
    Ok(())
}

fn print(name: &str, rows: &[Row], outcomes: &[Outcome], duration_ms: Option<f64>) {
    let Some(Figures { hit_rate, ttft_ms, total_ms, .. }) = Figures::of(rows.iter().zip(outcomes)) else {
        return println!("| {name} | nothing was served |");
    };
    let times =
        [ttft_ms.mean, ttft_ms.p99, ttft_ms.max, total_ms.mean].map(|ms| format!("{:.2}", ms / 1e3)).join(" | ");
    let served = outcomes.iter().filter(|outcome| outcome.served.is_some()).count();
    let rate = duration_ms.map(|ms| format!("{:.1}", served as f64 * 60e3 / ms)).unwrap_or_default();
    println!("| {name} | {hit_rate:.3} | {times} | {rate} | {} |", rows.len() - served);
}

async fn play(routers: &[Running], rows: &[Row], mut arrivals: Arrivals, clock: FastClock) -> Vec<Outcome> {
    let mut outcomes = vec![Outcome::default(); rows.len()];
    let mut running = FuturesUnordered::new();
    let mut rng = fastrand::Rng::with_seed(1);
    while arrivals.next_ms().is_some() || !running.is_empty() {
        tokio::select! {
            () = sleep_until(clock.instant(arrivals.next_ms())) => {
                let router = &routers[rng.usize(..routers.len())].client;
                if let Some(at) = arrivals.pop() {
                    running.push(async move { (at, send(router, at, &rows[at], clock).await) });
                }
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
        let mut meter = Meter::new(true);
        let mut ttft_ms = None;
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
