//! Asks a shadow's candidate, and compares its answers with what was really done.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::intake::{MAX_QUEUED, Queued, Shadow};
use super::report::{Disagreement, KeptDisagreement, MAX_DISAGREEMENTS};
use crate::policy::decisions::{Decision, FilterStep, FilterVerdict, Kept};
use crate::policy::{EffectRow, Effects, Evaluation, Identity, Kind, Observer, Outcome, Snapshot, Stage, Verdict};
use crate::routing::guest::Answer;
use crate::types::Position;

pub struct Evaluator {
    shadow: Arc<Shadow>,
    /// By the tickets whose outcomes the candidate expects.
    owed: HashMap<u64, Observer>,
    /// Outcomes that have overtaken their decisions.
    early: VecDeque<Outcome>,
}

impl Evaluator {
    pub fn new(shadow: Arc<Shadow>) -> Self {
        Self { shadow, owed: HashMap::new(), early: VecDeque::new() }
    }

    /// Works off the queue.
    pub fn run(&mut self) {
        self.shadow.signal.take();
        loop {
            self.deliver_outcomes();
            let Some(Queued { input, live }) = self.shadow.queue.lock().pop_front() else { return };
            self.evaluate(&input.snapshot, live);
        }
    }

    fn deliver_outcomes(&mut self) {
        let new = self.shadow.outcomes.iter().flat_map(|all| all.take()).map(|(_, outcome)| outcome);
        for outcome in std::mem::take(&mut self.early).into_iter().chain(new) {
            match self.owed.remove(&outcome.ticket) {
                Some(mut observer) => observer.outcome = outcome,
                None => self.early.push_back(outcome),
            }
        }
        self.early.drain(..self.early.len().saturating_sub(MAX_QUEUED));
        self.shadow.guest.deliver_outcomes();
    }

    fn evaluate(&mut self, snapshot: &Arc<Snapshot>, live: Arc<Decision>) {
        let guest = &self.shadow.guest;
        let began = guest.host().cluster.now();
        let Some(Answer { evaluation, outcomes, .. }) = guest.call(snapshot) else {
            self.shadow.skipped.fetch_add(1, Ordering::Relaxed);
            return;
        };
        let took = guest.host().cluster.now() - began;
        if let Some(outcomes) = outcomes
            && evaluation.wants_outcome()
        {
            let observer =
                || Observer::new(&outcomes, guest.signal.clone(), snapshot.request.id.clone(), snapshot.ticket);
            self.owed.entry(snapshot.ticket).or_insert_with(observer);
        }

        let own = self.record(snapshot, evaluation);
        let [live_said, shadow_said] = match self.shadow.kind() {
            Kind::Policy => [&*live, &own].map(outcome_of),
            Kind::Filter => verdicts_of(&live, &own),
        };
        let mut tally = self.shadow.tally.lock();
        tally.decisions += 1;
        tally.times.add(took);
        if live_said == shadow_said && own.summary().fault.is_none() {
            tally.agreed += 1;
            return;
        }

        let summary = Disagreement { request_id: snapshot.request.id.clone(), live: live_said, shadow: shadow_said };
        let shadow = Arc::new(own.beside(&live));
        tally.disagreements.truncate(MAX_DISAGREEMENTS - 1);
        tally.disagreements.push_front(KeptDisagreement { summary, live, shadow });
    }

