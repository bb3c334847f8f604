//! One probe, and what it shows.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use parking_lot::Mutex;
use pointsman_core::cluster::{Cluster, Symptom};
use pointsman_core::fleet::{BaseUrl, Health, MAX_RANKS, Worker};
use pointsman_core::types::Millis;
use pointsman_protocol::engines::weights::reported_version;
use pointsman_protocol::engines::{Condition, Conditions};
use pointsman_protocol::text::clip;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::ranks;
use crate::net::{Answer, EngineClient, Failure, raise_open_file_limit};
use crate::sources::miss::{Miss, read_first};

/// Probes, which take two connections each, may use a 16th of the limit on open files.
const FILES_DIVISOR: usize = 32;
/// A health check that waits for a token looks for it once a second, so it cannot give up sooner.
const LEAST_TOKEN_WAIT: Duration = Duration::from_secs(1);
/// An engine can restart with other ranks between two probes, so it is asked again at this interval.
const RECOUNT: Millis = Millis(60_000.0);
/// A new engine whose ranks cannot be read just now is probed so many times before it serves as one worker.
const TRIES_FOR_RANKS: u32 = 3;

/// An engine that is exiting closes its port, or fails its health check, within this time of aborting its requests.
const DOUBT: Duration = Duration::from_secs(1);
const DOUBT_POLL: Duration = Duration::from_millis(25);

/// How long a request for an unknown model waits for the engines' lists.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// Such requests cause at most one round of questions in this time, and this much more for each engine asked.
const REFRESH_GAP: Duration = Duration::from_millis(250);
const REFRESH_GAP_PER_ENGINE: Duration = Duration::from_millis(10);
/// Of a larger fleet, only those whose lists are oldest are asked. The next probes find the rest.
const MAX_REFRESHED: usize = 16;

#[derive(Clone)]
pub struct ProbeSettings {
    /// None to judge health by `/v1/models` alone.
    pub endpoint: Option<String>,
    pub interval: Duration,
    /// For an engine that is starting, is down or has just failed.
    pub recheck_interval: Duration,
    pub timeout: Duration,
    /// Health checks in a row that must go unanswered before an engine counts as busy.
    pub busy_threshold: u32,
    /// An engine that was given no ranks is asked for them.
    pub finds_ranks: bool,
}

/// What earlier probes of an engine have shown. It is forgotten when the engine fails one.
#[derive(Default)]
struct Memory {
    unanswered_checks: u32,
    failed_rank_counts: u32,
    absent_routes: Vec<&'static str>,
    is_described: bool,
    listed: Option<Instant>,
    doubted_until: Option<Instant>,
}

pub struct Prober {
    cluster: Arc<Cluster>,
    client: EngineClient,
    settings: ProbeSettings,
    permits: Semaphore,
    memory: Mutex<HashMap<BaseUrl, Memory>>,
    last_refresh: tokio::sync::Mutex<Option<Instant>>,
}

/// What the health check says.
#[derive(PartialEq)]
enum Check {
    Passed,
    /// The engine may be busy or dead. Its model list tells which.
    Unanswered,
    Absent,
}

/// Why an engine has failed its health check.
struct FailedCheck {
    /// None if it is no fault of the engine's.
    symptom: Option<Symptom>,
    cause: String,
}

impl Prober {
    pub fn new(cluster: Arc<Cluster>, client: EngineClient, settings: ProbeSettings) -> Arc<Self> {
        let permits = Semaphore::new((raise_open_file_limit() / FILES_DIVISOR).max(1));
        Arc::new(Self {
            cluster,
            client,
            settings,
            permits,
            memory: Mutex::default(),
            last_refresh: Default::default(),
        })
    }

    pub(super) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub(super) fn settings(&self) -> &ProbeSettings {
        &self.settings
    }

    fn remember<T>(&self, worker: &Worker, change: impl FnOnce(&mut Memory) -> T) -> T {
        change(self.memory.lock().entry(worker.engine.base.clone()).or_default())
    }

