//! What one scope has: its filters, its policy with those that can take over from it, and its candidates.
//!
//! A takeover is this replica's own state. It changes no rule, so a rollback goes back one from what was pushed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arc_swap::ArcSwapOption;

use super::filter::Filter;
use super::guest::{Guest, Role};
use super::shadow::Shadow;
use super::status::{Displaced, PolicyStatus, State, Summary};
use super::warnings::warnings;
use crate::policy::{Deployment, Kind, Scope};
use crate::types::{Signal, Time};

#[derive(Default)]
pub struct Route {
    /// Wakes the scope's scheduler. The signal goes from table to table for as long as the scope has a scheduler.
    pub signal: Arc<Signal>,
    /// In the order in which they run.
    pub filters: Vec<Arc<Filter>>,
    pub policy: Option<LivePolicy>,
    /// A trial's candidate stands beside the live rule, so that both keep their memory from block to block.
    pub candidate_policy: Option<LivePolicy>,
    pub candidate_filter: Option<Arc<Filter>>,
    pub shadows: Vec<Arc<Shadow>>,
}

impl Route {
    /// Whether the scope's requests need a scheduler of their own even without a policy, so that a slow rule delays no
    /// others.
    pub fn may_be_slow(&self) -> bool {
        let mut filters = self.filters.iter().chain(&self.candidate_filter);
        self.candidate_policy.is_some() || filters.any(|filter| !filter.is_builtin())
    }

    pub fn has_scheduler(&self) -> bool {
        self.policy.is_some() || self.may_be_slow()
    }

    pub fn policies(&self) -> impl Iterator<Item = &LivePolicy> {
        self.policy.iter().chain(&self.candidate_policy)
    }
}

#[derive(Clone)]
pub struct LivePolicy {
    pub scope: Scope,
    /// The policy that the rules name.
    pub wanted: Arc<Guest>,
    /// The scope's earlier policies, newest first.
    pub earlier: Vec<Arc<Deployment>>,
    /// With no good earlier policy, the scope can leave its requests to a wider scope's.
    pub can_stand_aside: bool,
    pub takeover: Arc<ArcSwapOption<Takeover>>,
}

pub struct Takeover {
    /// None if a wider scope's policy routes.
    successor: Option<Arc<Guest>>,
    displaced: Displaced,
}

/// The start of a fresh instance after a fault. That may take seconds, so the driver chooses where it runs.
#[must_use]
pub struct Rebuild {
    policy: LivePolicy,
    faulty: Arc<Guest>,
    successor: Option<Arc<Deployment>>,
}

impl Rebuild {
    pub fn run(self) {
        let Self { policy, faulty, successor } = self;
        match successor {
            None => _ = faulty.start(),
            Some(successor) => {
                let scope = policy.scope.clone();
                let guest = Guest::new(scope, successor, faulty.role, faulty.signal.clone(), faulty.host().clone());
                if guest.start().is_err() {
                    guest.deployment.set_sound(false);
                    faulty.retry_now();
                    return;
                }
                policy.hand_over(&faulty, Some(guest));
            }
        }
        faulty.signal.wake();
        faulty.host().cluster.wake_holders();
    }
}

impl LivePolicy {
    /// The guest that routes, or None while the scope stands aside.
    pub fn active(&self) -> Option<Arc<Guest>> {
        match &*self.takeover.load() {
            None => Some(self.wanted.clone()),
            Some(takeover) => takeover.successor.clone(),
        }
    }

    fn last_good(&self, faulty: &Guest) -> Option<&Arc<Deployment>> {
        let is_other = |earlier: &Deployment| {
            !earlier.is_same_as(&faulty.deployment) && !earlier.is_same_as(&self.wanted.deployment)
        };
        self.earlier.iter().find(|earlier| earlier.is_sound() && is_other(earlier))
    }

    /// Lets the active guest know whether it has to back off when it keeps faulting.
    pub fn note_successor(&self) {
        let Some(active) = self.active().filter(|active| active.role == Role::Policy) else { return };
        active.has_successor.store(self.can_stand_aside || self.last_good(&active).is_some(), Ordering::Relaxed);
    }

    /// The fresh instance that is due now, if one is.
    pub fn due_rebuild(&self, now: Time) -> Option<Rebuild> {
        let faulty = self.active()?;
        if !faulty.take_retry(now) {
            return None;
        }

        self.note_successor();
        let hands_over = faulty.keeps_faulting() && faulty.has_successor.load(Ordering::Relaxed);
        let successor = if hands_over { self.last_good(&faulty).cloned() } else { None };
        if hands_over && successor.is_none() {
            self.hand_over(&faulty, None);
            return None;
        }
        Some(Rebuild { policy: self.clone(), faulty, successor })
    }

    fn hand_over(&self, faulty: &Guest, successor: Option<Arc<Guest>>) {
        let policy = &*faulty.deployment.name;
        let scope = &self.scope;
        let name = successor.as_ref().map(|guest| guest.deployment.name.clone());
        match name.as_deref() {
            Some(successor) => {
                tracing::error!(policy, %scope, successor, "the policy keeps faulting; the last good one takes over");
            }
            None => tracing::error!(policy, %scope, "the policy keeps faulting; a wider scope's takes over"),
        }
        faulty.host().telemetry.changed(scope, Kind::Policy, name.as_deref().unwrap_or(policy), "takeover");
        faulty.deployment.set_sound(false);

        let displaced = Displaced {
            policy: Summary::of(&faulty.deployment),
            state: State::BackedOff,
            last_fault: faulty.last_fault(),
        };
        self.takeover.store(Some(Arc::new(Takeover { successor, displaced })));
        self.note_successor();
    }

    /// The scope's status, and the deployment that it is about. `wider` is the next wider scope's policy.
    pub fn status(&self, wider: &Arc<Deployment>) -> (PolicyStatus, Arc<Deployment>) {
        let active = self.active();
        let live = active.as_ref().map_or(wider, |guest| &guest.deployment);
        let displaced = self.takeover.load().as_ref().map(|takeover| takeover.displaced.clone());
        let state = match active.as_ref().map_or(State::Live, |guest| guest.state()) {
            State::Live if displaced.is_some() => State::FellBack,
            state => state,
        };
        let previous = self.earlier.first().or(self.can_stand_aside.then_some(wider));

        let status = PolicyStatus {
            policy: Summary::of(live),
            settings: live.settings.shown().clone(),
            state,
            stateless: active.as_ref().is_some_and(|guest| guest.is_stateless()),
            scope: self.scope.to_string(),
            origin: live.origin.to_string(),
            faults: active.as_ref().map_or(0, |guest| guest.faults()),
            last_fault: active.as_ref().and_then(|guest| guest.last_fault()),
            displaced,
            previous: previous.map(|previous| Summary::of(previous)),
            warnings: warnings(&self.scope, live, &self.wanted.host().cluster),
        };
        (status, live.clone())
    }
}
