//! Runs one request's filters, each on the workers that the last has left.
//!
//! Requirements come first, whatever the order of the pushes. Then the tenant's cap is checked, and then cache filters and
//! room filters choose among what is left. Cache filters go before room filters, so that a session waits for a busy worker
//! that has its history. Once the request can wait for a cache no longer, they go last, and can hold nothing.

use std::sync::Arc;

use smallvec::SmallVec;

use super::filter::{Counted, Filter};
use super::guest::Answer;
use crate::policy::decisions::{FilterStep, FilterVerdict, Kept};
use crate::policy::{
    Annotation, Effects, Evaluation, Fault, FaultKind, Input, Kind, Line, Observer, Observers, Reads, Rejection,
    Snapshot, Stage, Verdict,
};
use crate::request::tenant_loads::CapWait;
use crate::request::waiting::Awaited;
use crate::types::{Millis, Position, Share, Signal};

#[derive(Default)]
pub struct Chain<'t>(pub(super) SmallVec<[&'t Arc<Filter>; 4]>);

/// How a chain is to be run.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// A filter that may be slow is not asked, which counts as its fault.
    pub is_overloaded: bool,
    /// A shadow wants to know what each filter was shown.
    pub keeps_inputs: bool,
    /// Wakes the scheduler that will hold the request if a filter says so.
    pub signal: &'a Arc<Signal>,
    /// None if the request's tenant has a place under that cap.
    pub wait_for_cap: &'a dyn Fn(u32) -> Option<CapWait>,
}

/// What the filters have made of a snapshot.
pub struct Filtered {
    /// What the policy is to see, or what the filter that stopped the request saw.
    pub snapshot: Arc<Snapshot>,
    pub stop: Option<Stop>,
    /// The lowest of the operator's and the filters' caps on the tenant's requests in flight.
    pub tenant_cap: Option<u32>,
    /// A cache filter has removed workers, so any wait may be that filter's doing.
    pub is_narrowed_for_cache: bool,
    pub steps: Vec<FilterStep>,
    /// The name of each annotation has its filter's name in front.
    pub annotations: Vec<Annotation>,
    pub effects: Effects,
    pub has_read_loads: bool,
    pub reads: Reads,
    /// What each filter was shown, if a shadow wants to know.
    pub inputs: Vec<(Arc<Filter>, Arc<Snapshot>)>,
    /// Counts the request for the filter that holds it.
    pub held_by: Option<Share>,
    /// The time in filters that take one request at a time.
    pub exclusive: Millis,
}

/// A filter's call for another model.
#[derive(Debug)]
pub struct Redirect {
    pub filter: Arc<str>,
    pub model: Arc<str>,
    /// What else the filter has asked for in that call.
    pub(crate) effects: Effects,
}

/// Why a request does not reach the policy.
pub enum Stop {
    Hold {
        priority: f64,
        line: Option<Line>,
        is_for_cache: bool,
        awaited: Awaited,
    },
    AtCap(CapWait),
    Reject(Rejection),
    Redirect(Redirect),
    /// The filter of that name has faulted.
    Fault(Arc<str>, FaultKind),
    /// The filter of that name has removed every worker.
    NoneLeft(Arc<str>),
}

/// Each filter with the stage at which it is to run.
type Plan<'t> = SmallVec<[(Stage, &'t Arc<Filter>); 4]>;

impl<'t> Chain<'t> {
    /// A candidate runs in place of the scope's filter of the same name, or after the others.
    pub(super) fn add_scope(&mut self, filters: &'t [Arc<Filter>], mut candidate: Option<&'t Arc<Filter>>) {
        for filter in filters {
            let replacement = candidate.take_if(|candidate| candidate.deployment().name == filter.deployment().name);
            self.0.push(replacement.unwrap_or(filter));
        }
        self.0.extend(candidate);
    }

    /// For a fallback: adds the requirements of the model that it stands in for.
    pub(super) fn add_requirements(&mut self, filters: &'t [Arc<Filter>]) {
        self.0.extend(filters.iter().filter(|filter| filter.stage() == Stage::Requirement));
    }

    /// Whether several requests may be in the chain at once. A user's filter that keeps state is promised one
    /// decision at a time. A built-in needs only its calls to be so.
    pub fn allows_overlap(&self) -> bool {
        self.0.iter().all(|filter| filter.guest.is_stateless() || filter.is_builtin())
    }

    /// Whether every filter is a built-in. If so, any thread may wait for the chain.
    pub fn is_builtin(&self) -> bool {
        self.0.iter().all(|filter| filter.is_builtin())
    }

    pub fn has_cache_filter(&self) -> bool {
        self.0.iter().any(|filter| filter.stage() == Stage::Cache)
    }