    pub(super) fn forget(&self, worker: &Worker) {
        self.memory.lock().remove(&worker.engine.base);
    }

    pub(super) fn is_well(&self, worker: &Worker) -> bool {
        let state = worker.engine.state();
        let is_serving = state.conditions.is_empty() && state.pause.is_none() && !state.is_stale;
        state.health == Health::Up { failures: 0 } && !state.models.is_empty() && is_serving
    }

    /// Has the engine probed as often as can be, for a moment.
    pub fn doubt(&self, worker: &Worker) {
        self.remember(worker, |memory| memory.doubted_until = Some(Instant::now() + DOUBT));
    }

    pub(super) fn is_doubted(&self, worker: &Worker) -> bool {
        let doubted_until = self.memory.lock().get(&worker.engine.base).and_then(|memory| memory.doubted_until);
        doubted_until.is_some_and(|until| Instant::now() < until)
    }

    /// Whether an engine that has just aborted a request has done so to exit, and not because it was asked to.
    pub async fn is_exiting(self: Arc<Self>, worker: Arc<Worker>) -> bool {
        let state = worker.engine.state();
        let was_asked = state.is_excused() || state.aborted_at.is_some_and(|at| self.cluster.now() - at < DOUBT.into());
        if was_asked {
            return false;
        }
        self.doubt(&worker);
        let fails = async {
            while worker.engine.state().health == (Health::Up { failures: 0 }) {
                sleep(DOUBT_POLL).await;
            }
        };
        timeout(DOUBT, fails).await.is_ok()
    }

    /// Probes now, and records the result. The error says why the worker cannot be used.
    pub async fn probe(&self, worker: &Worker) -> Result<(), String> {
        let _permit = self.permits.acquire().await;
        let (check, list) = tokio::join!(self.check(worker), self.get(worker, "/v1/models"));
        let check = match check {
            Ok(check) => check,
            Err(FailedCheck { symptom, cause }) => return Err(self.failed(worker, symptom, cause)),
        };

        // Models first, so that a worker that comes back with another model never gets the old one's requests.
        let listed = match list {
            Ok(answer) => self.learn_models(worker, &answer),
            Err(failure) if check != Check::Passed => {
                return Err(self.failed(worker, symptom(&failure), failure.to_string()));
            }
            Err(failure) => Err(format!("/v1/models: {failure}")),
        };
        let needs_list = check == Check::Unanswered || (check == Check::Absent && worker.spec.models.is_empty());
        if needs_list && let Err(cause) = &listed {
            return Err(self.failed(worker, Some(Symptom::Other), cause.clone()));
        }
        self.remember(worker, |memory| {
            memory.unanswered_checks = if check == Check::Unanswered { memory.unanswered_checks + 1 } else { 0 };
        });

        // The ranks are learned before the engine is up, so that the first request already goes to one that can serve it.
        self.learn_ranks(worker).await?;
        self.learn_conditions(worker).await;
        self.learn_weight_version(worker).await;
        if check != Check::Unanswered {
            self.learn_description(worker).await;
        }
        self.cluster.engine_answered(&worker.engine);
        if worker.models().is_empty() { listed } else { Ok(()) }
    }

    /// Has an engine that fails its probes just now count as down at once, and not after several intervals.
    pub async fn verify(&self, worker: &Worker) {
        let probes = async {
            while worker.engine.is_up() && self.probe(worker).await.is_err() {
                sleep(DOUBT_POLL).await;
            }
        };
        _ = timeout(REFRESH_TIMEOUT, probes).await;
    }

    /// Reads what a control request may have changed.
    pub async fn look_again(&self, worker: &Worker) {
        let _permit = self.permits.acquire().await;
        let look = async {
            tokio::join!(self.list_models(worker), self.learn_conditions(worker), self.learn_weight_version(worker))
        };
        _ = timeout(REFRESH_TIMEOUT, look).await;
    }

