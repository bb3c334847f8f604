//! What a push, a removal, a rollback, a reload and a merge each do to the record. All of it is pure.

mod configuration;
mod filters;
mod merging;

use std::collections::BTreeSet;
use std::sync::Arc;

use pointsman_core::policy::{Kind, Scope};

use super::desired::{Configured, Previous, View};
use super::record::{Action, Anchor, Id, Place, Position, Push, Record, Writer};
use super::spec::{Fingerprint, Spec};

/// Earlier pushes of one policy or filter that are kept for a rollback. Each keeps its component in memory.
pub const MAX_HISTORY: usize = 8;
/// Removed filters and policies whose history is kept.
const MAX_REMOVED: usize = 32;

/// What a configuration names, without the components.
pub type Fingerprints = Vec<(Place, Fingerprint)>;

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error("no policy is set for {0}")]
    NoSuchPolicy(Scope),
    #[error("{0} has no filter of that name")]
    NoSuchFilter(Scope),
    #[error("{0} has no other filter called {1}, so this one cannot go before it")]
    NothingToPrecede(Scope, String),
    #[error("there is no earlier policy to go back to")]
    NoEarlierPolicy,
    #[error("there is no change of a filter to undo")]
    NoEarlierFilter,
    #[error(
        "what the filter {0} replaced is not kept, as only {MAX_HISTORY} earlier pushes are; push the one that you want, or remove it"
    )]
    HistoryEnds(String),
    #[error("the default policy can be replaced but not removed")]
    DefaultStays,
}

pub struct Editor<'a> {
    pub record: &'a mut Record,
    pub writer: &'a mut Writer,
    pub configured: &'a [Configured],
    /// The other replicas' configurations. A policy is pushed over them too, so that it reaches all that are running.
    pub others: &'a [Fingerprints],
}

/// A push that has no id yet.
struct Draft {
    place: Place,
    action: Action,
    over: BTreeSet<Option<Fingerprint>>,
    replaces: BTreeSet<Id>,
    /// None for a push that gets its position when it is added, ahead of the filters in `before`.
    position: Option<Position>,
    before: Vec<Anchor>,
}

impl Draft {
    fn new(
        place: &Place,
        action: Action,
        over: impl IntoIterator<Item = Option<Fingerprint>>,
        replaces: BTreeSet<Id>,
    ) -> Self {
        Self {
            place: place.clone(),
            action,
            over: over.into_iter().collect(),
            replaces,
            position: None,
            before: Vec::new(),
        }
    }
}

/// All the pushes of a place, except those that `stay` and their histories.
fn all_except(view: &View<'_>, stay: &[&Push]) -> BTreeSet<Id> {
    let stays = |id: &Id| stay.iter().any(|push| push.id == *id || push.replaces.contains(id));
    view.pushes.iter().map(|push| push.id).filter(|id| !stays(id)).collect()
}

/// The place's fingerprint under that configuration.
pub fn configured_for(place: &Place, configuration: &Fingerprints) -> Option<Fingerprint> {
    let is_match = |other: &Place, fingerprint: &Fingerprint| match place.kind() {
        Kind::Policy => other == place,
        Kind::Filter => other.scope == place.scope && place.instead_of.as_ref() == Some(fingerprint),
    };
    configuration.iter().find(|(other, fingerprint)| is_match(other, fingerprint)).map(|(_, found)| found.clone())
}