    pub(crate) fn apply(
        &self,
        snapshot: Snapshot,
        run: Run<'_>,
        observers: &mut Observers,
        counted: &mut Counted,
    ) -> Filtered {
        let snapshot = Arc::new(snapshot);
        let mut plan: Plan<'_> = self.0.iter().map(|&filter| (filter.stage(), filter)).collect();
        if plan.len() < 2 {
            return follow(&mut plan, snapshot, run, observers, counted);
        }
        let planned_requirements = count_requirements(&plan);
        let filtered = follow(&mut plan, snapshot.clone(), run, observers, counted);
        let has_demoted = count_requirements(&plan) < planned_requirements;
        match filtered.stop {
            Some(Stop::NoneLeft(_)) if has_demoted => follow(&mut plan, snapshot, run, observers, counted),
            _ => filtered,
        }
    }
}

fn count_requirements(plan: &Plan<'_>) -> usize {
    plan.iter().filter(|(stage, _)| *stage == Stage::Requirement).count()
}

/// A requirement that turns out to have removed workers for their loads is moved to the room stage of the plan. If
/// a later requirement has found none left, it may find some when the plan is followed again.
fn follow(
    plan: &mut Plan<'_>,
    snapshot: Arc<Snapshot>,
    run: Run<'_>,
    observers: &mut Observers,
    counted: &mut Counted,
) -> Filtered {
    let last = if snapshot.cache_hold.can_hold { Stage::Room } else { Stage::Cache };
    plan.sort_by_key(|(stage, _)| (*stage != Stage::Requirement, *stage == last));
    let mut filtered = Filtered::new(snapshot);
    let mut checked_cap = None;
    for (stage, filter) in plan {
        if *stage != Stage::Requirement && filtered.stops_at_cap(&mut checked_cap, run) {
            return filtered;
        }
        if run.keeps_inputs {
            filtered.inputs.push(((*filter).clone(), filtered.snapshot.clone()));
        }
        let evaluation = filtered.ask(filter, run, observers);
        let has_read_loads =
            evaluation.has_read_loads || Input::GAUGES.iter().any(|gauge| evaluation.reads.asked.has(*gauge));
        let step = filtered.apply_answer(filter, evaluation);
        if *stage == Stage::Requirement && step.verdict == FilterVerdict::Narrowed && has_read_loads {
            *stage = Stage::Room;
        }
        filtered.held_by = filter.count(&step, counted);
        filtered.steps.push(step);
        if filtered.stop.is_some() {
            break;
        }
    }
    if matches!(filtered.stop, None | Some(Stop::Hold { .. })) {
        filtered.stops_at_cap(&mut checked_cap, run);
    }
    filtered
}

impl Filtered {
    fn new(snapshot: Arc<Snapshot>) -> Self {
        Self {
            tenant_cap: snapshot.request.caller.max_in_flight(),
            snapshot,
            stop: None,
            is_narrowed_for_cache: false,
            steps: Vec::new(),
            annotations: Vec::new(),
            effects: Effects::default(),
            has_read_loads: false,
            reads: Reads::default(),
            inputs: Vec::new(),
            held_by: None,
            exclusive: Millis::ZERO,
        }
    }

    /// A filter may lower the cap, so it is checked whenever it is not the one that was `checked`.
    fn stops_at_cap(&mut self, checked: &mut Option<u32>, run: Run<'_>) -> bool {
        let is_new = std::mem::replace(checked, self.tenant_cap) != self.tenant_cap;
        if !is_new {
            return false;
        }
        let Some(wait) = self.tenant_cap.and_then(run.wait_for_cap) else { return false };
        self.stop = Some(Stop::AtCap(wait));
        self.held_by = None;
        true
    }

    fn ask(&mut self, filter: &Filter, run: Run<'_>, observers: &mut Observers) -> Evaluation {
        let snapshot = &self.snapshot;
        let request_id = &snapshot.request.id;
        if run.is_overloaded && !filter.is_builtin() {
            let fault = Fault::new(FaultKind::Overloaded, "requests arrive faster than they are decided");
            filter.guest.note_fault(Some(request_id), &fault);
            return Evaluation::of(Err(fault));
        }
        let Some(Answer { evaluation, outcomes, exclusive }) = filter.guest.call(snapshot) else {
            return Evaluation::of(Err(Fault::not_running()));
        };
        self.exclusive += exclusive;
        if let Some(outcomes) = outcomes
            && evaluation.wants_outcome()
            && !observers.filters.iter().any(|observer| observer.is_for(&outcomes))
        {
            // A filter hears before its next call, and a release wakes the scheduler if that holds anything.
            let signal =
                if matches!(evaluation.verdict, Ok(Verdict::Hold { .. })) { run.signal } else { &filter.guest.signal };
            observers.filters.push(Observer::new(&outcomes, signal.clone(), request_id.clone(), snapshot.ticket));
        }
        evaluation
    }