    async fn check(&self, worker: &Worker) -> Result<Check, FailedCheck> {
        let Some(path) = &self.settings.endpoint else { return Ok(Check::Absent) };
        let started = Instant::now();
        let status = match self.get(worker, path).await {
            Ok(answer) => answer.status,
            Err(Failure::TimedOut) => return Ok(Check::Unanswered),
            Err(failure) => return Err(FailedCheck { symptom: symptom(&failure), cause: failure.to_string() }),
        };

        let state = worker.engine.state();
        let has_waited = state.dialect.health_waits_for_token && started.elapsed() >= LEAST_TOKEN_WAIT;
        match status {
            StatusCode::TOO_MANY_REQUESTS => Ok(Check::Passed),
            // Some OpenAI-compatible servers have no /health. Their model list must do.
            StatusCode::NOT_FOUND if path == "/health" => Ok(Check::Absent),
            StatusCode::SERVICE_UNAVAILABLE if has_waited || state.is_excused() => Ok(Check::Unanswered),
            _ if status.is_success() => Ok(Check::Passed),
            _ => Err(FailedCheck {
                symptom: Some(Symptom::Other),
                cause: format!("its health check answered {status}{}", key_hint(status)),
            }),
        }
    }

    async fn get(&self, worker: &Worker, path: &str) -> Result<Answer, Failure> {
        self.client.get(worker, path, self.settings.timeout, false).await
    }

    /// Records a failure that is the engine's fault, and returns its cause.
    fn failed(&self, worker: &Worker, symptom: Option<Symptom>, cause: String) -> String {
        if let Some(symptom) = symptom {
            self.cluster.engine_failed(&worker.engine, symptom, &cause);
            self.forget(worker);
        }
        cause
    }

    async fn list_models(&self, worker: &Worker) {
        if let Ok(answer) = self.get(worker, "/v1/models").await {
            _ = self.learn_models(worker, &answer);
        }
    }

    fn learn_models(&self, worker: &Worker, answer: &Answer) -> Result<(), String> {
        if !answer.status.is_success() {
            return Err(format!("/v1/models answered {}{}", answer.status, key_hint(answer.status)));
        }
        let mut list: Value = serde_json::from_slice(&answer.body)
            .map_err(|cause| format!("/v1/models is not JSON: {}", clip(&cause.to_string(), 200)))?;
        let cards = list.get_mut("data").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default();
        self.remember(worker, |memory| memory.listed = Some(Instant::now()));
        let has_models = self.cluster.engine_listed(&worker.engine, cards);
        if has_models { Ok(()) } else { Err("/v1/models lists no model".to_owned()) }
    }

    async fn learn_description(&self, worker: &Worker) {
        if self.remember(worker, |memory| memory.is_described) && worker.engine.is_up() {
            return;
        }
        let described =
            read_first(&self.client, worker, worker.engine.dialect().description, self.settings.timeout).await;
        self.remember(worker, |memory| memory.is_described = !matches!(described, Err(Miss::Failed(_))));
        if let Ok(description) = described {
            let is_renamed = description.launch_name.as_ref().is_some_and(|name| !worker.serves(name));
            self.cluster.engine_described(&worker.engine, description);
            if is_renamed {
                self.list_models(worker).await;
            }
        }
    }

    /// A route that gives no answer leaves things as they were.
    async fn learn_conditions(&self, worker: &Worker) {
        let (absent, unanswered) =
            self.remember(worker, |memory| (memory.absent_routes.clone(), memory.unanswered_checks));
        let is_busy = unanswered >= self.settings.busy_threshold.max(1);
        let mut conditions = Conditions::from_iter(is_busy.then_some((None, Condition::Busy)));
        let pause = worker.engine.state().pause;
        let mut is_told = false;

        for (route, read) in worker.engine.dialect().conditions.iter().filter(|(route, _)| !absent.contains(route)) {
            let Ok(answer) = self.get(worker, route).await else { return };
            let Some(told) = read(answer.status.as_u16(), &answer.body) else {
                if !answer.status.is_server_error() {
                    self.remember(worker, |memory| memory.absent_routes.push(route));
                }
                continue;
            };
            is_told = true;
            for (rank, condition) in told {
                conditions.entry(rank).and_modify(|known| *known = condition.max(*known)).or_insert(condition);
            }
        }
        self.cluster.engine_reported(&worker.engine, conditions, pause.map(|pause| pause.id), is_told);
    }

