//! Runs one request's filters in order, each on the workers that the last has left.

use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;

use super::filter::Filter;
use crate::decisions::{FilterStep, FilterVerdict};
use crate::policy::{
    Annotation, Evaluation, Fault, FaultKind, Line, Observer, Observers, Reads, Rejection, Snapshot, Verdict,
};
use crate::types::{Position, Share, Signal};

static NOBODY: LazyLock<Arc<Signal>> = LazyLock::new(Arc::default);

#[derive(Default)]
pub struct Chain(pub(super) SmallVec<[Arc<Filter>; 4]>);

/// What the filters have made of a snapshot.
pub struct Filtered {
    /// What the policy is to see, or what the filter that stopped the request saw.
    pub snapshot: Arc<Snapshot>,
    pub stop: Option<(Arc<str>, Stop)>,
    pub steps: Vec<FilterStep>,
    /// Each with its filter's name in front.
    pub annotations: Vec<Annotation>,
    pub has_read_loads: bool,
    pub reads: Reads,
    /// What each filter was shown, if a shadow wants to know.
    pub inputs: Vec<(Arc<Filter>, Arc<Snapshot>)>,
    /// Counts the request for the filter that holds it.
    pub held_by: Option<Share>,
}

/// Why a request does not reach the policy.
pub enum Stop {
    Hold { priority: f64, line: Option<Line> },
    Reject(Rejection),
    Fault(FaultKind),
    NoneLeft,
}

impl Chain {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any thread may wait for it.
    pub fn is_quick(&self) -> bool {
        self.0.iter().all(|filter| filter.deployment.program.is_quick())
    }

    /// While `is_overloaded`, a filter that may be slow is not asked, which counts as its fault.
    pub fn apply(
        &self,
        snapshot: Snapshot,
        (is_overloaded, keeps_inputs): (bool, bool),
        observers: &mut Observers,
        signal: &Arc<Signal>,
    ) -> Filtered {
        let (steps, annotations, inputs) = Default::default();
        let mut so_far = Filtered {
            snapshot: Arc::new(snapshot),
            stop: None,
            steps,
            annotations,
            has_read_loads: false,
            reads: Reads::default(),
            inputs,
            held_by: None,
        };
        for filter in &self.0 {
            so_far.inputs.extend(keeps_inputs.then(|| (filter.clone(), so_far.snapshot.clone())));
            let Snapshot { request, ticket, .. } = &*so_far.snapshot;
            let (evaluation, outcomes) = if is_overloaded && !filter.deployment.program.is_quick() {
                let fault = Fault::new(FaultKind::Overloaded, "requests arrive faster than they are decided");
                filter.note_fault(&request.id, &fault);
                (Evaluation::of(Err(fault)), None)
            } else {
                filter.apply(&so_far.snapshot)
            };
            if let Some(outcomes) = outcomes.filter(|new| !observers.filters.iter().any(|it| it.is_for(new))) {
                // A filter hears before its next call, and a release wakes the scheduler if that holds anything.
                let signal = if matches!(evaluation.verdict, Ok(Verdict::Hold { .. })) { signal } else { &NOBODY };
                observers.filters.push(Observer::new(&outcomes, signal.clone(), request.id.clone(), *ticket));
            }
            let step = so_far.take(filter, evaluation);
            so_far.held_by = filter.count(&step);
            so_far.steps.push(step);
            if so_far.stop.is_some() {
                break;
            }
        }
        so_far
    }
}

impl Filtered {
    fn take(&mut self, filter: &Filter, evaluation: Evaluation) -> FilterStep {
        let (name, mut kept) = (&filter.deployment.name, None);
        self.has_read_loads |= evaluation.has_read_loads;
        self.reads.merge(evaluation.reads);
        if evaluation.verdict.is_ok() {
            let named = |it: Annotation| Annotation { name: format!("{name}.{}", it.name), ..it };
            self.annotations.extend(evaluation.annotations.into_iter().map(named));
            evaluation.penalty_ms.into_iter().for_each(|penalty_ms| self.penalize(penalty_ms));
        }
        let (verdict, stop) = match evaluation.verdict {
            Ok(Verdict::Keep(Some(keeps))) if keeps.contains(&false) => {
                let stay: Vec<_> =
                    (0..).map(Position).zip(&keeps).filter(|(_, stays)| **stays).map(|it| it.0).collect();
                kept = Some((self.snapshot.candidates.clone(), keeps));
                if stay.is_empty() {
                    (FilterVerdict::Emptied, Some(Stop::NoneLeft))
                } else {
                    self.narrow(&stay);
                    (FilterVerdict::Narrowed, None)
                }
            }
            Ok(Verdict::Keep(_)) => (FilterVerdict::Passed, None),
            Ok(Verdict::Hold { priority, line }) => (FilterVerdict::Held, Some(Stop::Hold { priority, line })),
            Ok(Verdict::Reject(why)) => (FilterVerdict::Rejected, Some(Stop::Reject(why))),
            Err(_) if filter.skips_faults => (FilterVerdict::Skipped, None),
            Err(fault) => (FilterVerdict::Failed, Some(Stop::Fault(fault.kind))),
            Ok(Verdict::Route { .. } | Verdict::Skip) => {
                (FilterVerdict::Failed, Some(Stop::Fault(FaultKind::BadOutput)))
            }
        };
        self.stop = stop.map(|stop| (name.clone(), stop));
        FilterStep { filter: filter.deployment.identity.clone(), verdict, line: evaluation.line_name, kept }
    }

    fn penalize(&mut self, mut penalty_ms: Vec<f64>) {
        let earlier = &mut Arc::make_mut(&mut self.snapshot).penalty_ms;
        penalty_ms.iter_mut().zip(earlier.iter().flatten()).for_each(|(sum, earlier)| *sum += earlier);
        *earlier = Some(penalty_ms);
    }

    /// The positions are in order, and there is at least one.
    pub fn narrow(&mut self, stay: &[Position]) {
        self.snapshot = Arc::new(self.snapshot.narrowed(stay));
        self.annotations.iter_mut().for_each(|it| it.values = Position::pick(stay, &it.values));
    }
}
