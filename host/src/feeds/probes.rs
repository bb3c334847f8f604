//! Asks each engine, once for all its ranks, whether it is well, what it serves and how many ranks it has.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Method, StatusCode};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::gauges::{Miss, count_ranks};
use crate::fleet::{Engine, Health, MAX_RANKS, Model, Worker};
use crate::net::{Answer, EngineClient, Failure};
use crate::routing::{Router, Symptom};
use crate::text::clip;

const TICK: Duration = Duration::from_millis(100);
const MAX_MODELS_PER_ENGINE: usize = 10_000;
/// How long a request for an unknown model waits for the engines' lists.
const REFRESH_PATIENCE: Duration = Duration::from_secs(1);
/// Such requests cause at most one round of questions in this time, and this much more for each engine.
const REFRESH_GAP: Duration = Duration::from_millis(250);
const REFRESH_GAP_PER_ENGINE: Duration = Duration::from_millis(10);
/// A worker that is still not usable is mentioned in the log at this interval.
const REMIND: Duration = Duration::from_secs(60);
/// An engine can restart with other ranks between two probes, so it is asked again at this interval.
const RECOUNT_MS: f64 = 60_000.0;

#[derive(Clone)]
pub struct ProbeSettings {
    /// None to judge health by `/v1/models` alone.
    pub endpoint: Option<String>,
    pub interval: Duration,
    /// For an engine that is starting, is down or has just failed.
    pub recheck_interval: Duration,
    pub timeout: Duration,
}

pub struct Probes {
    router: Arc<Router>,
    client: EngineClient,
    settings: ProbeSettings,
    last_refresh: Mutex<Option<Instant>>,
    finds_ranks: AtomicBool,
}

struct Schedule {
    /// Held, so that its address is not given to another.
    engine: Arc<Engine>,
    started: Instant,
    reminded: Option<Instant>,
    probe: JoinHandle<()>,
}

impl Probes {
    /// Probes whatever is in the fleet, from now on.
    pub fn start(router: Arc<Router>, client: EngineClient, settings: ProbeSettings) -> Arc<Self> {
        let probes =
            Arc::new(Self { router, client, settings, last_refresh: Mutex::default(), finds_ranks: false.into() });
        tokio::spawn(probes.clone().run());
        probes
    }

    /// From now on, an engine that was given no ranks is asked for them.
    pub fn find_ranks(&self) {
        self.finds_ranks.store(true, Ordering::Relaxed);
    }

    async fn run(self: Arc<Self>) {
        let mut schedules: HashMap<usize, Schedule> = HashMap::new();
        loop {
            self.router.retry_breakers();
            let mut earlier = std::mem::take(&mut schedules);
            for worker in self.router.fleet.roster().engines() {
                let key = Arc::as_ptr(&worker.engine).addr();
                let schedule = match earlier.remove(&key) {
                    Some(schedule) if !self.is_due(&schedule) => schedule,
                    last => self.launch(worker.clone(), last.and_then(|last| last.reminded)),
                };
                schedules.insert(key, schedule);
            }
            earlier.into_values().for_each(|removed| removed.probe.abort());
            tokio::time::sleep(TICK).await;
        }
    }

    fn is_due(&self, schedule: &Schedule) -> bool {
        let ProbeSettings { interval, recheck_interval, .. } = self.settings;
        let state = schedule.engine.state();
        let is_well = state.health == Health::Up { failures: 0 } && !state.models.is_empty();
        let interval = if is_well { interval } else { recheck_interval.min(interval) };
        schedule.probe.is_finished() && schedule.started.elapsed() >= interval
    }

    fn launch(self: &Arc<Self>, worker: Arc<Worker>, reminded: Option<Instant>) -> Schedule {
        let (probes, engine, started) = (self.clone(), worker.engine.clone(), Instant::now());
        let remind = reminded.is_none_or(|at| at.elapsed() >= REMIND);
        let probe = tokio::spawn(async move {
            let problem = probes.probe(&worker).await.err();
            let unusable = !worker.engine.state().health.is_up() || worker.models().is_empty();
            if let Some(cause) = problem.filter(|_| remind && unusable) {
                tracing::warn!(worker = %worker.engine.base, cause, "the worker is not ready");
            }
        });
        Schedule { engine, started, reminded: if remind { Some(started) } else { reminded }, probe }
    }

