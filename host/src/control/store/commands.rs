//! What an operator can ask of the store, and what they are told.

use std::sync::Arc;

use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::routing::{Rule, Table};
use pointsman_protocol::text::clip;

use super::{ONLY_THIS_REPLICA, Store, StoreError, editor};
use crate::control::changes::{Fingerprints, configured_for};
use crate::control::reconcile::Inputs;
use crate::control::record::{Place, Push, Writer};
use crate::control::spec::{Spec, components_of};

/// How much of a replaced filter's settings the answer quotes.
const MAX_QUOTED_BYTES: usize = 200;

#[derive(Clone)]
pub enum Change {
    /// A filter may name another, to go before it.
    Push {
        rule: Rule,
        kind: Kind,
        before: Option<String>,
    },
    Remove(Place),
    /// For a filter without a name, the scope's last change of any.
    RollBack {
        scope: Scope,
        kind: Kind,
        name: Option<String>,
    },
}

/// What an operator should know of a change that they have just made.
pub struct Applied {
    pub revision: u64,
    pub notices: Vec<String>,
}

impl Store {
    /// Returns once the change routes.
    pub fn apply(&self, change: &Change) -> Result<Applied, StoreError> {
        let mut notices = Vec::new();
        let mut before = self.router.table();
        let revision = self.commit(self.storage.needs_disk, |inputs, writer, others| {
            before = self.router.table();
            notices = Vec::from_iter(replacement_notice(change, &before));
            self.edit(change, inputs, writer, others)?;
            if misses_a_replica(inputs, others) {
                notices.push("a replica that has another version of this filter configured keeps its own".into());
            }
            Ok(())
        })?;

        if let Change::Push { rule: Rule { scope, .. }, kind: Kind::Policy, .. }
        | Change::RollBack { scope, kind: Kind::Policy, .. } = change
        {
            self.router.wait_for_call(scope);
        }
        notices.extend(filter_notices(change, &before, &self.router.table()));

        let is_alone = self.storage.server.is_none();
        if is_alone && self.router.cluster().is_shared() {
            tracing::warn!("{ONLY_THIS_REPLICA}");
            notices.push(ONLY_THIS_REPLICA.into());
        }
        if is_alone && self.storage.disk.is_none() {
            notices.push("a restart will undo this, since the gateway keeps no state".into());
        }
        if !self.state.lock().is_stored {
            notices.push("this replica could not store it, so only the server and the other replicas keep it".into());
        }
        Ok(Applied { revision, notices })
    }

    pub(super) fn edit(
        &self,
        change: &Change,
        inputs: &mut Inputs,
        writer: &mut Writer,
        others: &[Fingerprints],
    ) -> Result<(), StoreError> {
        let mut editor = editor(inputs, writer, others);
        match change {
            Change::Push { rule: Rule { scope, deployment }, kind, before } => {
                self.validate(scope, *kind, deployment)?;
                let id = match kind {
                    Kind::Policy => editor.push_policy(scope, Spec::of(deployment)),
                    Kind::Filter => editor.push_filter(scope, Spec::of(deployment), before.as_deref())?,
                };
                inputs.components.extend(components_of(deployment));
                inputs.set_deployment(id, deployment.clone());
            }
            Change::Remove(Place { scope, filter: Some(name), .. }) => editor.remove_filter(scope, name)?,
            Change::Remove(Place { scope, filter: None, .. }) => editor.remove_policy(scope)?,
            Change::RollBack { scope, kind: Kind::Filter, name } => editor.roll_back_filter(scope, name.as_deref())?,
            Change::RollBack { scope, kind: Kind::Policy, .. } => editor.roll_back_policy(scope)?,
        }
        Ok(())
    }

    /// Stops the scope's shadow of that kind, and starts `deployment` in its place. Shadows are not shared or stored.
    pub fn set_shadow(&self, scope: &Scope, kind: Kind, deployment: Option<Arc<Deployment>>) -> Result<(), StoreError> {
        let state = &mut *self.state.lock();
        let mut inputs = state.inputs.clone();
        inputs.shadows.retain(|shadow| shadow.scope != *scope || shadow.deployment.program.kind() != kind);
        if let Some(deployment) = deployment {
            self.validate(scope, kind, &deployment)?;
            inputs.shadows.push(Rule { scope: scope.clone(), deployment });
        }
        Ok(self.try_publish(state, inputs)?)
    }

