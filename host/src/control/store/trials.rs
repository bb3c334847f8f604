//! Runs one trial at a time, from its start to its verdict.
//!
//! The plan is in the record, so it is shared as a push is, and two cannot both start. Each replica follows it by the
//! server's clock, and leaves its figures on the server. The first to see that all are complete, or that one has aborted,
//! writes the result into the record, with the promotion if there is one.

use std::sync::Arc;

use pointsman_core::policy::Kind;
use pointsman_core::routing::trial::{Figures, Plan, Trial, TrialVerdict, analyse};
use pointsman_core::routing::{Filter, Rule, Table, warnings};
use pointsman_core::types::{Millis, Time};

use super::{Change, Store, StoreError};
use crate::control::reconcile::Inputs;
use crate::control::record::{Id, Place, Record, TrialEntry, TrialStatus};
use crate::control::spec::{Spec, components_of};

/// How long a shared trial waits to begin, for the other replicas to fetch the candidate and start it.
const SHARED_LEAD: Millis = Millis(2000.0);
/// How long a replica that has ended waits for the others' figures while the server is silent.
const VERDICT_TIMEOUT: Millis = Millis(15_000.0);

/// The record's trial, as this replica follows it.
#[derive(Clone)]
pub struct RunningTrial {
    entry: TrialEntry,
    /// None once it has a result, and until the server's clock is known.
    trial: Option<Arc<Trial>>,
    /// The other replicas' figures, as last heard.
    others: Vec<Figures>,
    unheard_since: Option<Time>,
}

fn status(entry: &TrialEntry, figures: &Figures, elapsed: Millis, replicas: usize) -> TrialStatus {
    let Plan { block_secs, blocks, .. } = entry.plan;
    let blocks_done =
        if figures.is_complete { blocks } else { ((elapsed.as_secs() / block_secs) as usize).min(blocks) };
    TrialStatus {
        name: entry.candidate.name.clone(),
        kind: entry.place.kind().to_string(),
        scope: entry.place.scope.to_string(),
        block_secs,
        blocks,
        blocks_done,
        replicas,
        promote: entry.promote,
        promoted: false,
        warnings: Vec::new(),
        summary: String::new(),
        report: analyse(&entry.plan, figures, blocks_done),
    }
}

/// Ends the running trial, on a gateway that has no other replica to go on with it.
pub fn abort_after_restart(record: &mut Record) {
    if let Some(entry) = record.trial.as_mut().filter(|entry| entry.result.is_none()) {
        let figures = Figures { aborted: Some("the gateway was restarted".into()), ..Figures::default() };
        entry.result = Some(status(entry, &figures, Millis::ZERO, 1));
    }
}

/// The record's entry for that trial, unless another replica has been first to write its result.
fn open_trial(record: &mut Record, id: Id) -> Option<&mut TrialEntry> {
    record.trial.as_mut().filter(|entry| entry.id == id && entry.result.is_none())
}

impl RunningTrial {
    /// The status by all replicas' figures so far. A verdict in it has not been written down yet.
    fn pooled(&self, now: Time) -> TrialStatus {
        let mut sum = self.trial.as_ref().map(|trial| trial.figures()).unwrap_or_default();
        for figures in &self.others {
            sum.merge(figures);
        }
        sum.is_complete &= self.unheard_since.is_none();
        let elapsed = self.trial.as_ref().map_or(Millis::ZERO, |trial| now - trial.start);
        status(&self.entry, &sum, elapsed, 1 + self.others.len())
    }
}

impl Store {
    pub fn start_trial(&self, rule: &Rule, kind: Kind, plan: Plan, promote: bool) -> Result<(), StoreError> {
        self.validate(&rule.scope, kind, &rule.deployment)?;
        self.step_trial();
        // Only a promotion is a rule that must be kept.
        self.commit(promote && self.storage.needs_disk, |inputs, writer, _| {
            if let Some(running) = inputs.record.running_trial() {
                return Err(StoreError::TrialIsRunning(running.candidate.name.clone()));
            }
            let lead = if self.storage.server.is_some() { SHARED_LEAD } else { Millis::ZERO };
            let offset = self.status.lock().clock_offset.unwrap_or_default();
            let id = writer.next(&mut inputs.record);
            inputs.record.trial = Some(TrialEntry {
                id,
                place: Place::new(rule.scope.clone(), kind, &rule.deployment.name),
                candidate: Spec::of(&rule.deployment),
                plan,
                start_ms: (self.router.cluster().now() + lead - offset).as_ms().round(),
                promote,
                result: None,
            });
            inputs.components.extend(components_of(&rule.deployment));
            inputs.set_deployment(id, rule.deployment.clone());
            Ok(())
        })?;
        Ok(())
    }

