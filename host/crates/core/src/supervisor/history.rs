//! A scope's current policy and those before it. It has a lock of its own, so that the admin port never waits for
//! a slow policy.

use std::sync::Arc;

use super::status::{Displaced, PolicyStatus, State, Summary};
use crate::policy::{Deployment, Scope};

/// Earlier policies kept for a rollback. Each keeps its compiled code in memory.
pub const MAX_HISTORY: usize = 8;

/// What a scope can go back to.
pub enum Earlier {
    Deployment(Arc<Deployment>),
    /// Having no policy of its own, so that its pool's or the default routes its requests.
    WiderScope,
}

pub struct History {
    pub current: Arc<Deployment>,
    pub state: State,
    pub faults: u64,
    pub last_fault: Option<String>,
    pub displaced: Option<Displaced>,
    /// The current policy kept faulting, and a wider scope routes in its place.
    pub stands_aside: bool,
    /// Oldest first, each with whether it was working when it was replaced.
    earlier: Vec<(Arc<Deployment>, bool)>,
    has_wider_scope: bool,
}

impl History {
    pub fn new(current: Arc<Deployment>, has_wider_scope: bool) -> Self {
        let (last_fault, displaced, earlier) = Default::default();
        Self {
            current,
            state: State::Live,
            faults: 0,
            last_fault,
            displaced,
            stands_aside: false,
            earlier,
            has_wider_scope,
        }
    }

    fn restart(&mut self, current: Arc<Deployment>) {
        *self = Self { earlier: std::mem::take(&mut self.earlier), ..Self::new(current, self.has_wider_scope) };
    }

    pub fn pushed(&mut self, next: Arc<Deployment>, was_sound: bool) {
        if !self.current.is_same_as(&next) && !self.stands_aside {
            self.earlier.retain(|(earlier, _)| !earlier.is_same_as(&self.current));
            self.earlier.push((self.current.clone(), was_sound));
        }
        if self.earlier.len() > MAX_HISTORY {
            self.earlier.remove(0);
        }
        self.restart(next);
    }

    /// Returns to an earlier policy, and forgets those that came after it.
    pub fn went_back(&mut self, to: Arc<Deployment>, displaced: Option<Displaced>) {
        if let Some(at) = self.earlier.iter().rposition(|(earlier, _)| Arc::ptr_eq(earlier, &to)) {
            self.earlier.truncate(at);
        }
        self.restart(to);
        self.displaced = displaced;
        self.running();
    }

    /// Takes the operator's word for what came before the current policy. What is known to have faulted stays so.
    pub fn set_earlier(&mut self, earlier: &[Arc<Deployment>]) {
        let has_failed =
            |it: &Deployment| self.earlier.iter().any(|(known, was_sound)| !was_sound && known.is_same_as(it));
        self.earlier = earlier.iter().map(|it| (it.clone(), !has_failed(it))).collect();
    }

    pub fn stand_aside(&mut self) {
        let displaced = Some(self.as_displaced());
        self.earlier.clear();
        self.went_back(self.current.clone(), displaced);
        self.stands_aside = true;
    }

    pub fn failed_to_start(&mut self, deployment: &Arc<Deployment>) {
        let failed = self.earlier.iter_mut().filter(|(earlier, _)| Arc::ptr_eq(earlier, deployment));
        failed.for_each(|(_, was_sound)| *was_sound = false);
    }

    pub fn as_displaced(&self) -> Displaced {
        Displaced { policy: Summary::of(&self.current), state: State::BackedOff, last_fault: self.last_fault.clone() }
    }

    pub fn running(&mut self) {
        self.state = if self.displaced.is_some() { State::FellBack } else { State::Live };
    }

    fn last(&self, is_wanted: impl Fn(&&(Arc<Deployment>, bool)) -> bool) -> Option<Earlier> {
        let found = self.earlier.iter().rfind(is_wanted).map(|(earlier, _)| Earlier::Deployment(earlier.clone()));
        found.or(self.has_wider_scope.then_some(Earlier::WiderScope))
    }

    fn previous(&self) -> Option<Earlier> {
        self.last(|_| true)
    }

    pub fn last_good(&self) -> Option<Earlier> {
        self.last(|(earlier, was_sound)| *was_sound && !earlier.is_same_as(&self.current))
    }

    /// The deployment that routes the scope's requests, given the `wider` scope's.
    pub fn live<'a>(&'a self, wider: &'a Arc<Deployment>) -> &'a Arc<Deployment> {
        if self.stands_aside { wider } else { &self.current }
    }

    pub fn status(&self, scope: &Scope, wider: &Arc<Deployment>) -> PolicyStatus {
        let live = self.live(wider);
        PolicyStatus {
            policy: Summary::of(live),
            settings: live.settings.clone(),
            state: self.state,
            scope: scope.to_string(),
            origin: live.origin.to_string(),
            faults: self.faults,
            last_fault: self.last_fault.clone(),
            displaced: self.displaced.clone(),
            previous: self.previous().map(|previous| match previous {
                Earlier::Deployment(earlier) => Summary::of(&earlier),
                Earlier::WiderScope => Summary::of(wider),
            }),
        }
    }
}
