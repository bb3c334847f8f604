//! The shadows that are running, and how decisions reach them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::report::{CAVEAT, DecisionTimes, ShadowReport, Tally};
use crate::decisions::Decision;
use crate::filters::Filtered;
use crate::placement::RouteRequest;
use crate::policy::{Deployment, Kind, Observer, Outcomes, Scope, Snapshot};
use crate::supervisor::Summary;
use crate::types::{Budget, Share, Signal};

/// Each has an instance and a thread.
pub const MAX_SHADOWS: usize = 16;
/// A snapshot that waits keeps its request's body in memory.
pub const MAX_QUEUED: usize = 256;
const MAX_QUEUED_BYTES: usize = 32 << 20;

pub struct Shadow {
    pub scope: Scope,
    pub deployment: Arc<Deployment>,
    /// Woken when there is something to evaluate, and when it is stopped.
    pub signal: Arc<Signal>,
    pub(super) queue: Mutex<VecDeque<(Shown, Arc<Decision>)>>,
    pub(super) tally: Mutex<Tally>,
    /// Those of the live placements, if the candidate wants them.
    pub(super) outcomes: Option<Arc<Outcomes>>,
    room: Arc<Budget>,
    skipped: AtomicU64,
    is_stopped: AtomicBool,
}

/// What one decision has for a shadow.
pub struct Shown {
    shadow: Arc<Shadow>,
    /// None if the shadow is behind.
    pub(super) input: Option<(Arc<Snapshot>, Share)>,
}

impl Shown {
    pub fn send(self, live: &Arc<Decision>) {
        let shadow = self.shadow.clone();
        if self.input.is_none() {
            shadow.skipped.fetch_add(1, Ordering::Relaxed);
        } else if let Some(mut queue) = Some(shadow.queue.lock()).filter(|_| !shadow.is_stopped()) {
            queue.push_back((self, live.clone()));
            shadow.signal.wake();
        }
    }
}

impl Shadow {
    pub(super) fn new(scope: Scope, deployment: Arc<Deployment>, observes: bool) -> Arc<Self> {
        let (signal, queue, tally, skipped, is_stopped) = Default::default();
        let (outcomes, room) = (observes.then(Arc::default), Budget::new(MAX_QUEUED_BYTES));
        Arc::new(Self { scope, deployment, signal, queue, tally, outcomes, room, skipped, is_stopped })
    }

    pub fn kind(&self) -> Kind {
        self.deployment.program.kind()
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Acquire)
    }

    pub fn report(&self) -> ShadowReport {
        let tally = self.tally.lock();
        let times = tally.times.quantile(0.5).zip(tally.times.quantile(0.99));
        ShadowReport {
            candidate: Summary::of(&self.deployment),
            kind: self.kind().to_string(),
            scope: self.scope.to_string(),
            decisions: tally.decisions,
            agreed: tally.agreed,
            faults: tally.faults,
            skipped: self.skipped.load(Ordering::Relaxed),
            last_fault: tally.last_fault.clone(),
            decision_ms: times.map(|(p50, p99)| DecisionTimes { p50, p99 }),
            disagreements: tally.disagreements.iter().map(|(said, _)| said.clone()).collect(),
            caveat: CAVEAT.to_owned(),
        }
    }

    /// What it would have been shown if it were live. `routed_by` is the scope whose policy is.
    fn input<'a>(&self, route: &RouteRequest, routed_by: &Scope, filtered: &'a Filtered) -> Option<&'a Arc<Snapshot>> {
        let last = Some(&filtered.snapshot).filter(|_| filtered.stop.is_none());
        let shown = match self.kind() {
            Kind::Policy => last.filter(|_| self.scope >= *routed_by),
            Kind::Filter => {
                let mut inputs = filtered.inputs.iter();
                let replaced =
                    inputs.find(|(it, _)| it.scope == self.scope && it.deployment.name == self.deployment.name);
                replaced.map(|(_, input)| input).or(last)
            }
        };
        shown.filter(|_| route.is_in(&self.scope))
    }
}

/// At most one policy and one filter for each scope.
#[derive(Default)]
pub struct Shadows(ArcSwap<Vec<Arc<Shadow>>>);

impl Shadows {
    pub fn all(&self) -> Arc<Vec<Arc<Shadow>>> {
        self.0.load_full()
    }

    pub fn find(&self, scope: &Scope, kind: Kind) -> Option<Arc<Shadow>> {
        self.0.load().iter().find(|it| it.scope == *scope && it.kind() == kind).cloned()
    }

    /// Stops the shadow that the scope has of that kind and returns it. `next` takes its place.
    pub fn replace(&self, scope: &Scope, kind: Kind, next: Option<Arc<Shadow>>) -> Option<Arc<Shadow>> {
        let is_it = |it: &&Arc<Shadow>| it.scope == *scope && it.kind() == kind;
        let before = self.0.rcu(|all| all.iter().filter(|it| !is_it(it)).chain(&next).cloned().collect::<Vec<_>>());
        let stopped = before.iter().find(is_it)?;
        stopped.is_stopped.store(true, Ordering::Release);
        stopped.queue.lock().clear();
        stopped.signal.wake();
        Some(stopped.clone())
    }

    /// For each recent disagreement about that request, the live decision and the shadow's.
    pub fn disagreements_of(&self, request_id: &str) -> Vec<[Arc<Decision>; 2]> {
        let mut found = Vec::new();
        for shadow in self.0.load().iter() {
            let all = &shadow.tally.lock().disagreements;
            found
                .extend(all.iter().rev().filter(|(it, _)| &*it.request_id == request_id).map(|(_, both)| both.clone()));
        }
        found
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.load().is_empty()
    }

    pub(crate) fn show(&self, route: &mut RouteRequest, routed_by: &Scope, filtered: &Filtered) -> Vec<Shown> {
        let mut shown = Vec::new();
        for shadow in self.0.load().iter() {
            let Some(snapshot) = shadow.input(route, routed_by, filtered) else { continue };
            let bytes = route.request.body_bytes.clamp(MAX_QUEUED_BYTES / MAX_QUEUED, MAX_QUEUED_BYTES);
            let input = shadow.room.take(bytes).map(|share| (snapshot.clone(), share));
            let is_new = |outcomes: &&Arc<Outcomes>| !route.observers.filters.iter().any(|it| it.is_for(outcomes));
            if let Some(outcomes) = shadow.outcomes.as_ref().filter(|_| input.is_some()).filter(is_new) {
                let observer = Observer::new(outcomes, shadow.signal.clone(), route.request.id.clone(), route.ticket);
                route.observers.filters.push(observer);
            }
            shown.push(Shown { shadow: shadow.clone(), input });
        }
        shown
    }
}
