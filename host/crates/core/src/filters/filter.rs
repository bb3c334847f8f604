//! One live filter: its instance, and what it has done.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::decisions::{FilterStep, FilterVerdict};
use crate::fleet::Worker;
use crate::policy::{
    Deployment, Evaluation, Fault, FaultKind, ON_FAULT, Outcomes, Policy, Scope, Snapshot, StartError,
};
use crate::supervisor::Surroundings;
use crate::types::{Budget, BySlot, Share};

/// Of one filter. Further lines are counted as "other".
const MAX_LINES: usize = 32;

pub struct Filter {
    pub scope: Scope,
    pub deployment: Arc<Deployment>,
    pub(super) skips_faults: bool,
    surroundings: Arc<Surroundings>,
    /// Held during a call.
    running: Mutex<Running>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Running {
    /// None after a fatal fault. The next request starts another.
    instance: Option<Box<dyn Policy>>,
    outcomes: Arc<Outcomes>,
}

#[derive(Default)]
struct Tally {
    verdicts: BTreeMap<FilterVerdict, u64>,
    /// The id of the worker in each slot, and how often it was removed.
    removals: BySlot<(u64, u64)>,
    /// Counts the requests that it holds, by the names of their lines.
    held: BTreeMap<String, Arc<Budget>>,
    last_fault: Option<String>,
}

impl Tally {
    fn line(&mut self, name: &str) -> &Arc<Budget> {
        if self.held.len() >= MAX_LINES {
            self.held.retain(|_, count| count.used() > 0);
        }
        let name = if self.held.len() < MAX_LINES || self.held.contains_key(name) { name } else { "other" };
        self.held.entry(name.to_owned()).or_insert_with(|| Budget::new(usize::MAX))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FilterStatus {
    pub name: Arc<str>,
    /// `default` for the whole gateway, `pool:NAME` or `model:NAME`.
    pub scope: String,
    pub sha256: String,
    pub origin: String,
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    /// `reject` or `skip`.
    pub on_fault: String,
    #[schema(value_type = BTreeMap<String, u64>)]
    pub verdicts: BTreeMap<FilterVerdict, u64>,
    /// The requests that it is holding, by the names of their lines.
    pub held: BTreeMap<String, usize>,
    pub faults: u64,
    pub last_fault: Option<String>,
}

impl Filter {
    /// Blocks while it configures itself.
    pub(super) fn start(
        scope: Scope,
        deployment: Arc<Deployment>,
        surroundings: Arc<Surroundings>,
    ) -> Result<Self, StartError> {
        let skips_faults = match deployment
            .settings
            .get(ON_FAULT)
            .map(|it| it.as_str().unwrap_or_default().trim().to_lowercase())
            .as_deref()
        {
            None | Some("reject" | "refuse") => false,
            Some("skip") => true,
            Some(_) => return Err(format!("`{ON_FAULT}` must be reject or skip").into()),
        };
        let running = Mutex::new(Running { instance: Some(surroundings.start(&deployment)?), ..Running::default() });
        Ok(Self { scope, deployment, skips_faults, surroundings, running, tally: Mutex::default() })
    }

    /// Also gives where to leave the ticket's outcome, if the instance wants it.
    pub(super) fn apply(&self, snapshot: &Arc<Snapshot>) -> (Evaluation, Option<Arc<Outcomes>>) {
        let running = &mut *self.running.lock();
        self.deliver(running);
        let instance = running.instance.take().map_or_else(|| self.surroundings.start(&self.deployment), Ok);
        let evaluation = match instance {
            Ok(instance) => running.instance.insert(instance).select(snapshot),
            Err(cause) => Evaluation::of(Err(Fault::new(FaultKind::Trap, cause.to_string()))),
        };
        if let Err(fault) = &evaluation.verdict {
            self.faulted(running, &snapshot.request.id, fault);
        }
        let is_owed = evaluation.wants_outcome() && running.instance.as_ref().is_some_and(|it| it.observes());
        (evaluation, is_owed.then(|| running.outcomes.clone()))
    }

    /// Says whether anything had finished. A filter that is in a call is told before its next.
    pub(super) fn deliver_outcomes(&self) -> bool {
        self.running.try_lock().is_some_and(|mut running| self.deliver(&mut running))
    }

    fn deliver(&self, running: &mut Running) -> bool {
        let outcomes = running.outcomes.take();
        for (request_id, outcome) in &outcomes {
            if let Some(Err(fault)) = running.instance.as_mut().map(|instance| instance.finished(*outcome)) {
                self.faulted(running, request_id, &fault);
            }
        }
        !outcomes.is_empty()
    }

    fn faulted(&self, running: &mut Running, request_id: &str, fault: &Fault) {
        self.note_fault(request_id, fault);
        if fault.kind.is_fatal() {
            *running = Running::default();
        }
    }

    pub(super) fn note_fault(&self, request_id: &str, fault: &Fault) {
        self.deployment.count_fault(fault.kind, false);
        self.deployment.console.fault(Some(request_id), fault, self.surroundings.clock.now());
        self.tally.lock().last_fault = Some(fault.report());
    }

    /// A request that it holds is counted until the share is dropped.
    pub(super) fn count(&self, step: &FilterStep) -> Option<Share> {
        let mut tally = self.tally.lock();
        let count = tally.verdicts.entry(step.verdict).or_default();
        *count += 1;
        // The first shows whoever keeps the last good revision that this one does more than fault.
        if *count == 1 && !matches!(step.verdict, FilterVerdict::Failed | FilterVerdict::Skipped) {
            self.deployment.count_branch(&step.verdict.to_string());
        }
        if step.verdict == FilterVerdict::Held {
            return Some(tally.line(step.line.as_deref().unwrap_or_default()).overdraw(1));
        }
        let (shown, kept) = step.kept.as_ref()?;
        for ((&slot, &id), _) in shown.slots.iter().zip(&shown.ids).zip(kept).filter(|(_, is_kept)| !**is_kept) {
            let counted = tally.removals.grow_to(slot, Default::default);
            *counted = (id, if counted.0 == id { counted.1 + 1 } else { 1 });
        }
        None
    }

    pub(crate) fn runs_same_program_as(&self, other: &Self) -> bool {
        self.deployment.program.sha256() == other.deployment.program.sha256()
    }

    /// How often it has removed that worker.
    pub fn removals(&self, worker: &Worker) -> u64 {
        self.tally.lock().removals.get(worker.slot()).filter(|(id, _)| *id == worker.id).map_or(0, |(_, count)| *count)
    }

    pub fn status(&self) -> FilterStatus {
        let (deployment, tally) = (&self.deployment, self.tally.lock());
        FilterStatus {
            name: deployment.name.clone(),
            scope: self.scope.to_string(),
            sha256: deployment.program.sha256().to_owned(),
            origin: deployment.origin.to_string(),
            settings: deployment.settings.clone(),
            on_fault: if self.skips_faults { "skip" } else { "reject" }.to_owned(),
            verdicts: tally.verdicts.clone(),
            held: tally.held.iter().map(|(line, count)| (line.clone(), count.used())).collect(),
            faults: deployment.counts().faults.values().sum(),
            last_fault: tally.last_fault.clone(),
        }
    }
}