    /// The candidate stops routing here at once, and on the other replicas when the server passes that on. Returns once
    /// the stop is on the disk, so that a restart before then does not resume the trial.
    pub fn stop_trial(&self) {
        if let Some(trial) = self.router.table().trial() {
            trial.abort("the operator stopped it");
        }
        self.step_trial();
        self.store_if_due(&mut self.state.lock());
    }

    /// The status of the trial that is running, or else the last.
    pub fn trial_status(&self) -> Option<TrialStatus> {
        let running = self.trial.lock().clone()?;
        let mut status = running.entry.result.clone().unwrap_or_else(|| running.pooled(self.router.cluster().now()));
        status.warnings = running.trial.map(|trial| self.warnings_of(&trial)).unwrap_or_default();
        // Only an abort needs no other replica's word, and is followed by no promotion.
        if running.entry.result.is_none() && status.report.verdict != TrialVerdict::Aborted {
            status.report.verdict = TrialVerdict::Running;
            status.report.reason = None;
        }

        let result = status.report.describe(&status.name);
        status.summary = match status.report.verdict {
            TrialVerdict::Running => format!("{result}."),
            _ => format!("{result}; {}.", self.what_is_live(&running.entry, status.promoted)),
        };
        Some(status)
    }

    /// Says what runs in the place of a trial that has ended. Anything may have been pushed or rolled back since.
    fn what_is_live(&self, TrialEntry { id, place, candidate, .. }: &TrialEntry, was_promoted: bool) -> String {
        let table = self.router.table();
        let is_in_place =
            |filter: &&Arc<Filter>| filter.scope == place.scope && filter.deployment().name == candidate.name;
        let live = match place.kind() {
            Kind::Policy => {
                let (_, policy) = table.status(&place.scope);
                Some(policy)
            }
            Kind::Filter => table.filters().find(is_in_place).map(|filter| filter.deployment().clone()),
        };

        let is_unchanged = self.revision() <= id.revision;
        let when = if is_unchanged { "again" } else { "now" };
        match live {
            Some(live) if !is_unchanged && Spec::of(&live).runs_same_as(candidate) => "it is live now".to_owned(),
            _ if was_promoted && place.kind() == Kind::Filter => "it went live, and is no longer".to_owned(),
            Some(live) if was_promoted => format!("it went live, but {} has replaced it", live.name),
            Some(live) if live.name == candidate.name => format!("the other {} is live {when}", live.name),
            Some(live) => format!("{} is live {when}", live.name),
            None => "it is not live".to_owned(),
        }
    }

    fn warnings_of(&self, Trial { scope, candidate, .. }: &Trial) -> Vec<String> {
        let mut found = warnings(scope, candidate, self.router.cluster());
        let table = self.router.table();
        let name = &candidate.name;
        let is_replaced = |filter: &Arc<Filter>| filter.scope == *scope && filter.deployment().name == *name;
        if candidate.program.kind() == Kind::Filter && table.filters().any(is_replaced) {
            found.push(format!(
                "the live filter {name} is off in the candidate's blocks; to have both, give the candidate another name"
            ));
        }
        found
    }

    /// The trial that the rules should have.
    pub(super) fn trial_of(&self, inputs: &mut Inputs) -> Option<Arc<Trial>> {
        let entry = inputs.record.running_trial()?.clone();
        let known = self.trial.lock().clone().filter(|known| known.entry.id == entry.id);
        if let Some(trial) = known.and_then(|known| known.trial) {
            return Some(trial);
        }

        let start = Time::from_ms(entry.start_ms) + self.status.lock().clock_offset?;
        let plan = Plan::new(entry.plan.block_secs, entry.plan.blocks, entry.plan.measure, entry.plan.seed).ok()?;
        let candidate =
            inputs.deployment(entry.id, &entry.candidate, &entry.candidate.name, entry.place.kind(), &self.runtime);
        let trial = Trial::new(entry.place.scope, candidate, plan, start);
        if start - self.router.cluster().now() > SHARED_LEAD * 2.0 {
            trial.abort("it was planned by another clock");
        }
        Some(trial)
    }

