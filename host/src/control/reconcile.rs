//! Turns the desired state into the router's rules, and checks a rule before it joins them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pointsman_core::cluster::Cluster;
use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::routing::{Rule, Rules, unused_pool};
use pointsman_wasm::Runtime;

use super::changes::Fingerprints;
use super::desired::{Configured, Source, View, effective};
use super::record::{Action, Id, Place, Push, Record};
use super::spec::{Components, Spec};

/// Says why a rule is refused. Every rule passes here: from a flag, a file or a push, to go live or to be tried.
pub fn validate(scope: &Scope, kind: Kind, deployment: &Deployment, cluster: &Cluster) -> Result<(), String> {
    let found = deployment.program.kind();
    if found != kind {
        return Err(format!("this is a {found} and not a {kind}; give it with --{found} or `pointsman {found} push`"));
    }
    // Other routers' scripts name policies for pools that they do not use, so that is only warned of.
    match unused_pool(scope, cluster) {
        Some(cause) if kind == Kind::Filter => Err(cause),
        _ => Ok(()),
    }
}

fn describe(push: &Push, configured: Option<&Configured>) -> Option<String> {
    let kind = push.place.kind();
    let scope = &push.place.scope;
    match &push.action {
        Action::Run(spec) => Some(format!("the {kind} {} for {scope}", spec.name)),
        Action::Remove => Some(format!("the removal of the {kind} {} for {scope}", configured?.spec.name)),
        Action::Configure => None,
    }
}

/// All that the rules are made from. A change is made to a copy, which takes this one's place once it is live.
#[derive(Clone, Default)]
pub struct Inputs {
    /// Filters are in their order.
    pub configured: Vec<Configured>,
    pub record: Record,
    pub components: Components,
    pub shadows: Vec<Rule>,
    /// The filter that enforces tenants' limits, once a tenant has had one.
    pub limits: Option<Arc<Deployment>>,
    /// A rule stays the same deployment for as long as it is needed, so that it is not started again.
    configured_deployments: BTreeMap<Place, Arc<Deployment>>,
    pushed_deployments: BTreeMap<Id, Arc<Deployment>>,
}

impl Inputs {
    pub fn set_configured(&mut self, rules: Vec<(Place, Arc<Deployment>)>) {
        self.configured = rules.iter().map(|(place, rule)| Configured::new(place.clone(), rule)).collect();
        self.configured_deployments = rules.into_iter().collect();
    }

    pub fn fingerprints(&self) -> Fingerprints {
        self.configured.iter().map(|own| (own.place.clone(), own.fingerprint.clone())).collect()
    }

    /// The configured policies and filters, in their order.
    pub fn configured_rules(&self) -> Vec<(Place, Arc<Deployment>)> {
        let rule = |own: &Configured| Some((own.place.clone(), self.configured_deployments.get(&own.place)?.clone()));
        self.configured.iter().filter_map(rule).collect()
    }

