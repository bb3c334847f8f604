//! One live filter, and what it has done. Unlike a policy, a filter has no fallback and is never replaced for faulting.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smallvec::SmallVec;
use utoipa::ToSchema;

use super::guest::Guest;
use super::status::State;
use super::warnings::warnings;
use crate::fleet::Worker;
use crate::policy::decisions::{FilterStep, FilterVerdict, Kept};
use crate::policy::{Deployment, Scope, Stage};
use crate::types::{Budget, BySlot, Share};

/// The lines of one filter. Further lines are counted as "other".
const MAX_LINES: usize = 32;

pub struct Filter {
    pub scope: Scope,
    pub(super) guest: Arc<Guest>,
    pub(super) skips_faults: bool,
    tally: Mutex<Tally>,
}

/// The verdicts that have been counted for one placement, each with its filter's address. A held request is offered
/// again and again, and counts once.
#[derive(Default)]
pub(crate) struct Counted(SmallVec<[(usize, FilterVerdict); 3]>);

#[derive(Default)]
struct Tally {
    verdicts: BTreeMap<FilterVerdict, u64>,
    removals: BySlot<Removals>,
    /// Counts the requests that the filter holds, by the names of their lines.
    held: BTreeMap<String, Arc<Budget>>,
}

/// How often the filter has removed the worker in one slot.
#[derive(Default)]
struct Removals {
    worker_id: u64,
    count: u64,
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
    /// Requirements run first, then cache filters, and then room filters.
    pub kind: Stage,
    /// Whether it has declared that several instances of it may decide at once.
    pub stateless: bool,
    pub sha256: String,
    pub origin: String,
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    /// `reject` or `skip`.
    pub on_fault: String,
    /// The requests that have had each verdict since it went live.
    #[schema(value_type = BTreeMap<String, u64>)]
    pub verdicts: BTreeMap<FilterVerdict, u64>,
    /// The requests that it is holding, by the names of their lines.
    pub held: BTreeMap<String, usize>,
    /// `live`, or `backed_off` while it faults on every request.
    pub state: State,
    pub faults: u64,
    pub last_fault: Option<String>,
    /// Why it may never apply.
    pub warnings: Vec<String>,
}

impl Filter {
    pub(super) fn new(scope: Scope, guest: Arc<Guest>) -> Self {
        let skips_faults = guest.deployment.skips_faults() == Some(true);
        Self { scope, guest, skips_faults, tally: Mutex::default() }
    }

    pub fn deployment(&self) -> &Arc<Deployment> {
        &self.guest.deployment
    }

    pub fn stage(&self) -> Stage {
        self.guest.stage()
    }

    pub(super) fn is_builtin(&self) -> bool {
        self.deployment().program.is_builtin()
    }

    /// Counts the step's verdict. A request that the filter holds is counted until the share is dropped.
    pub(super) fn count(&self, step: &FilterStep, counted: &mut Counted) -> Option<Share> {
        let mut tally = self.tally.lock();
        let verdict = (std::ptr::from_ref(self).addr(), step.verdict);
        if !counted.0.contains(&verdict) {
            counted.0.push(verdict);
            self.count_verdict(&mut tally, step);
        }
        if step.verdict != FilterVerdict::Held {
            return None;
        }
        Some(tally.line(step.line.as_deref().unwrap_or_default()).overdraw(1))
    }

    fn count_verdict(&self, tally: &mut Tally, step: &FilterStep) {
        let count = tally.verdicts.entry(step.verdict).or_default();
        *count += 1;
        // The first such verdict shows whoever keeps the last good revision that this one does more than fault.
        if *count == 1 && !matches!(step.verdict, FilterVerdict::Failed | FilterVerdict::Skipped) {
            self.deployment().count_branch(&step.verdict.to_string());
        }
        let Some(Kept { shown, keeps }) = &step.kept else { return };
        for ((&slot, &id), _) in shown.slots.iter().zip(&shown.ids).zip(keeps).filter(|(_, is_kept)| !**is_kept) {
            let removals = tally.removals.grow_to(slot, Removals::default);
            if removals.worker_id != id {
                *removals = Removals { worker_id: id, count: 0 };
            }
            removals.count += 1;
        }
    }

    pub(crate) fn runs_same_program_as(&self, other: &Self) -> bool {
        self.deployment().program.sha256() == other.deployment().program.sha256()
    }

    /// How often the filter has removed that worker.
    pub fn removals(&self, worker: &Worker) -> u64 {
        match self.tally.lock().removals.get(worker.slot()) {
            Some(removals) if removals.worker_id == worker.id => removals.count,
            _ => 0,
        }
    }

    pub fn status(&self) -> FilterStatus {
        let deployment = self.deployment();
        let tally = self.tally.lock();
        FilterStatus {
            name: deployment.name.clone(),
            scope: self.scope.to_string(),
            kind: self.stage(),
            stateless: self.guest.is_stateless(),
            sha256: deployment.program.sha256().to_owned(),
            origin: deployment.origin.to_string(),
            settings: deployment.settings.shown().clone(),
            on_fault: if self.skips_faults { "skip" } else { "reject" }.to_owned(),
            verdicts: tally.verdicts.clone(),
            held: tally.held.iter().map(|(line, count)| (line.clone(), count.used())).collect(),
            state: self.guest.state(),
            faults: self.guest.faults(),
            last_fault: self.guest.last_fault(),
            warnings: warnings(&self.scope, deployment, &self.guest.host().cluster),
        }
    }
}
