//! What a gateway writes down when it sees its own configuration change.

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_core::policy::Kind;

use super::{Draft, Editor, Fingerprints, all_except, configured_for};
use crate::control::record::{Action, Place};
use crate::control::spec::{Fingerprint, Spec};

impl Editor<'_> {
    /// This replica's configuration has changed from `before`. What it names now wins by itself. This writes that down, so
    /// that a later return to the old configuration does not bring back the pushes which were made over that.
    ///
    /// `former` has the rules of `before` where they are still known. A policy among them goes into the history.
    pub fn reconfigure(&mut self, before: &Fingerprints, former: &BTreeMap<Place, Arc<Spec>>) {
        // Each place that may need an entry, with the policy that was configured there if that is to be kept.
        let mut places = BTreeMap::from_iter(self.record.pushes.iter().map(|push| (push.place.clone(), None)));
        for (place, fingerprint) in before {
            let Some(spec) = former.get(place) else { continue };
            let mut in_scope = self.configured.iter().filter(|own| own.place.scope == place.scope);
            if in_scope.any(|own| own.spec.runs_same_as(spec)) {
                continue;
            }
            // A replica that does not have a filter configured needs the push of the same.
            let was_everywhere = self.others.iter().all(|other| other.contains(&(place.clone(), fingerprint.clone())));
            match place.kind() {
                Kind::Filter if was_everywhere => self.remove_twin(place, spec),
                Kind::Policy if self.view(place).own.is_some() => {
                    places.insert(place.clone(), Some(spec.clone()));
                }
                Kind::Filter | Kind::Policy => {}
            }
        }

        for (place, ran) in places {
            self.note_change(&place, configured_for(&place, before), ran);
        }
    }

    /// `ran` is the policy that was configured before.
    fn note_change(&mut self, place: &Place, old: Option<Fingerprint>, ran: Option<Arc<Spec>>) {
        let view = self.view(place);
        let new = view.fingerprint();
        let was_current = view.pushes.iter().copied().find(|push| push.over.contains(&old));
        // Another replica has been through this change already, or the push holds under both configurations.
        let is_settled = view.current().iter().any(|push| was_current.is_none_or(|was| push.id >= was.id));
        // A push has never stopped holding, on a replica that has had the new configuration all along.
        let is_in_use =
            !view.current().is_empty() && self.others.iter().any(|other| configured_for(place, other) == new);
        if old == new || is_settled || is_in_use {
            return;
        }

        let mut replaces = all_except(&view, &[]);
        let configured_was_live = was_current.is_none_or(|push| push.action == Action::Configure);
        if configured_was_live && let Some(spec) = ran {
            let kept = Draft::new(place, Action::Run(spec), [], replaces.clone());
            replaces.insert(self.add(kept));
        }
        if !replaces.is_empty() {
            self.add(Draft::new(place, Action::Configure, [new], replaces));
        }
    }
}
