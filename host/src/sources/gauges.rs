//! Polls the engines for their own view of their load: each engine that is up, once for all its ranks.

mod source;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::{Fleet, Reading, Worker};
use pointsman_protocol::engines::Dialect;
use pointsman_protocol::gauges::{CacheSize, Figures, LoadReport, Selected};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use source::Source;

use super::miss::Miss;
use crate::net::{EngineClient, raise_open_file_limit};
use crate::tasks::Tasks;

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
    cluster: Arc<Cluster>,
    client: EngineClient,
    interval: Duration,
    permits: Semaphore,
    /// How many open files the polls may use.
    files: usize,
}

/// What the task of one engine is to do.
#[derive(Clone)]
struct Job {
    /// Never empty.
    workers: Arc<[Arc<Worker>]>,
    keep_alive: bool,
}

/// Polls whatever is in the fleet, for ever.
pub async fn run(cluster: Arc<Cluster>, client: EngineClient, interval: Duration, tasks: Tasks) {
    let files = (raise_open_file_limit() / FILES_DIVISOR).max(1);
    let permits = Semaphore::new(CONCURRENT_POLLS.min(files));
    Arc::new(Polls { cluster, client, interval, permits, files }).run(tasks).await;
}

/// The task that polls one engine.
struct Poller {
    jobs: watch::Sender<Job>,
    _task: AbortOnDropHandle<()>,
}

/// The workers of each engine that is up, by the engine's address in memory.
fn by_engine(fleet: &Fleet) -> HashMap<usize, Vec<Arc<Worker>>> {
    let up = fleet.engines().into_iter().filter(|worker| worker.engine.is_up());
    let all = up.map(|worker| (Arc::as_ptr(&worker.engine).addr(), fleet.workers_at(&worker.engine.base)));
    all.filter(|(_, workers)| !workers.is_empty()).collect()
}

impl Polls {
    /// An engine that goes down loses its task, and with it what was remembered of its routes.
    async fn run(self: Arc<Self>, tasks: Tasks) {
        let mut pollers: HashMap<usize, Poller> = HashMap::new();
        loop {
            let version = self.cluster.fleet().version();
            let engines = by_engine(self.cluster.fleet());
            pollers.retain(|key, _| engines.contains_key(key));
            let keep_alive = engines.len() <= self.files;
            for (key, workers) in engines {
                let job = Job { workers: workers.into(), keep_alive };
                let poller = pollers.entry(key).or_insert_with(|| {
                    let (jobs, received) = watch::channel(job.clone());
                    Poller { jobs, _task: tasks.spawn_job("gauges", self.clone().follow(received)) }
                });
                poller.jobs.send_replace(job);
            }

            sleep(TICK).await;
            while version == self.cluster.fleet().version() {
                sleep(TICK).await;
            }
        }
    }

    async fn follow(self: Arc<Self>, jobs: watch::Receiver<Job>) {
        let mut source = Source::new(self.client.clone());
        // Engines that come up together are polled together only once.
        let mut phase = fastrand::f64();
        loop {
            let permit = self.permits.acquire().await;
            let started = Instant::now();
            let job = jobs.borrow().clone();
            self.poll(&mut source, job).await;
            drop(permit);

            let pause = source.pause(self.interval);
            let early = self.interval.mul_f64(std::mem::take(&mut phase));
            sleep_until(if source.misses == 0 { started + pause - early } else { Instant::now() + pause }).await;
        }
    }

    async fn poll(&self, source: &mut Source, Job { workers, keep_alive }: Job) {
        let engine = &workers[0].engine;
        self.cluster.poll_begins(&workers);
        let result = source.poll(&workers[0], keep_alive).await;
        let dialect = result.as_ref().ok().map(|(dialect, _)| *dialect);
        let named = self.read_named(source, &workers[0], dialect, keep_alive).await;
        if result.is_err() && !named.is_empty() {
            self.record(&workers, &LoadReport::default(), &named);
        }
        match &result {
            Ok((_, report)) => self.record(&workers, report, &named),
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
        let format = dialect.map(|dialect| dialect.name).or(known.gauge_format);
        if format != known.gauge_format || source.route != known.gauge_route {
            self.cluster.fleet().update(engine, |state| {
                state.gauge_format = format;
                state.gauge_route = source.route;
            });
        }
    }

    /// The metrics that the operator has named. There are none if the engine has no page of metrics.
    async fn read_named(
        &self,
        source: &mut Source,
        worker: &Worker,
        dialect: Option<&Dialect>,
        keep_alive: bool,
    ) -> Vec<Selected> {
        let wanted = &self.cluster.settings.engine_metrics;
        if wanted.is_empty() {
            return Vec::new();
        }
        let Some(page) = source.page(worker, keep_alive).await else { return Vec::new() };
        let rank_label = dialect.unwrap_or(worker.engine.dialect()).rank_label;
        wanted.iter().map(|(_, selector)| selector.read(&page, rank_label)).collect()
    }

    fn record(&self, workers: &[Arc<Worker>], report: &LoadReport, named: &[Selected]) {
        let life = self.interval * LIFE_INTERVALS + LIFE_SLACK;
        let expires = self.cluster.now() + life.into();
        let adapters: Option<Arc<[String]>> = report.adapters.as_deref().map(Arc::from);
        let ranks: Vec<_> = workers.iter().map(|worker| worker.rank()).collect();
        for (worker, figures) in workers.iter().zip(report.of_workers(&ranks)) {
            // An engine that has not served yet may leave the size out of a report.
            if figures.cache() != CacheSize::default() {
                self.cluster.worker_has_cache(worker, figures.cache());
            }
            if let Some(hits) = figures.hits() {
                self.cluster.worker_counted_hits(worker, hits);
            }
            let Figures { running, waiting, kv_usage, is_asleep, .. } = figures;
            let named = named.iter().map(|metric| metric.of_rank(worker.rank())).collect();
            let reading =
                Reading { running, waiting, kv_usage, external: None, adapters: adapters.clone(), named, expires };
            self.cluster.worker_reported(worker, reading, is_asleep);
        }
    }
}