impl Editor<'_> {
    fn view<'v>(&'v self, place: &'v Place) -> View<'v> {
        View::of(place, self.configured, self.record)
    }

    /// The configurations that a change of that place is made over.
    fn over(&self, place: &Place) -> BTreeSet<Option<Fingerprint>> {
        match place.kind() {
            Kind::Filter if self.view(place).own.is_some() => [place.instead_of.clone()].into(),
            Kind::Filter => [None].into(),
            Kind::Policy => {
                let others = self.others.iter().map(|other| configured_for(place, other));
                others.chain([self.view(place).fingerprint()]).collect()
            }
        }
    }

    fn add(&mut self, draft: Draft) -> Id {
        let Draft { place, action, over, mut replaces, position, before } = draft;
        self.trim_history(&mut replaces);

        let id = self.writer.next(self.record);
        let position = position.unwrap_or(Position { since: id, before });
        let replaces_configured_filter = place.instead_of.is_some() && matches!(action, Action::Run(_));
        let beside = if replaces_configured_filter { self.configured_beside(&place) } else { BTreeSet::new() };
        self.record.pushes.push(Push { id, place, action, over, replaces, position, beside, is_brought: false });
        self.forget_old_removals();
        id
    }

    /// Drops the pushes past [`MAX_HISTORY`], both from a new push's history and from the record.
    fn trim_history(&mut self, history: &mut BTreeSet<Id>) {
        history.retain(|id| self.record.get(*id).is_some());
        // A change of the configuration has an entry of its own, beside that of the rule which it replaced.
        let is_step = |id: &&Id| self.record.get(**id).is_some_and(|push| push.action != Action::Configure);
        let past_step_limit = history.iter().rev().filter(is_step).nth(MAX_HISTORY).copied();
        let past_entry_limit = history.iter().nth_back(2 * MAX_HISTORY + 1).copied();
        if let Some(newest_dropped) = past_step_limit.max(past_entry_limit) {
            self.record.pushes.retain(|push| push.id > newest_dropped || !history.contains(&push.id));
            history.retain(|id| *id > newest_dropped);
        }
    }

    /// The contents of the scope's configured filters, except the one that the place is about.
    fn configured_beside(&self, place: &Place) -> BTreeSet<Fingerprint> {
        let filters =
            self.configured.iter().filter(|own| own.place.scope == place.scope && own.place.kind() == Kind::Filter);
        filters.filter(|own| !own.is_subject_of(place)).map(|own| own.content.clone()).collect()
    }

    /// Gives the push a new id, so that it is newer than all that it replaces.
    fn reissue(&mut self, push: Push) {
        self.record.pushes.retain(|other| other.id != push.id);
        let id = self.writer.next(self.record);
        self.record.pushes.push(Push { id, ..push });
    }

    /// A removal of something configured is never forgotten, since that would put it back.
    fn forget_old_removals(&mut self) {
        let replaced: BTreeSet<_> = self.record.pushes.iter().flat_map(|push| &push.replaces).collect();
        let is_forgettable = |push: &&Push| {
            push.spec().is_none() && push.over.iter().all(Option::is_none) && !replaced.contains(&push.id)
        };
        let old = self.record.pushes.iter().rev().filter(is_forgettable).skip(MAX_REMOVED);
        let forgotten: BTreeSet<_> = old.flat_map(|push| push.replaces.iter().copied().chain([push.id])).collect();
        self.record.pushes.retain(|push| !forgotten.contains(&push.id));
    }

    /// A replica's configuration may have won without any entry in the record. This adds that entry to the history,
    /// before a push goes on top.
    fn note_configured(&mut self, place: &Place) {
        let view = self.view(place);
        let mut unnamed = self.over(place);
        unnamed.retain(|fingerprint| view.pushes.iter().all(|push| !push.over.contains(fingerprint)));
        if !unnamed.is_empty() && !view.pushes.is_empty() {
            self.add(Draft::new(place, Action::Configure, unnamed, all_except(&view, &[])));
        }
    }

    pub fn push_policy(&mut self, scope: &Scope, spec: Arc<Spec>) -> Id {
        let place = Place::of_policy(scope);
        self.note_configured(&place);
        // A push of what is live starts it afresh, and is no further step back.
        let live = self.view(&place).current().pop();
        let same = live.filter(|live| live.spec().is_some_and(|live| live.runs_same_as(&spec))).map(|live| live.id);
        self.record.pushes.retain(|push| Some(push.id) != same);
        let replaces = all_except(&self.view(&place), &[]);
        self.add(Draft::new(&place, Action::Run(spec), self.over(&place), replaces))
    }

    pub fn remove_policy(&mut self, scope: &Scope) -> Result<(), ChangeError> {
        let place = Place::of_policy(scope);
        let view = self.view(&place);
        if *scope == Scope::Default {
            return Err(ChangeError::DefaultStays);
        }
        if view.source(view.current().pop()).is_none() {
            return Err(ChangeError::NoSuchPolicy(scope.clone()));
        }
        self.add(Draft::new(&place, Action::Remove, self.over(&place), all_except(&view, &[])));
        Ok(())
    }

    pub fn roll_back_policy(&mut self, scope: &Scope) -> Result<(), ChangeError> {
        let place = Place::of_policy(scope);
        let view = self.view(&place);
        let current = view.current().pop();
        if view.source(current).is_none() {
            return Err(ChangeError::NoSuchPolicy(scope.clone()));
        }
        match view.previous(current) {
            Previous::Forgotten | Previous::Nothing if *scope == Scope::Default => Err(ChangeError::NoEarlierPolicy),
            Previous::Forgotten | Previous::Nothing => self.remove_policy(scope),
            Previous::Push(_) | Previous::Configured => {
                self.undo(&place, current.map(|push| push.id));
                Ok(())
            }
        }
    }

    /// Makes the push before `current` current, or else what is configured.
    fn undo(&mut self, place: &Place, current: Option<Id>) {
        let view = self.view(place);
        let push = current.and_then(|id| self.record.get(id));
        let mut undone = BTreeSet::from_iter(current);
        let mut renewed = None;
        if let Previous::Push(previous) = view.previous(push) {
            let history = push.iter().flat_map(|push| &push.replaces).filter(|id| self.record.get(**id).is_some());
            // A later push that is for other replicas only is what they go back to.
            let is_passed = |push: &&Push| push.id > previous.id && (view.applies(push) || !view.applies(previous));
            undone.extend(history.clone().filter_map(|id| self.record.get(*id)).filter(is_passed).map(|push| push.id));

            // The rest of the history stays history, also if `previous` was made without knowledge of it.
            let replaces: BTreeSet<_> =
                history.filter(|id| **id < previous.id).chain(&previous.replaces).copied().collect();
            let over = if view.applies(previous) { previous.over.clone() } else { self.over(place) };
            if over != previous.over || replaces != previous.replaces {
                renewed = Some(Push { over, replaces, ..previous.clone() });
            }
        }

        self.record.pushes.retain(|push| !undone.contains(&push.id));
        match renewed {
            Some(push) => self.reissue(push),
            // The rollback adds no push, but is a new revision all the same.
            None => _ = self.writer.next(self.record),
        }
    }
}
