//! The routes of all scopes at one moment.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use super::chain::Chain;
use super::filter::Filter;
use super::guest::{Guest, GuestHost, Role};
use super::route::{LivePolicy, Route};
use super::rules::{Builder, Prepared, RuleError, Rules, StartFailure};
use super::shadow::Shadow;
use super::status::{PolicyStatus, State};
use crate::fleet::{Pool, ServedModel};
use crate::policy::{Deployment, Kind, Scope, Stage};
use crate::routing::trial::Trial;
use crate::types::Signal;

static DEFAULT: Scope = Scope::Default;

pub struct Table {
    live: Prepared,
    /// The default route's policy, which every table has.
    default: LivePolicy,
}

/// All that one placement goes through.
pub struct Resolved<'t> {
    /// Whose scheduler decides it.
    pub scope: &'t Scope,
    pub policy: Arc<Guest>,
    pub filters: Chain<'t>,
    pub shadows: SmallVec<[&'t Arc<Shadow>; 2]>,
    /// The trial whose candidate is the policy, or is among the filters.
    pub trial: Option<&'t Arc<Trial>>,
}

impl Resolved<'_> {
    /// Whether only built-ins are asked. If so, any thread may wait for the decision.
    pub fn is_builtin(&self) -> bool {
        self.policy.deployment.program.is_builtin() && self.filters.is_builtin()
    }

    /// Whether other requests may be decided by the same rules at the same time.
    pub fn allows_overlap(&self) -> bool {
        self.policy.is_stateless() && self.filters.allows_overlap()
    }
}

impl Table {
    /// Fails unless every guest starts.
    pub(crate) fn first(host: &Arc<GuestHost>, rules: Rules) -> Result<Self, RuleError> {
        rules.check_limits(&Rules::default())?;
        let mut live = Builder { host, live: &Prepared::default(), next: Prepared::default() }.build(rules);
        if !live.failures.is_empty() {
            return Err(RuleError::Start(live.failures.swap_remove(0)));
        }
        let default = live.routes.get(&DEFAULT).and_then(|route| route.policy.clone());
        let table = Self { default: default.ok_or(RuleError::NoDefaultPolicy)?, live };
        table.announce(None);
        Ok(table)
    }

    /// Starts what is new in `rules`, and changes nothing. Blocks while the new guests configure themselves.
    pub fn prepare(&self, rules: Rules) -> Prepared {
        Builder { host: self.host(), live: &self.live, next: Prepared::default() }.build(rules)
    }

    /// The table that follows this one. Rules with no default policy keep this one's.
    pub(crate) fn next(&self, mut live: Prepared) -> Self {
        let default = live.routes.entry(Scope::Default).or_default();
        default.signal = self.default.wanted.signal.clone();
        let default = default.policy.get_or_insert_with(|| self.default.clone()).clone();
        let table = Self { live, default };
        table.announce(Some(self));
        table
    }

    fn host(&self) -> &Arc<GuestHost> {
        self.default.wanted.host()
    }

    /// Logs and counts how this table differs from the one before, and retires what it no longer has.
    fn announce(&self, before: Option<&Self>) {
        let tell = |scope: &Scope, deployment: &Deployment, cause: &'static str| {
            let name = &*deployment.name;
            let kind = deployment.program.kind();
            let sha256 = deployment.program.sha256();
            self.host().telemetry.changed(scope, kind, name, cause);
            let policy = (kind == Kind::Policy).then_some(name);
            let filter = (kind == Kind::Filter).then_some(name);
            let state = if cause == "removal" { "no longer live" } else { "live" };
            tracing::info!(policy, filter, sha256, %scope, cause, "the {kind} is {state}");
        };
        let no_route = Route::default();
        let cause = if before.is_some() { self.live.cause.unwrap_or("push") } else { "start" };
        for (scope, route) in &self.live.routes {
            let old = before.and_then(|before| before.live.routes.get(scope)).unwrap_or(&no_route);
            for policy in route.policies().filter(|policy| !has_policy(old, policy)) {
                let is_on_trial = route.candidate_policy.iter().any(|own| Arc::ptr_eq(&own.wanted, &policy.wanted));
                tell(scope, &policy.wanted.deployment, if is_on_trial { "trial" } else { cause });
            }
            for filter in &route.filters {
                if !old.filters.iter().any(|old| Arc::ptr_eq(old.deployment(), filter.deployment())) {
                    tell(scope, filter.deployment(), cause);
                }
            }
        }

