//! Polls the engines for their own view of their load: each engine that is up, once for all its ranks.

mod ranks;
mod report;
mod samples;
mod source;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

pub(super) use ranks::count_ranks;
use report::{Figures, Report};
pub(super) use source::Miss;
use source::Source;

use crate::fleet::{Reading, Roster, Worker};
use crate::net::{EngineClient, raise_open_file_limit};
use crate::routing::Router;

/// How soon a change of the fleet is noticed.
const TICK: Duration = Duration::from_millis(100);
/// Enough for 1,000 engines a second that each take 100 ms to answer.
const CONCURRENT_POLLS: usize = 128;
/// A report outlasts two polls that fail, and a slow answer to the third.
const LIFE_INTERVALS: u32 = 3;
const LIFE_SLACK: Duration = Duration::from_secs(2);
/// Polls may use this fraction of the limit on open files: half of what clients leave free.
const FILES_DIVISOR: usize = 16;

struct Polls {
    router: Arc<Router>,
    client: EngineClient,
    interval: Duration,
    turns: Semaphore,
    files: usize,
}

/// What the task of one engine is to do.
#[derive(Clone)]
struct Job {
    /// Never empty.
    workers: Arc<[Arc<Worker>]>,
    keep_alive: bool,
}

/// Polls whatever is in the fleet, from now on.
pub fn start(router: Arc<Router>, client: EngineClient, interval: Duration) {
    let files = (raise_open_file_limit() / FILES_DIVISOR).max(1);
    let turns = Semaphore::new(CONCURRENT_POLLS.min(files));
    tokio::spawn(Arc::new(Polls { router, client, interval, turns, files }).run());
}

/// The workers of each engine that is up, by the engine's address in memory.
fn by_engine(roster: &Roster) -> HashMap<usize, Vec<Arc<Worker>>> {
    let mut engines: HashMap<_, Vec<_>> = HashMap::new();
    for worker in roster.workers.iter().filter(|worker| worker.engine.state().health.is_up()) {
        engines.entry(Arc::as_ptr(&worker.engine).addr()).or_default().push(worker.clone());
    }
    engines
}

impl Polls {
    /// An engine that goes down loses its task, and with it what was remembered of its routes.
    async fn run(self: Arc<Self>) {
        let mut tasks: HashMap<usize, (watch::Sender<Job>, AbortOnDropHandle<()>)> = HashMap::new();
        loop {
            let roster = self.router.fleet.roster();
            let engines = by_engine(&roster);
            tasks.retain(|key, _| engines.contains_key(key));
            let keep_alive = engines.len() <= self.files;
            for (key, workers) in engines {
                let job = Job { workers: workers.into(), keep_alive };
                let (jobs, _) = tasks.entry(key).or_insert_with(|| {
                    let (jobs, received) = watch::channel(job.clone());
                    (jobs, AbortOnDropHandle::new(tokio::spawn(self.clone().follow(received))))
                });
                jobs.send_replace(job);
            }
            sleep(TICK).await;
            while Arc::ptr_eq(&roster, &self.router.fleet.roster()) {
                sleep(TICK).await;
            }
        }
    }

    async fn follow(self: Arc<Self>, jobs: watch::Receiver<Job>) {
        let mut source = Source::new(self.client.clone());
        // Engines that come up together are polled together only once.
        let mut phase = fastrand::f64();
        loop {
            let turn = self.turns.acquire().await;
            let (started, job) = (Instant::now(), jobs.borrow().clone());
            self.poll(&mut source, job).await;
            drop(turn);
            let pause = source.pause(self.interval);
            let early = self.interval.mul_f64(std::mem::take(&mut phase));
            sleep_until(if source.misses == 0 { started + pause - early } else { Instant::now() + pause }).await;
        }
    }

    async fn poll(&self, source: &mut Source, Job { workers, keep_alive }: Job) {
        let engine = &workers[0].engine;
        self.router.poll_begins(&workers);
        let result = source.poll(&workers[0], keep_alive).await;
        match &result {
            Ok(report) => self.record(&workers, report),
            Err(Miss::Absent) if source.misses == 1 => tracing::info!(
                worker = %engine.base,
                "the engine reports no load, so only the gateway's own counts are used; \
                 llama.cpp needs --metrics, and an older SGLang --enable-metrics"
            ),
            Err(Miss::Failed(cause)) if source.misses == LIFE_INTERVALS => {
                tracing::warn!(worker = %engine.base, cause, "the engine's load cannot be read");
            }
            Err(_) => {}
        }
        let known = engine.state();
        let kind = result.map(|report| report.kind.name()).ok().or(known.kind);
        if (kind, source.route) != (known.kind, known.gauge_route) {
            self.router.fleet.update(engine, |state| (state.kind, state.gauge_route) = (kind, source.route));
        }
    }

    fn record(&self, workers: &[Arc<Worker>], report: &Report) {
        let life = self.interval * LIFE_INTERVALS + LIFE_SLACK;
        let expires_ms = self.router.clock.now_ms() + life.as_secs_f64() * 1e3;
        let adapters: Option<Arc<[String]>> = report.adapters.as_deref().map(Arc::from);
        let ranks: Vec<_> = workers.iter().map(|worker| worker.spec.address.rank).collect();
        for (worker, Figures { running, waiting, kv_usage }) in workers.iter().zip(report.of_workers(&ranks)) {
            let reading =
                Reading { running, waiting, kv_usage, external: None, adapters: adapters.clone(), expires_ms };
            self.router.worker_reported(worker, reading);
        }
    }
}