    /// Notes the trial of a table that has just gone live, and aborts it if the change has spoiled it.
    pub(super) fn follow_trial(&self, record: &Record, before: &Table, table: &Table) {
        let mut running = self.trial.lock();
        let known =
            running.take().filter(|known| record.trial.as_ref().is_some_and(|entry| entry.id == known.entry.id));
        let (others, unheard_since) = known.map(|known| (known.others, known.unheard_since)).unwrap_or_default();
        let trial = table.trial().cloned();
        *running = record.trial.clone().map(|entry| RunningTrial { entry, trial, others, unheard_since });

        let Some(trial) = table.trial() else { return };
        let is_new = before.trial().is_none_or(|old| !Arc::ptr_eq(old, trial));
        if is_new {
            let warnings = Some(self.warnings_of(trial).join("; ")).filter(|all| !all.is_empty());
            tracing::info!(candidate = &*trial.candidate.name, scope = %trial.scope, warnings, "a trial begins");
        }
        let live = |table: &Table| -> Vec<_> { table.rules().live().map(|(_, rule)| Arc::as_ptr(rule)).collect() };
        if !is_new && live(before) != live(table) {
            trial.abort("a policy or a filter was changed meanwhile");
        }
        if let Some(failure) =
            table.failures().iter().find(|failure| Arc::ptr_eq(&failure.rule.deployment, &trial.candidate))
        {
            trial.abort(format!("a replica cannot run the candidate: {}", failure.cause));
        }
    }

    /// Pools the figures, and ends the trial if they have a verdict.
    pub(super) fn step_trial(&self) {
        let Some(RunningTrial { entry, trial: Some(trial), .. }) = self.trial.lock().clone() else { return };
        self.router.advance_trial();
        let own = trial.figures();
        // An abort is written into the record, which does not wait for the server.
        let heard = if own.aborted.is_some() { None } else { self.exchange_figures(entry.id, &own) };

        let now = self.router.cluster().now();
        let mut guard = self.trial.lock();
        let Some(running) = guard.as_mut().filter(|running| running.entry.id == entry.id) else { return };
        match heard {
            Some(others) => {
                running.others = others;
                running.unheard_since = None;
            }
            None => {
                running.unheard_since.get_or_insert(now);
            }
        }
        if own.is_complete && running.unheard_since.is_some_and(|since| now - since > VERDICT_TIMEOUT) {
            trial.abort("the replicas' figures could not be put together");
        }
        let status = running.pooled(now);
        drop(guard);

        if status.report.verdict != TrialVerdict::Running {
            self.conclude(&entry, &trial, status);
        }
    }

    /// The other replicas' figures, or none if the server does not answer.
    fn exchange_figures(&self, id: Id, own: &Figures) -> Option<Vec<Figures>> {
        let Some(server) = &self.storage.server else { return Some(Vec::new()) };
        let topic = format!("trial:{}:{}", id.revision, id.writer);
        let replica = self.status.lock().id.clone();
        let reports = server.exchange(&topic, &replica, &serde_json::to_string(own).ok()?, true).ok()?;
        let mut others = Vec::new();
        for report in reports.iter().filter(|report| report.replica != replica) {
            let figures: Figures = serde_json::from_str(&report.json).ok()?;
            // A replica that is gone will send no more.
            others.push(Figures { is_complete: figures.is_complete || report.is_silent, ..figures });
        }
        Some(others)
    }

    fn conclude(&self, entry: &TrialEntry, trial: &Trial, mut status: TrialStatus) {
        if entry.promote && status.report.verdict == TrialVerdict::Better {
            let rule = Rule { scope: trial.scope.clone(), deployment: trial.candidate.fresh() };
            let push = Change::Push { rule, kind: entry.place.kind(), before: None };
            let promoted = self.commit(self.storage.needs_disk, |inputs, writer, others| {
                let is_undisturbed = trial.figures().aborted.is_none();
                if is_undisturbed && let Some(open) = open_trial(&mut inputs.record, entry.id) {
                    open.result = Some(TrialStatus { promoted: true, ..status.clone() });
                    self.edit(&push, inputs, writer, others)?;
                }
                Ok(())
            });
            match promoted {
                Ok(_) => {
                    tracing::info!(candidate = &*status.name, "the trial has ended, and the candidate was better");
                    return;
                }
                Err(cause) => status.report.reason = Some(format!("it could not be put live: {cause}")),
            }
        }

        let state = &mut *self.state.lock();
        let mut inputs = state.inputs.clone();
        if let Some(open) = open_trial(&mut inputs.record, entry.id) {
            open.result = Some(status.clone());
            let verdict = status.report.verdict;
            let reason = &status.report.reason;
            tracing::info!(candidate = &*status.name, %verdict, reason, "the trial has ended");
            self.adopt(state, inputs);
        }
    }
}