    /// Probes now, and records the result. The error says why the worker cannot be used.
    pub async fn probe(&self, worker: &Worker) -> Result<(), String> {
        let health = match &self.settings.endpoint {
            // Some OpenAI-compatible servers have no /health. Their model list must do.
            Some(path) => self
                .get(worker, path)
                .await
                .map(|answer| (answer.status != StatusCode::NOT_FOUND || path != "/health").then_some(answer.status)),
            None => Ok(None),
        };
        let status = health.map_err(|failure| self.failed(worker, &failure))?;
        if let Some(status) = status.filter(|&status| !status.is_success() && status != StatusCode::TOO_MANY_REQUESTS) {
            let cause = format!("its health check answered {status}{}", key_hint(status));
            self.router.engine_failed(&worker.engine, Symptom::Other, &cause);
            return Err(cause);
        }
        // Models first, so that a worker that comes back with another model never gets the old one's requests.
        let listed = match self.get(worker, "/v1/models").await {
            Ok(answer) => self.learn_models(worker, &answer),
            Err(failure) if status.is_none() => return Err(self.failed(worker, &failure)),
            Err(failure) => Err(format!("/v1/models: {failure}")),
        };
        match &listed {
            Err(cause) if status.is_none() && worker.spec.models.is_empty() => {
                self.router.engine_failed(&worker.engine, Symptom::Other, cause);
            }
            _ => {
                // Likewise, so that the first request already goes to a rank.
                self.learn_ranks(worker).await;
                self.router.engine_answered(&worker.engine);
            }
        }
        if worker.models().is_empty() { listed } else { Ok(()) }
    }

    async fn get(&self, worker: &Worker, path: &str) -> Result<Answer, Failure> {
        self.client.call(worker, Method::GET, path, Bytes::new(), self.settings.timeout).await
    }

    fn failed(&self, worker: &Worker, failure: &Failure) -> String {
        let symptom = match failure {
            Failure::Local(_) => return failure.to_string(),
            Failure::Refused => Symptom::Gone,
            Failure::TimedOut | Failure::Unreachable(_) => Symptom::Silent,
            Failure::Broken(_) => Symptom::Other,
        };
        self.router.engine_failed(&worker.engine, symptom, failure);
        failure.to_string()
    }

    fn learn_models(&self, worker: &Worker, answer: &Answer) -> Result<(), String> {
        if !answer.status.is_success() {
            return Err(format!("/v1/models answered {}{}", answer.status, key_hint(answer.status)));
        }
        let mut list: Value = serde_json::from_slice(&answer.body)
            .map_err(|cause| format!("/v1/models is not JSON: {}", clip(&cause.to_string(), 200)))?;
        let cards = list.get_mut("data").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        let models: Arc<[Model]> = cards.into_iter().filter_map(Model::from_card).take(MAX_MODELS_PER_ENGINE).collect();
        let first = models.first().ok_or("/v1/models lists no model")?;
        let is_sglang = first.card["owned_by"].as_str().is_some_and(|owner| owner.eq_ignore_ascii_case("sglang"));
        self.router.fleet.update(&worker.engine, |state| (state.models, state.is_sglang) = (models, is_sglang));
        Ok(())
    }

    /// An engine that does not tell stays as it is. As one worker, it balances its ranks by itself.
    async fn learn_ranks(&self, worker: &Worker) {
        let (engine, now_ms) = (&worker.engine, self.router.clock.now_ms());
        let state = engine.state();
        let is_current = state.health == Health::Up { failures: 0 }
            && state.ranks_asked_ms.is_some_and(|asked_ms| now_ms - asked_ms < RECOUNT_MS);
        if is_current || !self.finds_ranks.load(Ordering::Relaxed) || !worker.spec.follows_engine() {
            return;
        }
        let size = count_ranks(&self.client, worker, self.settings.timeout).await;
        let asked_ms = (!matches!(size, Err(Miss::Failed(_)))).then_some(now_ms);
        self.router.fleet.update(engine, |state| state.ranks_asked_ms = asked_ms);
        let cause = match size {
            Ok(size) if size > MAX_RANKS => format!("it says it has {size}, and the limit is {MAX_RANKS}"),
            Ok(size) => match self.router.engine_has_ranks(engine, size) {
                Ok(()) => return,
                Err(full) => full.to_string(),
            },
            Err(Miss::Absent) => "it has neither SGLang's server info nor vLLM's metrics".to_owned(),
            Err(Miss::Failed(cause)) => cause,
        };
        if !state.health.is_up() {
            tracing::warn!(worker = %engine.base, cause, "--dp-aware cannot find the engine's ranks");
        }
    }

    /// Asks the engines for their models now, since an adapter may have been loaded a moment ago.
    pub async fn refresh_models(&self) {
        let mut last = self.last_refresh.lock().await;
        let roster = self.router.fleet.roster();
        let up: Vec<_> = roster.engines().filter(|worker| worker.engine.state().health.is_up()).collect();
        if last.is_some_and(|at| at.elapsed() < REFRESH_GAP + REFRESH_GAP_PER_ENGINE * up.len() as u32) {
            return;
        }
        *last = Some(Instant::now());
        let ask = |worker| async move { self.learn_models(worker, &self.get(worker, "/v1/models").await.ok()?).ok() };
        _ = timeout(REFRESH_PATIENCE, join_all(up.into_iter().map(|worker| ask(worker)))).await;
        *last = Some(Instant::now());
    }
}

fn key_hint(status: StatusCode) -> &'static str {
    if matches!(status.as_u16(), 401 | 403) { "; give the engine's key with --api-key" } else { "" }
}
