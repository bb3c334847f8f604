//! How decisions reach a shadow.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::report::{CAVEAT, DecisionTimes, ShadowReport, Tally};
use crate::policy::decisions::Decision;
use crate::policy::{Deployment, Kind, Observer, Observers, Outcomes, Scope, Snapshot};
use crate::routing::chain::Filtered;
use crate::routing::guest::Guest;
use crate::routing::status::Summary;
use crate::routing::warnings::warnings;
use crate::types::{Budget, Share, Signal};

/// A snapshot that waits keeps its request's body in memory.
pub const MAX_QUEUED: usize = 256;
const MAX_QUEUED_BYTES: usize = 32 << 20;

pub struct Shadow {
    pub scope: Scope,
    pub(super) guest: Arc<Guest>,
    /// Woken when there is something to evaluate, and when the shadow is stopped.
    pub signal: Arc<Signal>,
    pub(super) queue: Mutex<VecDeque<Queued>>,
    pub(super) tally: Mutex<Tally>,
    /// The outcomes of the live placements, if the candidate wants them.
    pub(super) outcomes: Option<Arc<Outcomes>>,
    room: Arc<Budget>,
    pub(super) skipped: AtomicU64,
    is_stopped: AtomicBool,
}

/// What one decision has for a shadow.
pub struct Shown {
    shadow: Arc<Shadow>,
    /// None if the shadow is behind.
    input: Option<ShadowInput>,
}

pub(super) struct ShadowInput {
    pub snapshot: Arc<Snapshot>,
    /// Counts the request's body against [`MAX_QUEUED_BYTES`] until it is dropped.
    _room: Share,
}

/// A live decision that waits for the shadow's.
pub(super) struct Queued {
    pub input: ShadowInput,
    pub live: Arc<Decision>,
}

impl Shown {
    pub fn send(self, live: &Arc<Decision>) {
        let Self { shadow, input } = self;
        let Some(input) = input else {
            shadow.skipped.fetch_add(1, Ordering::Relaxed);
            return;
        };
        let mut queue = shadow.queue.lock();
        if !shadow.is_stopped() {
            queue.push_back(Queued { input, live: live.clone() });
            shadow.signal.wake();
        }
    }
}

impl Shadow {
    pub(in crate::routing) fn new(scope: Scope, guest: Arc<Guest>) -> Arc<Self> {
        Arc::new(Self {
            scope,
            signal: Arc::default(),
            queue: Mutex::default(),
            tally: Mutex::default(),
            outcomes: guest.observes().then(Arc::default),
            guest,
            room: Budget::new(MAX_QUEUED_BYTES),
            skipped: AtomicU64::new(0),
            is_stopped: AtomicBool::new(false),
        })
    }

    pub fn deployment(&self) -> &Arc<Deployment> {
        &self.guest.deployment
    }

    pub fn kind(&self) -> Kind {
        self.deployment().program.kind()
    }

    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Ordering::Release);
        self.queue.lock().clear();
        self.signal.wake();
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Acquire)
    }

    pub fn report(&self) -> ShadowReport {
        let tally = self.tally.lock();
        let times = tally.times.quantile(0.5).zip(tally.times.quantile(0.99));
        ShadowReport {
            candidate: Summary::of(self.deployment()),
            kind: self.kind().to_string(),
            scope: self.scope.to_string(),
            decisions: tally.decisions,
            agreed: tally.agreed,
            faults: self.guest.faults(),
            skipped: self.skipped.load(Ordering::Relaxed),
            last_fault: self.guest.last_fault(),
            decision_ms: times.map(|(p50, p99)| DecisionTimes { p50, p99 }),
            disagreements: tally.disagreements.iter().map(|kept| kept.summary.clone()).collect(),
            caveat: CAVEAT.to_owned(),
            warnings: warnings(&self.scope, self.deployment(), &self.guest.host().cluster),
        }
    }

    /// For each recent disagreement about that request, the live decision and the shadow's.
    pub fn disagreements_of(&self, request_id: &str) -> Vec<[Arc<Decision>; 2]> {
        let tally = self.tally.lock();
        let found = tally.disagreements.iter().rev().filter(|kept| &*kept.summary.request_id == request_id);
        found.map(|kept| [kept.live.clone(), kept.shadow.clone()]).collect()
    }

    /// What the shadow would have been shown if it were live.
    fn input<'a>(&self, filtered: &'a Filtered) -> Option<&'a Arc<Snapshot>> {
        let replaced = filtered.inputs.iter().find(|(filter, _)| {
            self.kind() == Kind::Filter
                && filter.scope == self.scope
                && filter.deployment().name == self.deployment().name
        });
        match replaced {
            Some((_, input)) => Some(input),
            None => filtered.stop.is_none().then_some(&filtered.snapshot),
        }
    }

    /// None if the request would not have reached the shadow.
    pub(crate) fn show(self: &Arc<Self>, filtered: &Filtered, observers: &mut Observers) -> Option<Shown> {
        let snapshot = self.input(filtered)?;
        let bytes = snapshot.request.body_bytes.clamp(MAX_QUEUED_BYTES / MAX_QUEUED, MAX_QUEUED_BYTES);
        let input = self.room.take(bytes).map(|room| ShadowInput { snapshot: snapshot.clone(), _room: room });
        if let Some(outcomes) = &self.outcomes
            && input.is_some()
            && !observers.filters.iter().any(|observer| observer.is_for(outcomes))
        {
            let observer = Observer::new(outcomes, self.signal.clone(), snapshot.request.id.clone(), snapshot.ticket);
            observers.filters.push(observer);
        }
        Some(Shown { shadow: self.clone(), input })
    }
}
