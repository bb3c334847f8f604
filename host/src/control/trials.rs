//! Runs one trial at a time, from its start to its verdict.
//!
//! With a shared policy, the plan goes on the server. Each replica follows it by its own clock and writes its figures
//! beside it. The first to see that all are complete, or that one has aborted, gives the verdict for all.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::router::SwapError;
use pointsman_core::trial::{Block, Figures, Plan, Trial, TrialReport, TrialVerdict, analyse};
use pointsman_core::types::Millis;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use utoipa::ToSchema;

use super::lineup::Change;
use super::record::{self, Components, Runs, VERSION};
use super::store::PolicyStore;
use crate::driver::unix_ms;
use crate::sources::policy_server::PolicyServer;
use crate::tasks::Tasks;

const POLL: Duration = Duration::from_millis(250);
/// How soon a fault or other harm is acted on.
const WATCH: Millis = Millis(20.0);
/// For the other replicas to fetch the candidate and start it.
const SHARED_LEAD_MS: u64 = 2000;
/// How long a replica that has ended waits for the verdict while the server, or the replica that gives it, is silent.
const VERDICT_PATIENCE_MS: u64 = 15_000;

#[derive(Debug, thiserror::Error)]
pub enum TrialError {
    #[error("a trial of {0} is running; stop it first")]
    Busy(Arc<str>),
    #[error(transparent)]
    Start(#[from] SwapError),
    #[error("the trial could not be started: {0:#}")]
    Other(#[from] anyhow::Error),
}

#[derive(Clone, Serialize, Deserialize)]
struct Announcement {
    version: u32,
    id: u64,
    scope: Scope,
    is_filter: bool,
    candidate: Runs,
    plan: Plan,
    start_unix_ms: u64,
    promote: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct TrialStatus {
    /// The candidate's.
    pub name: Arc<str>,
    /// `policy` or `filter`.
    pub kind: String,
    pub scope: String,
    pub block_secs: f64,
    pub blocks: usize,
    pub blocks_done: usize,
    /// Those whose figures are in it.
    pub replicas: usize,
    /// Whether it is to go live if it is better, and whether it has.
    pub promote: bool,
    pub promoted: bool,
    #[serde(flatten)]
    pub report: TrialReport,
}

struct Current {
    announced: Announcement,
    /// None if this replica takes no part, with the reason if that must stop the trial.
    running: Result<Running, Option<String>>,
    /// When this replica's part had ended and nothing was heard.
    waiting_since_ms: Option<u64>,
}

struct Running {
    trial: Arc<Trial>,
    /// The store's, at the start.
    generation: u64,
    _switching: AbortOnDropHandle<()>,
}

pub struct Trials {
    store: Arc<PolicyStore>,
    tasks: Tasks,
    /// Until its verdict.
    current: tokio::sync::Mutex<Option<Current>>,
    /// The last trial's id and status.
    last: Mutex<Option<(u64, TrialStatus)>>,
}

impl Announcement {
    fn kind(&self) -> Kind {
        if self.is_filter { Kind::Filter } else { Kind::Policy }
    }

    fn elapsed(&self) -> Millis {
        Millis(unix_ms() as f64 - self.start_unix_ms as f64)
    }

    fn status(&self, figures: &Figures, replicas: usize) -> TrialStatus {
        let Plan { block_secs, blocks, .. } = self.plan;
        let blocks_done =
            if figures.is_complete { blocks } else { ((self.elapsed().as_secs() / block_secs) as usize).min(blocks) };
        TrialStatus {
            name: self.candidate.name.clone(),
            kind: self.kind().to_string(),
            scope: self.scope.to_string(),
            block_secs,
            blocks,
            blocks_done,
            replicas,
            promote: self.promote,
            promoted: false,
            report: analyse(&self.plan, figures, blocks_done),
        }
    }
}

impl Current {
    fn figures(&self) -> Figures {
        match &self.running {
            Ok(running) => running.trial.figures(),
            Err(reason) => Figures {
                blocks: vec![Block::default(); self.announced.plan.blocks],
                is_complete: true,
                aborted: reason.clone(),
            },
        }
    }
}

impl Trials {
    pub fn new(store: Arc<PolicyStore>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { store, tasks, current: Default::default(), last: Mutex::default() })
    }

    /// Of the trial that is running, or else the last.
    pub fn status(&self) -> Option<TrialStatus> {
        self.last.lock().as_ref().map(|(_, status)| status.clone())
    }

    /// It never returns.
    pub async fn run(self: Arc<Self>) {
        loop {
            self.step(&mut *self.current.lock().await).await;
            sleep(POLL).await;
        }
    }

    pub async fn start(
        &self,
        scope: Scope,
        candidate: Arc<Deployment>,
        plan: Plan,
        promote: bool,
    ) -> Result<(), TrialError> {
        let current = &mut *self.current.lock().await;
        self.step(current).await;
        if let Some(running) = current {
            return Err(TrialError::Busy(running.announced.candidate.name.clone()));
        }
        let (mut components, is_filter) = (Components::new(), candidate.program.kind() == Kind::Filter);
        let (id, runs) = (fastrand::u64(..), Runs::of(&candidate, &mut components));
        let start_unix_ms = unix_ms() + self.store.server.as_ref().map_or(0, |_| SHARED_LEAD_MS);
        let announced =
            Announcement { version: VERSION, id, scope, is_filter, candidate: runs, plan, start_unix_ms, promote };
        let running = self.take_part(&announced, candidate).await?;
        if let Some(server) = &self.store.server {
            let (json, component) =
                (serde_json::to_vec(&announced).context("its plan")?, components.into_values().next());
            let told = server.announce_trial(&json, &component.unwrap_or_default()).await;
            told.inspect_err(|_| self.store.driver().router().end_trial())?;
        }
        *current = Some(Current { announced, running: Ok(running), waiting_since_ms: None });
        self.step(current).await;
        Ok(())
    }

    pub async fn stop(&self) {
        let (current, reason) = (&mut *self.current.lock().await, "the operator stopped it");
        match current.as_mut().map(|it| &mut it.running) {
            Some(Ok(running)) => running.trial.abort(reason),
            Some(bystander) => *bystander = Err(Some(reason.to_owned())),
            None => {}
        }
        self.store.driver().router().advance_trial();
        self.step(current).await;
    }

    async fn take_part(&self, announced: &Announcement, candidate: Arc<Deployment>) -> Result<Running, TrialError> {
        if let Some(server) = &self.store.server {
            self.store.catch_up_now(server).await?;
        }
        let (driver, plan) = (self.store.driver().clone(), announced.clone());
        let start = move || {
            let now = || driver.router().cluster().now() - plan.elapsed();
            driver.router().start_trial(plan.scope.clone(), candidate, plan.plan, now)
        };
        let (trial, scheduler) = spawn_blocking(start).await.context("its start")??;
        let (router, timed) = (self.store.driver().router().clone(), trial.clone());
        let has_thread = scheduler.map_or(Ok(()), |scheduler| self.store.driver().run(scheduler));
        has_thread.inspect_err(|_| router.end_trial()).context("its thread")?;
        let switch = async move {
            loop {
                router.advance_trial();
                let (elapsed, block) = (router.cluster().now() - timed.start, timed.plan.block());
                sleep(Millis(block.0 - elapsed.0.rem_euclid(block.0)).min(WATCH).to_duration()).await;
            }
        };
        Ok(Running { trial, generation: self.store.generation(), _switching: self.tasks.spawn_job("trial", switch) })
    }

    async fn fetch_and_take_part(&self, server: &PolicyServer, announced: &Announcement) -> anyhow::Result<Running> {
        let mut components = Components::new();
        if let Some(sha256) = announced.candidate.component() {
            components.insert(sha256.to_owned(), record::verified(sha256, server.trial_component().await?)?);
        }
        let (plan, runtime) = (announced.clone(), self.store.runtime.clone());
        let candidate = spawn_blocking(move || plan.candidate.resolve(plan.kind(), &components, &runtime)).await??;
        Ok(self.take_part(announced, candidate).await?)
    }

    /// Follows a trial that another replica has announced.
    async fn join(&self, server: &PolicyServer, announced: Announcement) -> Current {
        let has_verdict =
            server.trial_fields(announced.id, "seen", b"", false).await.is_ok_and(|it| it.contains_key("verdict"));
        let running = match has_verdict || announced.elapsed() >= announced.plan.duration() {
            true => Err(None),
            false => self
                .fetch_and_take_part(server, &announced)
                .await
                .map_err(|cause| Some(format!("a replica cannot run the candidate: {cause:#}"))),
        };
        Current { announced, running, waiting_since_ms: None }
    }

    async fn step(&self, slot: &mut Option<Current>) {
        let router = self.store.driver().router();
        if let Some(server) = &self.store.server
            && let Ok(json) = server.trial().await
        {
            let announced = json.and_then(|json| record::parse::<Announcement>(&json).ok());
            let known =
                slot.as_ref().map(|it| it.announced.id).or_else(|| self.last.lock().as_ref().map(|(id, _)| *id));
            let is_sound =
                |it: &Announcement| Plan::new(it.plan.block_secs, it.plan.blocks, it.plan.measure, 0).is_ok();
            match announced.filter(is_sound) {
                Some(announced) if Some(announced.id) != known => {
                    *slot = None;
                    router.end_trial();
                    *slot = Some(self.join(server, announced).await);
                }
                Some(_) => {}
                None => slot
                    .iter()
                    .flat_map(|it| &it.running)
                    .for_each(|it| it.trial.abort("the server has lost the trial")),
            }
        }
        let Some(current) = slot else { return };
        let has_changed = |running: &&Running| running.generation != self.store.generation();
        if let Some(running) = current.running.as_ref().ok().filter(has_changed) {
            running.trial.abort("a policy or a filter was changed meanwhile");
        }
        let status = match &self.store.server {
            None => self.judge(current, current.announced.status(&current.figures(), 1)).await,
            Some(server) => self.pool(server, current).await,
        };
        let (id, verdict) = (current.announced.id, status.report.verdict);
        if verdict != TrialVerdict::Running {
            tracing::info!(candidate = &*status.name, %verdict, reason = status.report.reason, status.promoted, "the trial has ended");
            *slot = None;
            router.end_trial();
        }
        *self.last.lock() = Some((id, status));
    }

    /// Puts a better candidate live, if that was asked for.
    async fn judge(&self, current: &Current, mut status: TrialStatus) -> TrialStatus {
        let is_due = status.promote && status.report.verdict == TrialVerdict::Better;
        if let Some(Running { trial, .. }) = current.running.as_ref().ok().filter(|_| is_due) {
            let fresh = trial.candidate.with_settings(trial.candidate.settings.clone());
            match self.store.apply(Change::Set(trial.scope.clone(), current.announced.kind(), fresh)).await {
                Ok(_) => status.promoted = true,
                Err(cause) => status.report.reason = Some(format!("it could not be put live: {cause}")),
            }
        }
        status
    }

    async fn pool(&self, server: &PolicyServer, current: &mut Current) -> TrialStatus {
        let (mut own, id) = (current.figures(), current.announced.id);
        let pooled = async {
            let field = format!("figures {}", server.id);
            let fields = server.trial_fields(id, &field, &serde_json::to_vec(&own)?, false).await?;
            if let Some(verdict) = fields.get("verdict") {
                return Ok((serde_json::from_slice(verdict)?, true));
            }
            let (heard, mut sum, mut replicas) = (self.store.replicas().await?, own.clone(), 1);
            for (name, json) in fields.iter().filter(|(name, _)| **name != field) {
                let Some(replica) = name.strip_prefix("figures ") else { continue };
                let theirs: Figures = serde_json::from_slice(json)?;
                // One that is gone will send no more.
                sum.merge(&Figures {
                    is_complete: theirs.is_complete || heard.iter().all(|(id, _)| id != replica),
                    ..theirs
                });
                replicas += 1;
            }
            let status = current.announced.status(&sum, replicas);
            if status.report.verdict == TrialVerdict::Running {
                return Ok((status, true));
            }
            current.running.iter().for_each(|it| sum.aborted.iter().for_each(|reason| it.trial.abort(reason)));
            // Only one that has run the candidate can put it live.
            let may_judge = current.running.is_ok() || status.report.verdict != TrialVerdict::Better;
            if may_judge
                && server.trial_fields(id, "judge", server.id.as_bytes(), true).await?.get("judge")
                    == Some(&server.id.clone().into_bytes())
            {
                let status = self.judge(current, status).await;
                _ = server.trial_fields(id, "verdict", &serde_json::to_vec(&status)?, true).await;
                return Ok((status, true));
            }
            anyhow::Ok((
                TrialStatus { report: TrialReport { verdict: TrialVerdict::Running, ..status.report }, ..status },
                false,
            ))
        };
        let pooled = pooled.await;
        let is_stuck = pooled.as_ref().map_or(own.is_complete || own.aborted.is_some(), |(_, is_moving)| !is_moving);
        current.waiting_since_ms = is_stuck.then(|| current.waiting_since_ms.unwrap_or_else(unix_ms));
        let gives_up =
            current.waiting_since_ms.is_some_and(|since| unix_ms().saturating_sub(since) > VERDICT_PATIENCE_MS);
        match pooled {
            Ok((status, _)) if !gives_up => status,
            _ => {
                let unheard = || "the replicas' figures could not be put together".to_owned();
                (own.aborted, own.is_complete) = (gives_up.then(|| own.aborted.take().unwrap_or_else(unheard)), false);
                current.announced.status(&own, 1)
            }
        }
    }
}