    async fn learn_weight_version(&self, worker: &Worker) {
        let Some(route) = worker.engine.dialect().weight_version_route else { return };
        if self.remember(worker, |memory| memory.absent_routes.contains(&route)) {
            return;
        }
        match self.get(worker, route).await {
            Ok(answer) if answer.status.is_success() => {
                self.cluster.engine_has_version(&worker.engine, reported_version(answer.body.into()).map(Arc::from));
            }
            Ok(answer) if answer.status.is_client_error() => {
                self.remember(worker, |memory| memory.absent_routes.push(route));
            }
            _ => {}
        }
    }

    /// An engine that does not tell stays as it is. As one worker, it balances its ranks by itself.
    async fn learn_ranks(&self, worker: &Worker) -> Result<(), String> {
        let engine = &worker.engine;
        let now = self.cluster.now();
        let state = engine.state();
        let is_current =
            state.health == Health::Up { failures: 0 } && state.ranks_asked.is_some_and(|asked| now - asked < RECOUNT);
        if is_current || !self.settings.finds_ranks || !worker.spec.follows_engine() {
            return Ok(());
        }

        let size = ranks::count(&self.client, worker, self.settings.timeout).await;
        let asked = (!matches!(size, Err(Miss::Failed(_)))).then_some(now);
        self.cluster.fleet().update(engine, |state| state.ranks_asked = asked);
        let cause = match size {
            Ok(size) if size > MAX_RANKS => format!("it says it has {size}, and the limit is {MAX_RANKS}"),
            Ok(size) => match self.cluster.engine_has_ranks(engine, size) {
                Ok(()) => return Ok(()),
                Err(full) => full.to_string(),
            },
            Err(Miss::Absent) => "it has neither SGLang's server info nor vLLM's metrics".to_owned(),
            Err(Miss::Failed(cause)) => {
                let tries = self.remember(worker, |memory| {
                    memory.failed_rank_counts += 1;
                    memory.failed_rank_counts
                });
                if state.health == Health::Starting && tries < TRIES_FOR_RANKS {
                    return Err(cause);
                }
                cause
            }
        };
        if !state.health.is_up() {
            tracing::warn!(worker = %engine.base, cause, "--dp-aware cannot find the engine's ranks");
        }
        Ok(())
    }

    /// Asks engines for their models now, since an adapter may have been loaded a moment ago.
    pub async fn refresh_models(&self) {
        let mut last = self.last_refresh.lock().await;
        let engines = self.cluster.fleet().size().min(MAX_REFRESHED) as u32;
        if last.is_some_and(|at| at.elapsed() < REFRESH_GAP + REFRESH_GAP_PER_ENGINE * engines) {
            return;
        }
        *last = Some(Instant::now());

        let mut up = self.cluster.fleet().engines();
        up.retain(|worker| worker.engine.is_up());
        up.sort_by_cached_key(|worker| self.remember(worker, |memory| memory.listed));
        up.truncate(MAX_REFRESHED);
        let asked = stream::iter(up).for_each_concurrent(None, async |worker| {
            let _permit = self.permits.acquire().await;
            self.list_models(&worker).await;
        });
        _ = timeout(REFRESH_TIMEOUT, asked).await;
        *last = Some(Instant::now());
    }
}

/// None if it is no fault of the engine's.
fn symptom(failure: &Failure) -> Option<Symptom> {
    match failure {
        Failure::Local(_) => None,
        Failure::Refused => Some(Symptom::Gone),
        Failure::TimedOut | Failure::Unreachable(_) => Some(Symptom::Silent),
        Failure::Broken(_) => Some(Symptom::Other),
    }
}

fn key_hint(status: StatusCode) -> &'static str {
    if matches!(status.as_u16(), 401 | 403) { "; give the engine's key with --api-key" } else { "" }
}