    fn views(&self) -> impl Iterator<Item = View<'_>> {
        let places: BTreeSet<_> = self.record.pushes.iter().map(|push| &push.place).collect();
        places.into_iter().map(|place| View::of(place, &self.configured, &self.record))
    }

    /// Why these differ from the inputs `before`, whichever replica has made the change.
    pub fn cause_of_change(&self, before: &Self) -> &'static str {
        // A rollback may give an earlier push a new id.
        let was_known = |push: &Push| {
            let is_reissue_of = |old: &Push| {
                old.place == push.place
                    && old.action == push.action
                    && old.position.since == push.position.since
                    && self.record.get(old.id).is_none()
            };
            before.record.get(push.id).is_some() || before.record.pushes.iter().any(is_reissue_of)
        };
        let promoted_trial = |inputs: &Self| {
            let trial = inputs.record.trial.as_ref()?;
            trial.result.as_ref()?.promoted.then_some(trial.id)
        };

        if self.configured != before.configured || !self.has_deployments_of(before) {
            "reload"
        } else if self.record.pushes == before.record.pushes {
            "start"
        } else if promoted_trial(self).is_some_and(|trial| promoted_trial(before) != Some(trial)) {
            "promotion"
        } else if self.record.pushes.iter().all(was_known) {
            "rollback"
        } else {
            "push"
        }
    }

    /// A file that is saved unchanged starts its rule afresh.
    fn has_deployments_of(&self, other: &Self) -> bool {
        self.configured_deployments.values().map(Arc::as_ptr).eq(other.configured_deployments.values().map(Arc::as_ptr))
    }

    /// Describes each push that applies on this replica, for the log.
    pub fn pushes_in_force(&self) -> Vec<String> {
        self.views()
            .flat_map(|view| view.current().into_iter().filter_map(move |push| describe(push, view.own)))
            .collect()
    }

    /// Describes each push that does not apply because it was made over another configuration, for the log.
    pub fn overruled_pushes(&self) -> Vec<String> {
        let last_push = |view: View<'_>| {
            let last = view.pushes.iter().find(|push| push.action != Action::Configure && !push.over.is_empty())?;
            let is_overruled = view.current().iter().all(|push| push.action == Action::Configure);
            if is_overruled { describe(last, None) } else { None }
        };
        self.views().filter_map(last_push).collect()
    }

    pub fn overridden_filters(&self) -> Vec<String> {
        let overridden = |view: View<'_>| {
            if view.place.kind() != Kind::Filter {
                return None;
            }
            let place = &view.own?.place;
            let push = view.current().into_iter().find(|push| push.action != Action::Configure)?;
            let fate = if push.spec().is_some() { "replaced" } else { "removed" };
            Some(format!("the configured filter {} for {} is {fate} by a push", place.name(), place.scope))
        };
        self.views().filter_map(overridden).collect()
    }

    /// Keeps the deployment of a change that this replica has made, and so has compiled already.
    pub fn set_deployment(&mut self, id: Id, deployment: Arc<Deployment>) {
        self.pushed_deployments.insert(id, deployment);
    }

    pub fn deployment(
        &mut self,
        id: Id,
        spec: &Spec,
        name: &str,
        kind: Kind,
        runtime: &Arc<Runtime>,
    ) -> Arc<Deployment> {
        let known = self.pushed_deployments.entry(id);
        let known = known.or_insert_with(|| spec.deployment(name, kind, &self.components, runtime));
        if *known.name != *name {
            *known = known.renamed(name);
        }
        known.clone()
    }

    /// Drops what the record no longer needs. Blocks while built-ins compile. The rules have no trial and no admission.
    pub fn rules(&mut self, runtime: &Arc<Runtime>) -> Rules {
        let configured = self.configured.clone();
        let record = self.record.clone();
        let needed = record.components();
        self.components.retain(|name, _| needed.contains(name));
        let is_on_trial = |id: Id| record.running_trial().is_some_and(|trial| trial.id == id);
        self.pushed_deployments.retain(|id, _| record.get(*id).is_some() || is_on_trial(*id));

        let mut rules = Rules { shadows: self.shadows.clone(), limits: self.limits.clone(), ..Rules::default() };
        let mut deployment = |source: Source<'_>, name: &str| match source {
            Source::Configured(own) => self.configured_deployments.get(&own.place).cloned(),
            Source::Pushed(push, spec) => Some(self.deployment(push.id, spec, name, push.place.kind(), runtime)),
        };
        let desired = effective(&configured, &record);
        for (scope, history) in desired.policies {
            let history = history.into_iter().filter_map(|source| deployment(source, &source.spec().name));
            rules.policies.insert(scope.clone(), history.collect());
        }
        for (scope, filters) in desired.filters {
            let filters = filters.iter().filter_map(|filter| deployment(filter.source, &filter.name));
            rules.filters.extend(filters.map(|deployment| Rule { scope: scope.clone(), deployment }));
        }
        rules
    }
}
