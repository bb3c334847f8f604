//! What a replica writes down when its record meets the server's.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pointsman_core::policy::{Kind, Scope};

use super::{Editor, all_except};
use crate::control::record::{Action, Id, Place, Push, Record};
use crate::control::spec::Spec;

impl Editor<'_> {
    /// In place of a merge, for a gateway that has changed its rules while it ran alone, from the revision `since` on.
    /// What it has removed, replaced or rolled back there was its own business. So it only adds the filters that it was
    /// pushed, and its policies for the scopes where the others have been pushed none.
    pub fn join(&mut self, shared: &Record, since: u64) {
        let replaced: BTreeSet<_> = self.record.pushes.iter().flat_map(|push| &push.replaces).copied().collect();
        let made: Vec<_> = self.record.pushes.extract_if(.., |push| push.id.revision >= since).collect();
        let is_new = |push: &Push| !shared.seen.has(push.id);
        let mut own: Vec<_> = made.iter().filter(|push| is_new(push) && !replaced.contains(&push.id)).collect();
        own.sort_by_key(|push| push.position.since);

        // Whatever the others have, this gateway has not removed.
        let missing: Vec<_> = shared.pushes.iter().filter(|push| self.record.get(push.id).is_none()).cloned().collect();
        self.record.pushes.extend(missing);
        self.record.pushes.sort_by_key(|push| push.id);
        *self.record = self.record.merge(shared);

        for push in own {
            if push.spec().is_none() {
                continue;
            }
            let scope = &push.place.scope;
            let view = self.view(&push.place);
            if push.place.kind() == Kind::Filter {
                let added = Place::new(scope.clone(), Kind::Filter, push.place.name());
                let id = self.add(self.replacing(&added, None, push.action.clone()));
                // The filter's history has not come along, and a rollback must not take that for having none.
                if !push.replaces.is_empty() {
                    self.forget_history(id);
                }
            } else if view.applies(push) && view.current().iter().all(|theirs| theirs.action == Action::Configure) {
                let history = made.iter().filter(|earlier| push.replaces.contains(&earlier.id));
                for spec in history.chain([push]).filter_map(Push::spec) {
                    self.bring_policy(scope, spec.clone());
                }
            }
        }
    }

    fn bring_policy(&mut self, scope: &Scope, spec: Arc<Spec>) {
        let id = self.push_policy(scope, spec);
        if let Some(push) = self.record.pushes.iter_mut().find(|push| push.id == id) {
            push.is_brought = true;
        }
    }

    fn forget_history(&mut self, id: Id) {
        let Some(push) = self.record.pushes.iter_mut().find(|push| push.id == id) else { return };
        let history = std::mem::replace(&mut push.replaces, [Id::FORGOTTEN].into());
        self.record.pushes.retain(|push| !history.contains(&push.id));
    }

    /// Runs after a merge with the server's record. Of two policies that were pushed without knowledge of each other,
    /// the server's stays live. The other is from a replica that has been away, and goes into the history.
    pub fn prefer_policies_of(&mut self, shared: &Record) {
        self.drop_brought_rivals();
        for (place, rivals) in self.rival_policies() {
            let winner = rivals.iter().rfind(|rival| shared.get(rival.id).is_some()).or(rivals.last());
            let Some(winner) = winner else { continue };
            let mut replaces = all_except(&self.view(&place), &[]);
            replaces.remove(&winner.id);
            self.reissue(Push { replaces, ..winner.clone() });
        }
    }

    /// A gateway may join at an empty server while the replicas are stalled, and learn of their policies only later.
    fn drop_brought_rivals(&mut self) {
        for rivals in self.rival_policies().into_values() {
            let (brought, pushed): (Vec<_>, Vec<_>) = rivals.into_iter().partition(|rival| rival.is_brought);
            if pushed.is_empty() {
                continue;
            }
            for rival in &brought {
                let is_of_rival = |push: &Push| push.id == rival.id || rival.replaces.contains(&push.id);
                self.record.pushes.retain(|push| !(push.is_brought && is_of_rival(push)));
                self.writer.next(self.record);
            }
        }
    }

    /// The places that have several policies of which none has replaced another.
    fn rival_policies(&self) -> BTreeMap<Place, Vec<Push>> {
        let replaced: BTreeSet<_> = self.record.pushes.iter().flat_map(|push| &push.replaces).collect();
        let mut rivals = BTreeMap::<_, Vec<_>>::new();
        for push in self.record.pushes.iter().filter(|push| push.place.kind() == Kind::Policy) {
            if push.action != Action::Configure && !replaced.contains(&push.id) {
                rivals.entry(push.place.clone()).or_default().push(push.clone());
            }
        }
        rivals.retain(|_, pushes| pushes.len() > 1);
        rivals
    }
}