        for (scope, old) in before.iter().flat_map(|before| &before.live.routes) {
            let route = self.live.routes.get(scope).unwrap_or(&no_route);
            if let Some(policy) = old.policy.as_ref().filter(|policy| !has_policy(route, policy)) {
                if let Some(active) = policy.active() {
                    active.deployment.set_sound(active.is_sound());
                }
                if route.policy.is_none() {
                    tell(scope, &policy.wanted.deployment, "removal");
                }
            }
            for filter in &old.filters {
                if route.filters.iter().all(|new| new.deployment().name != filter.deployment().name) {
                    tell(scope, filter.deployment(), "removal");
                }
            }
        }

        for policy in self.live.routes.values().flat_map(Route::policies) {
            policy.note_successor();
        }
        self.drop_metrics_of_removed_rules();
    }

    fn drop_metrics_of_removed_rules(&self) {
        let rules = &self.live.rules;
        let candidate = rules.trial.iter().map(|trial| &trial.candidate);
        let live = rules.live().map(|(_, deployment)| deployment).chain(candidate).chain(&rules.limits);
        let names: HashSet<&str> = live.map(|deployment| &*deployment.name).collect();
        self.host().cluster.rule_metrics.retain(|rule| names.contains(rule));
    }

    /// The routes that cover a placement, the most specific first. This is the only rule for scopes.
    fn routes_of(&self, model: &ServedModel, pool: Pool) -> SmallVec<[(&Scope, &Route); 4]> {
        let routes = &self.live.routes;
        if routes.len() == 1 {
            return routes.iter().collect();
        }
        let aliases =
            model.detour.iter().flat_map(|detour| &detour.aliases).filter(|name| !model.known_as.contains(name));
        let models = model.known_as.iter().chain(aliases).map(|name| Scope::Model(name.clone()));
        models.chain([Scope::Pool(pool), Scope::Default]).filter_map(|scope| routes.get_key_value(&scope)).collect()
    }

    /// The most specific scope's policy routes. The filters of all scopes add up, the widest first.
    pub(crate) fn resolve(&self, model: &ServedModel, pool: Pool, is_candidates_turn: bool) -> Resolved<'_> {
        let routes = self.routes_of(model, pool);
        let mut scope = None;
        let mut policy = None;
        let mut shadows = SmallVec::new();
        let mut has_candidate = false;
        for &(its_scope, route) in &routes {
            // A wider scope's policy would not be asked, so neither is its shadow.
            shadows.extend(route.shadows.iter().filter(|shadow| policy.is_none() || shadow.kind() == Kind::Filter));
            if policy.is_some() {
                continue;
            }
            let candidate = if is_candidates_turn { route.candidate_policy.as_ref() } else { None };
            has_candidate = candidate.is_some();
            policy = candidate.or(route.policy.as_ref()).and_then(LivePolicy::active);
            if scope.is_none() && (policy.is_some() || route.may_be_slow()) {
                scope = Some(its_scope);
            }
        }

        let mut filters = Chain::default();
        for (_, route) in routes.iter().rev() {
            let candidate = if is_candidates_turn { route.candidate_filter.as_ref() } else { None };
            has_candidate |= candidate.is_some();
            filters.add_scope(&route.filters, candidate);
        }
        for name in model.detour.iter().flat_map(|detour| detour.stands_in_for.iter()) {
            let scope = Scope::Model(name.clone());
            if let Some(route) = self.live.routes.get(&scope)
                && routes.iter().all(|(own, _)| **own != scope)
            {
                filters.add_requirements(&route.filters);
            }
        }
        let policy = policy.unwrap_or_else(|| self.default.wanted.clone());
        Resolved {
            scope: scope.unwrap_or(&DEFAULT),
            policy,
            filters,
            shadows,
            trial: if has_candidate { self.trial() } else { None },
        }
    }

    /// Adds the filter that admits sessions, unless the policy has no use for it or the operator has it among their own.
    pub(crate) fn add_admission<'t>(&'t self, resolved: &mut Resolved<'t>) {
        let (Some(filter), Some(admission)) = (&self.live.admission, &self.live.rules.admission) else { return };
        let is_wanted = admission.is_for_any_policy || resolved.policy.deployment.program.wants_admission();
        if is_wanted && !resolved.filters.0.iter().any(|own| own.runs_same_program_as(filter)) {
            resolved.filters.0.push(filter);
        }
    }

    /// Puts the filter that enforces a tenant's limits before all others, unless the operator has it among their own.
    pub(crate) fn add_limits<'t>(&'t self, resolved: &mut Resolved<'t>) {
        if let Some(filter) = &self.live.limits
            && !resolved.filters.0.iter().any(|own| own.runs_same_program_as(filter))
        {
            resolved.filters.0.insert(0, filter);
        }
    }

    /// Why the rules admit no sessions at all, if they do not.
    pub(crate) fn admission_gap(&self) -> Option<String> {
        if self.filters().any(|filter| filter.stage() == Stage::Cache) {
            return None;
        }
        let Some(admission) = &self.live.rules.admission else {
            return Some("Session admission is off, by --session-admission.".to_owned());
        };
        let mut policies = self.live.routes.values().flat_map(Route::policies).filter_map(LivePolicy::active);
        let is_wanted =
            admission.is_for_any_policy || policies.any(|policy| policy.deployment.program.wants_admission());
        let policy = &self.default.wanted.deployment.name;
        (!is_wanted).then(|| format!("Session admission is off: the policy is {policy}; give --session-admission on."))
    }

    /// The scopes that have a scheduler, each with the signal that wakes it.
    pub(crate) fn schedulers(&self) -> impl Iterator<Item = (&Scope, &Arc<Signal>)> {
        let routes = self.live.routes.iter().filter(|(_, route)| route.has_scheduler());
        routes.map(|(scope, route)| (scope, &route.signal))
    }

    /// The policies that the scope's scheduler looks after.
    pub(crate) fn policies_of(&self, scope: &Scope) -> impl Iterator<Item = &LivePolicy> {
        self.live.routes.get(scope).into_iter().flat_map(Route::policies)
    }

    /// Changes whenever another instance of a policy may decide that scope's requests.
    pub(crate) fn generation_of(&self, scope: &Scope) -> u64 {
        let is_on = self.trial().is_some_and(|trial| trial.is_on());
        let generation = |route: &Route| {
            let candidate = if is_on { route.candidate_policy.as_ref() } else { None };
            let policy = candidate.or(route.policy.as_ref())?;
            Some(policy.active()?.generation())
        };
        // A scope without a policy of its own may use any other's. The top bit tells the sum from a single generation.
        let borrowed = || self.live.routes.values().filter_map(generation).sum::<u64>() | 1 << 63;
        self.live.routes.get(scope).and_then(generation).unwrap_or_else(borrowed)
    }

    /// Tells the scope's guests what has finished, and says whether anything had. Another scope's filter, which may be
    /// slow, is told before its next call.
    pub(crate) fn deliver_outcomes(&self, scope: &Scope) -> bool {
        let mut has_delivered = false;
        for guest in self.policies_of(scope).filter_map(LivePolicy::active) {
            has_delivered |= guest.deliver_outcomes();
        }
        let candidates = self.live.routes.values().flat_map(|route| &route.candidate_filter);
        for filter in self.filters().chain(candidates).chain(self.admission()) {
            if filter.is_builtin() || filter.scope == *scope || filter.scope == Scope::Default {
                has_delivered |= filter.guest.deliver_outcomes();
            }
        }
        has_delivered
    }

    pub fn rules(&self) -> &Rules {
        &self.live.rules
    }

    /// The failures of the rules that could not be started.
    pub fn failures(&self) -> &[StartFailure] {
        &self.live.failures
    }

    pub fn trial(&self) -> Option<&Arc<Trial>> {
        self.live.rules.trial.as_ref()
    }

    /// By scope, and within one in the order in which they run.
    pub fn filters(&self) -> impl Iterator<Item = &Arc<Filter>> {
        self.live.routes.values().flat_map(|route| &route.filters)
    }

    /// The filters that the gateway adds to the operator's: for tenants' limits, and to admit sessions.
    pub fn own_filters(&self) -> impl Iterator<Item = &Arc<Filter>> {
        self.live.limits.iter().chain(self.admission())
    }

    /// The filter that admits sessions, unless that is off.
    pub fn admission(&self) -> Option<&Arc<Filter>> {
        self.live.admission.as_ref()
    }

    pub fn shadows(&self) -> impl Iterator<Item = &Arc<Shadow>> {
        self.live.routes.values().flat_map(|route| &route.shadows)
    }

    /// The policy that routes a scope, which is its own or else a wider scope's, and its deployment.
    pub fn status(&self, scope: &Scope) -> (PolicyStatus, Arc<Deployment>) {
        let fleet = self.host().cluster.fleet().snapshot();
        let served = if let Scope::Model(name) = scope { fleet.model(Some(name), None).ok() } else { None };
        let routes = served.map(|model| self.routes_of(&model, Pool::Regular)).unwrap_or_default();
        let wider =
            routes.into_iter().filter(|(other, _)| *other != scope).filter_map(|(_, route)| route.policy.as_ref());
        let own = self.live.routes.get(scope).and_then(|route| route.policy.as_ref());
        let mut policies = own.into_iter().chain(wider).chain([&self.default]);
        let first = policies.next().unwrap_or(&self.default);
        let next = policies.find_map(LivePolicy::active).unwrap_or_else(|| self.default.wanted.clone());
        first.status(&next.deployment)
    }

    /// The default policy first.
    pub fn statuses(&self) -> Vec<(PolicyStatus, Arc<Deployment>)> {
        let scopes = self.live.routes.iter().filter(|(_, route)| route.policy.is_some());
        scopes.map(|(scope, _)| self.status(scope)).collect()
    }

    /// The policies that route the served models now, or the default one while there are none. One that has only some
    /// models says which, as in "round_robin for small", and comes first.
    pub fn policies_in_use(&self) -> Vec<Arc<str>> {
        let cluster = &self.host().cluster;
        let is_on = self.trial().is_some_and(|trial| trial.is_on());
        let fleet = cluster.fleet().snapshot();
        let (_, default) = self.status(&DEFAULT);
        let default = default.name.clone();

        let mut models_by_policy = BTreeMap::<_, BTreeSet<_>>::new();
        for model in fleet.served_models() {
            for pool in cluster.settings.pools() {
                let policy = self.resolve(model, *pool, is_on).policy.deployment.name.clone();
                models_by_policy.entry((policy == default, policy)).or_default().insert(&model.name);
            }
        }
        let model_count = fleet.served_models().count();
        let describe = |((is_default, policy), models): ((bool, Arc<str>), BTreeSet<_>)| match models.first() {
            _ if is_default || models.len() == model_count => policy,
            Some(only) if models.len() == 1 => format!("{policy} for {only}").into(),
            _ => format!("{policy} for {} models", models.len()).into(),
        };
        if model_count == 0 { vec![default] } else { models_by_policy.into_iter().map(describe).collect() }
    }

    /// Why every request is being refused, if it is: each model has a gate or a filter that is backed off.
    pub fn outage(&self) -> Option<String> {
        let cluster = &self.host().cluster;
        let blocker = |model: &ServedModel, pool: Pool| {
            let Resolved { policy, filters, .. } = self.resolve(model, pool, false);
            let needed = filters.0.iter().filter(|filter| !filter.skips_faults).map(|filter| &filter.guest);
            let mut needed = needed.chain((policy.role == Role::Gate).then_some(&policy));
            needed.find(|guest| guest.state() == State::BackedOff).map(|guest| guest.deployment.clone())
        };
        let mut found = None;
        for model in cluster.fleet().snapshot().served_models() {
            found = Some(cluster.settings.pools().iter().find_map(|pool| blocker(model, *pool))?);
        }
        let found = found?;
        Some(format!("the {} {} keeps faulting, and requests are refused without it", found.program.kind(), found.name))
    }
}

fn has_policy(route: &Route, policy: &LivePolicy) -> bool {
    route.policies().any(|own| Arc::ptr_eq(&own.wanted, &policy.wanted))
}