    fn apply_answer(&mut self, filter: &Filter, mut evaluation: Evaluation) -> FilterStep {
        filter.deployment().sign_rejection(&mut evaluation);
        let name = &filter.deployment().name;
        let stage = filter.stage();
        let other_model = evaluation.other_model(&self.snapshot.request.model).cloned();
        self.has_read_loads |= evaluation.has_read_loads;
        self.reads.merge(evaluation.reads);

        if let Some(model) = other_model {
            let mut effects = Effects::default();
            effects.add(name, Kind::Filter, evaluation.effects);
            // The other filters that matter to the new model run again.
            self.effects = effects.clone();
            self.stop = Some(Stop::Redirect(Redirect { filter: name.clone(), model, effects }));
            let filter = filter.deployment().identity.clone();
            return FilterStep {
                filter,
                verdict: FilterVerdict::Redirected,
                reason: evaluation.reason,
                line: None,
                kept: None,
            };
        }

        self.effects.add(name, Kind::Filter, evaluation.effects);
        if evaluation.verdict.is_ok() {
            let named = |note: Annotation| Annotation { name: [name, ".", &note.name].concat(), ..note };
            self.annotations.extend(evaluation.annotations.into_iter().map(named));
            if let Some(penalty_ms) = evaluation.penalty_ms {
                self.penalize(penalty_ms);
            }
            self.tenant_cap = [self.tenant_cap, evaluation.tenant_cap].into_iter().flatten().min();
        }

        // A cache filter or a room filter that keeps no worker holds the request.
        let mut answer = evaluation.verdict;
        let mut line_name = evaluation.line_name;
        if stage != Stage::Requirement && matches!(&answer, Ok(Verdict::Keep(Some(keeps))) if !keeps.contains(&true)) {
            let reason = if stage == Stage::Cache { "room in a cache" } else { "room on a worker" };
            let line = Line::new(reason, name, &self.snapshot.candidates, Millis(f64::INFINITY));
            answer = Ok(Verdict::Hold { priority: 0.0, line: Some(line) });
            line_name = Some(reason.to_owned());
        }

        let is_for_cache = stage == Stage::Cache;
        let mut kept = None;
        let (verdict, stop) = match answer {
            Ok(Verdict::Keep(Some(keeps))) if keeps.contains(&false) => {
                let stay: Vec<_> =
                    (0..).map(Position).zip(&keeps).filter_map(|(at, stays)| stays.then_some(at)).collect();
                kept = Some(Kept { shown: self.snapshot.candidates.clone(), keeps });
                if stay.is_empty() {
                    (FilterVerdict::Emptied, Some(Stop::NoneLeft(name.clone())))
                } else {
                    self.is_narrowed_for_cache |= is_for_cache && self.snapshot.cache_hold.can_hold;
                    self.narrow(&stay);
                    (FilterVerdict::Narrowed, None)
                }
            }
            Ok(Verdict::Keep(_)) => (FilterVerdict::Passed, None),
            Ok(Verdict::Hold { .. }) if is_for_cache && !self.snapshot.cache_hold.can_hold => {
                (FilterVerdict::Overruled, None)
            }
            Ok(Verdict::Hold { priority, line }) => {
                let awaited = Awaited::Rule { rule: filter.deployment().rule_name(), line: line_name.clone() };
                (FilterVerdict::Held, Some(Stop::Hold { priority, line, is_for_cache, awaited }))
            }
            Ok(Verdict::Reject(why)) => (FilterVerdict::Rejected, Some(Stop::Reject(why))),
            Err(_) if filter.skips_faults => (FilterVerdict::Skipped, None),
            Err(fault) => (FilterVerdict::Failed, Some(Stop::Fault(name.clone(), fault.kind))),
            Ok(Verdict::Route { .. } | Verdict::Skip) => {
                (FilterVerdict::Failed, Some(Stop::Fault(name.clone(), FaultKind::BadOutput)))
            }
        };
        self.stop = stop;
        let line = if verdict == FilterVerdict::Held { line_name } else { None };
        FilterStep { filter: filter.deployment().identity.clone(), verdict, reason: evaluation.reason, line, kept }
    }

    fn penalize(&mut self, mut penalty_ms: Vec<f64>) {
        let snapshot = Arc::make_mut(&mut self.snapshot);
        if let Some(earlier) = &snapshot.penalty_ms {
            for (sum, earlier) in penalty_ms.iter_mut().zip(earlier) {
                *sum += earlier;
            }
        }
        snapshot.penalty_ms = Some(penalty_ms);
    }

    /// The positions are in order, and there is at least one.
    pub fn narrow(&mut self, stay: &[Position]) {
        self.snapshot = Arc::new(self.snapshot.narrowed(stay));
        for annotation in &mut self.annotations {
            annotation.values = Position::pick(stay, &annotation.values);
        }
    }
}
