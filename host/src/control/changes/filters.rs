//! The changes that an operator makes to filters, which are known by the names under which they are listed.

use std::sync::Arc;

use pointsman_core::policy::{Kind, Scope};
use pointsman_protocol::text::clip;

use super::{ChangeError, Draft, Editor, all_except};
use crate::control::desired::{DesiredFilter, Previous, Source, effective};
use crate::control::record::{Action, Id, Place, Push};
use crate::control::spec::Spec;

impl Editor<'_> {
    fn filters(&self, scope: &Scope) -> Vec<DesiredFilter<'_>> {
        effective(self.configured, self.record).filters.remove(scope).unwrap_or_default()
    }

    /// Replaces the scope's filter that is listed under the spec's name, or adds one.
    pub fn push_filter(&mut self, scope: &Scope, spec: Arc<Spec>, before: Option<&str>) -> Result<Id, ChangeError> {
        let name = spec.name.clone();
        let others = self.filters(scope).into_iter().filter(|other| *other.name != *name);
        let following: Vec<_> =
            others.skip_while(|other| Some(&*other.name) != before).flat_map(|other| other.anchors()).collect();
        if let Some(before) = before
            && following.is_empty()
        {
            return Err(ChangeError::NothingToPrecede(scope.clone(), clip(before, 64).to_owned()));
        }

        let mut draft = self.replacing_filter(scope, &name, Action::Run(spec));
        if before.is_some() {
            draft.position = None;
            draft.before = following;
        }
        Ok(self.add(draft))
    }

    pub fn remove_filter(&mut self, scope: &Scope, name: &str) -> Result<(), ChangeError> {
        if self.listed(scope, name).is_none() {
            return Err(ChangeError::NoSuchFilter(scope.clone()));
        }
        let draft = self.replacing_filter(scope, name, Action::Remove);
        self.add(draft);
        Ok(())
    }

    fn listed(&self, scope: &Scope, name: &str) -> Option<Source<'_>> {
        self.filters(scope).into_iter().find(|filter| filter.name == name).map(|filter| filter.source)
    }

    /// Where a push goes that replaces that filter.
    fn place_of(&self, source: Source<'_>) -> Place {
        let Source::Configured(own) = source else { return source.place().clone() };
        let known = self.record.pushes.iter().map(|push| &push.place).rfind(|place| own.is_subject_of(place));
        known.cloned().unwrap_or_else(|| Place { instead_of: Some(own.fingerprint.clone()), ..own.place.clone() })
    }

    fn replacing_filter(&mut self, scope: &Scope, name: &str, action: Action) -> Draft {
        let added = Place::new(scope.clone(), Kind::Filter, name);
        let Some(listed) = self.listed(scope, name) else { return self.replacing(&added, None, action) };
        let place = self.place_of(listed);
        let spec = listed.spec().clone();
        let position = listed.push().map(|push| push.position.clone());
        if place != added {
            self.remove_twin(&added, &spec);
        }
        Draft { position, ..self.replacing(&place, Some(&spec), action) }
    }

    /// A draft that replaces all of the place's pushes, except those that are about other filters than `replaced`.
    pub(super) fn replacing(&self, place: &Place, replaced: Option<&Spec>, action: Action) -> Draft {
        let view = self.view(place);
        let is_other = |push: &&Push| match &push.action {
            Action::Run(spec) => replaced.is_none_or(|own| !own.runs_same_as(spec)),
            Action::Remove => replaced.is_some(),
            Action::Configure => false,
        };
        let (others, own): (Vec<_>, Vec<_>) = view.current().into_iter().partition(is_other);
        let mut replaces = all_except(&view, &others);
        replaces.extend(own.iter().flat_map(|push| &push.replaces));
        let over = own.iter().filter(|push| push.spec().is_some()).flat_map(|push| push.over.clone());
        Draft::new(place, action, over.chain(self.over(place)), replaces)
    }

    /// A pushed filter that the configuration has too is listed once, and so goes when that goes.
    pub(super) fn remove_twin(&mut self, added: &Place, spec: &Spec) {
        if self.view(added).current().iter().filter_map(|push| push.spec()).any(|twin| twin.runs_same_as(spec)) {
            self.add(self.replacing(added, Some(spec), Action::Remove));
        }
    }

    /// Undoes the last change of the filter of that name, or without a name the scope's last change of any.
    pub fn roll_back_filter(&mut self, scope: &Scope, name: Option<&str>) -> Result<(), ChangeError> {
        let listed = name.and_then(|name| self.listed(scope, name));
        let can_be_undone = |push: &&Push| {
            let view = self.view(&push.place);
            let is_its_removal = push.action == Action::Remove && name == Some(view.name());
            // A pushed filter takes the name of one that is removed, and the removal is then the last change of that name.
            let is_meant = match listed {
                Some(Source::Pushed(own, _)) => own.id == push.id || is_its_removal,
                Some(Source::Configured(_)) => false,
                None => name.is_none() || is_its_removal,
            };
            is_meant && view.current().iter().any(|current| current.id == push.id)
        };
        // A change of the configuration is not undone, since that would take away a filter which it names.
        let is_pushed = |push: &&Push| push.place.kind() == Kind::Filter && push.action != Action::Configure;
        let own = self.record.pushes.iter().filter(|push| push.place.scope == *scope).filter(is_pushed);
        let last = own.rev().find(can_be_undone).ok_or(ChangeError::NoEarlierFilter)?;

        let place = last.place.clone();
        if let Previous::Forgotten = self.view(&place).previous(Some(last)) {
            return Err(ChangeError::HistoryEnds(place.name().to_owned()));
        }
        self.undo(&place, Some(last.id));
        Ok(())
    }
}
