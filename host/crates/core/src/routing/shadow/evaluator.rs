//! Asks a shadow's candidate, and compares its answers with what was really done.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::intake::{MAX_QUEUED, Shadow};
use super::report::{Disagreement, MAX_DISAGREEMENTS};
use crate::policy::decisions::{Decision, FilterStep, FilterVerdict};
use crate::policy::{EffectRow, Effects, Evaluation, Identity, Kind, Observer, Outcome, Snapshot, Stage, Verdict};
use crate::routing::guest::Answer;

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
            let Some((shown, live)) = self.shadow.queue.lock().pop_front() else { return };
            if let Some((snapshot, _)) = &shown.input {
                self.evaluate(snapshot, live);
            }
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
        let Some(Answer { evaluation, outcomes }) = guest.call(snapshot) else {
            self.shadow.skipped.fetch_add(1, Ordering::Relaxed);
            return;
        };
        let took = guest.host().cluster.now() - began;
        if let Some(outcomes) = outcomes.filter(|_| evaluation.wants_outcome()) {
            let observer =
                || Observer::new(&outcomes, guest.signal.clone(), snapshot.request.id.clone(), snapshot.ticket);
            self.owed.entry(snapshot.ticket).or_insert_with(observer);
        }

        let own = self.record(snapshot, evaluation);
        let said = match self.shadow.kind() {
            Kind::Policy => [&*live, &own].map(outcome_of),
            Kind::Filter => verdicts_of(&live, &own),
        };
        let mut tally = self.shadow.tally.lock();
        tally.decisions += 1;
        tally.times.add(took);
        if said[0] == said[1] && own.summary().fault.is_none() {
            return tally.agreed += 1;
        }
        let [live_said, shadow] = said;
        let disagreement = Disagreement { request_id: snapshot.request.id.clone(), live: live_said, shadow };
        tally.disagreements.truncate(MAX_DISAGREEMENTS - 1);
        tally.disagreements.push_front((disagreement, [live.clone(), own.beside(&live).into()]));
    }

    fn record(&self, snapshot: &Snapshot, evaluation: Evaluation) -> Decision {
        let redirects = evaluation.other_model(&snapshot.request.model).is_some();
        let Evaluation { verdict, annotations, reason, effects: asked, line_name, reads, .. } = evaluation;
        let (identity, fault) =
            (&self.shadow.deployment().identity, verdict.as_ref().err().map(|fault| fault.kind.name()));
        let stage = self.shadow.guest.stage();
        let (branch, chosen, as_filter, kept) = match verdict {
            _ if redirects => ("other_model".into(), None, FilterVerdict::Redirected, None),
            Ok(Verdict::Route { position, branch }) => (branch, Some(position), FilterVerdict::Passed, None),
            Ok(Verdict::Keep(Some(keeps))) if !keeps.contains(&true) && stage != Stage::Requirement => {
                ("hold".into(), None, FilterVerdict::Held, None)
            }
            Ok(Verdict::Keep(Some(keeps))) if keeps.contains(&false) => {
                let verdict = if keeps.contains(&true) { FilterVerdict::Narrowed } else { FilterVerdict::Emptied };
                (verdict.to_string(), None, verdict, Some((snapshot.candidates.clone(), keeps)))
            }
            Ok(Verdict::Keep(_)) => ("passed".into(), None, FilterVerdict::Passed, None),
            Ok(Verdict::Skip) => ("skip".into(), None, FilterVerdict::Passed, None),
            Ok(Verdict::Hold { .. }) => ("hold".into(), None, FilterVerdict::Held, None),
            Ok(Verdict::Reject(_)) => ("reject".into(), None, FilterVerdict::Rejected, None),
            Err(_) => ("fault".into(), None, FilterVerdict::Failed, None),
        };
        let policy = Identity { name: format!("{} (shadow)", identity.name).into(), ..Identity::clone(identity) };
        let mut decision = Decision::new(snapshot, policy.into(), &branch, chosen, fault, (annotations, reads));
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

fn outcome_of(decision: &Decision) -> String {
    let summary = decision.summary();
    summary.worker.map_or(summary.branch, |worker| worker.to_string())
}

/// A filter that would replace one must do as that did. A new one must leave the request the worker that it got.
fn verdicts_of(live: &Decision, shadows: &Decision) -> [String; 2] {
    let own = &shadows.filters[0];
    let describe = |step: &FilterStep, decision: &Decision| {
        let verdict = match step.row().removed {
            removed if removed.is_empty() => step.verdict.to_string(),
            removed => format!("removed {}", removed.join(", ")),
        };
        let effects = EffectRow::all_in(&decision.effects).into_iter().filter(|row| *row.rule == *step.filter.name);
        effects.fold(verdict, |words, row| format!("{words}; {}", row.effect))
    };
    if let Some(replaced) = live.filters.iter().rfind(|step| step.filter.name == own.filter.name) {
        return [describe(replaced, live), describe(own, shadows)];
    }
    let went = outcome_of(live);
    let lets_it = matches!(own.verdict, FilterVerdict::Passed | FilterVerdict::Narrowed | FilterVerdict::Overruled)
        && !own.row().removed.iter().any(|worker| **worker == went);
    [went.clone(), if lets_it { went } else { describe(own, shadows) }]
}