    fn record(&self, snapshot: &Snapshot, evaluation: Evaluation) -> Decision {
        let redirects = evaluation.other_model(&snapshot.request.model).is_some();
        let Evaluation { verdict, annotations, reason, effects: asked, line_name, reads, .. } = evaluation;
        let identity = &self.shadow.deployment().identity;
        let fault = verdict.as_ref().err().map(|fault| fault.kind.name());
        let Choice { branch, chosen, as_filter, kept } = match verdict {
            _ if redirects => Choice::new("other_model", FilterVerdict::Redirected),
            Ok(verdict) => Choice::of(verdict, self.shadow.guest.stage(), snapshot),
            Err(_) => Choice::new("fault", FilterVerdict::Failed),
        };

        let policy = Identity { name: format!("{} (shadow)", identity.name).into(), ..Identity::clone(identity) };
        let mut decision = Decision::new(snapshot, policy.into(), &branch, chosen, fault, annotations, reads);
        let mut effects = Effects::default();
        effects.add(&identity.name, self.shadow.kind(), asked);
        decision.effects = effects.describe(snapshot.keeps_client_values);
        if self.shadow.kind() == Kind::Filter {
            decision.filters.push(FilterStep {
                filter: identity.clone(),
                verdict: as_filter,
                reason,
                line: line_name,
                kept,
            });
        } else {
            decision.reason = reason;
        }
        decision
    }
}

/// A shadow's answer, in the terms of a decision's record.
struct Choice {
    branch: String,
    chosen: Option<Position>,
    as_filter: FilterVerdict,
    /// See [`FilterStep::kept`].
    kept: Option<Kept>,
}

impl Choice {
    fn new(branch: impl Into<String>, as_filter: FilterVerdict) -> Self {
        Self { branch: branch.into(), chosen: None, as_filter, kept: None }
    }

    fn of(verdict: Verdict, stage: Stage, snapshot: &Snapshot) -> Self {
        match verdict {
            Verdict::Route { position, branch } => {
                Self { chosen: Some(position), ..Self::new(branch, FilterVerdict::Passed) }
            }
            Verdict::Keep(Some(keeps)) if !keeps.contains(&true) && stage != Stage::Requirement => {
                Self::new("hold", FilterVerdict::Held)
            }
            Verdict::Keep(Some(keeps)) if keeps.contains(&false) => {
                let verdict = if keeps.contains(&true) { FilterVerdict::Narrowed } else { FilterVerdict::Emptied };
                let kept = Kept { shown: snapshot.candidates.clone(), keeps };
                Self { kept: Some(kept), ..Self::new(verdict.to_string(), verdict) }
            }
            Verdict::Keep(_) => Self::new("passed", FilterVerdict::Passed),
            Verdict::Skip => Self::new("skip", FilterVerdict::Passed),
            Verdict::Hold { .. } => Self::new("hold", FilterVerdict::Held),
            Verdict::Reject(_) => Self::new("reject", FilterVerdict::Rejected),
        }
    }
}

/// The chosen worker, or else the branch.
fn outcome_of(decision: &Decision) -> String {
    let summary = decision.summary();
    summary.worker.map_or(summary.branch, |worker| worker.to_string())
}

/// Describes what was done live and what a shadow filter did, in the same words if they agree.
///
/// A filter that would replace a live one must do as that did. A new filter must leave the request the worker that it
/// got.
fn verdicts_of(live: &Decision, shadow: &Decision) -> [String; 2] {
    let own = &shadow.filters[0];
    let describe = |step: &FilterStep, decision: &Decision| {
        let removed = step.row().removed;
        let verdict =
            if removed.is_empty() { step.verdict.to_string() } else { format!("removed {}", removed.join(", ")) };
        let effects = EffectRow::all_in(&decision.effects).into_iter().filter(|row| *row.rule == *step.filter.name);
        effects.fold(verdict, |words, row| format!("{words}; {}", row.effect))
    };
    if let Some(replaced) = live.filters.iter().rfind(|step| step.filter.name == own.filter.name) {
        return [describe(replaced, live), describe(own, shadow)];
    }

    let live_outcome = outcome_of(live);
    let agrees = matches!(own.verdict, FilterVerdict::Passed | FilterVerdict::Narrowed | FilterVerdict::Overruled)
        && !own.row().removed.iter().any(|worker| **worker == live_outcome);
    [live_outcome.clone(), if agrees { live_outcome } else { describe(own, shadow) }]
}