    /// The live rule of that name. Names need not be unique, so the scope's own comes first.
    pub fn live(&self, kind: Kind, name: &str, scope: &Scope) -> Option<Arc<Deployment>> {
        let table = self.router.table();
        let mut live: Vec<_> = match kind {
            Kind::Policy => table.statuses().into_iter().map(|(status, live)| (status.scope, live)).collect(),
            Kind::Filter => {
                table.filters().map(|filter| (filter.scope.to_string(), filter.deployment().clone())).collect()
            }
        };
        live.sort_by_key(|(its_scope, _)| *its_scope != scope.to_string());
        live.into_iter().map(|(_, live)| live).find(|live| &*live.name == name)
    }
}

/// Whether the push that was just made is over a configured filter which another replica does not have in that version.
fn misses_a_replica(inputs: &Inputs, others: &[Fingerprints]) -> bool {
    let Some(Push { id, place, .. }) = inputs.record.pushes.last() else { return false };
    id.revision == inputs.record.revision()
        && place.instead_of.is_some()
        && configured_for(place, &inputs.fingerprints()).is_some()
        && others.iter().any(|other| configured_for(place, other).is_none())
}

fn filters_of<'a>(scope: &'a Scope, table: &'a Table) -> impl Iterator<Item = &'a Arc<Deployment>> {
    table.filters().filter(move |filter| filter.scope == *scope).map(|filter| filter.deployment())
}

fn replacement_notice(change: &Change, table: &Table) -> Option<String> {
    let Change::Push { rule, kind: Kind::Filter, .. } = change else { return None };
    let name = &rule.deployment.name;
    let old = filters_of(&rule.scope, table).find(|old| old.name == *name)?;
    let settings = serde_json::json!(old.settings).to_string();
    Some(format!(
        "this has replaced the filter {name}, which had the settings {}. To have both, roll back and push under another name",
        clip(&settings, MAX_QUOTED_BYTES)
    ))
}

/// Says which filters have another name now, and what a rollback has undone: that may be another operator's change.
fn filter_notices(change: &Change, before: &Table, after: &Table) -> Vec<String> {
    let (Change::Remove(Place { scope, filter: Some(_), .. }) | Change::RollBack { scope, kind: Kind::Filter, .. }) =
        change
    else {
        return Vec::new();
    };
    let specs = |table| filters_of(scope, table).map(|filter| Spec::of(filter)).collect::<Vec<_>>();
    let mut gone = specs(before);
    let mut come = specs(after);
    // Filters that have not changed need no notice.
    take_pairs(&mut gone, &mut come, |old, new| old.name == new.name && old.runs_same_as(new));

    let mut notices = Vec::new();
    for (old, new) in take_pairs(&mut gone, &mut come, Spec::runs_same_as) {
        notices.push(format!("the filter {old} is now called {new}"));
    }
    if let Change::RollBack { .. } = change {
        for (name, _) in take_pairs(&mut gone, &mut come, |old, new| old.name == new.name) {
            notices.push(format!("this has put the filter {name} back as it was"));
        }
        notices.extend(gone.iter().map(|old| format!("this has removed the filter {}", old.name)));
        notices.extend(come.iter().map(|new| format!("this has brought back the filter {}", new.name)));
    }
    notices
}

/// Takes the filters that match out of both lists, and returns the old and the new name of each pair.
fn take_pairs(
    old: &mut Vec<Arc<Spec>>,
    new: &mut Vec<Arc<Spec>>,
    is_match: fn(&Spec, &Spec) -> bool,
) -> Vec<(Arc<str>, Arc<str>)> {
    let mut pairs = Vec::new();
    for spec in std::mem::take(old) {
        match new.iter().position(|other| is_match(&spec, other)) {
            Some(at) => pairs.push((spec.name.clone(), new.remove(at).name.clone())),
            None => old.push(spec),
        }
    }
    pairs
}
