//! What should run, and how a table is built from that.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::filter::Filter;
use super::guest::{Guest, GuestHost, Role};
use super::route::{LivePolicy, Route};
use super::shadow::Shadow;
use crate::cluster::settings::OnFault;
use crate::policy::{Deployment, Kind, ON_FAULT, Scope};
use crate::routing::trial::Trial;

/// Models and pools with a policy of their own. Each has an instance, and in the gateway a thread.
pub const MAX_SCOPES: usize = 256;
/// The most filters over all scopes. Each has an instance.
pub const MAX_FILTERS: usize = 256;
/// Each shadow has an instance and a thread.
pub const MAX_SHADOWS: usize = 16;

#[derive(Clone, Debug)]
pub struct Rule {
    pub scope: Scope,
    pub deployment: Arc<Deployment>,
}

/// The filter that admits sessions. It runs after the operator's.
#[derive(Clone)]
pub struct Admission {
    filter: Arc<Deployment>,
    /// If false, the filter runs only in front of a policy that wants it.
    pub(super) is_for_any_policy: bool,
}

impl Admission {
    /// A fault of that filter never refuses a request.
    pub fn new(filter: &Deployment, is_for_any_policy: bool) -> Self {
        let settings = filter.settings.clone().with([(ON_FAULT.to_owned(), "skip".into())]);
        Self { filter: filter.with_settings(settings), is_for_any_policy }
    }

    /// The same filter, with no record of faults.
    pub fn fresh(&self) -> Self {
        Self::new(&self.filter, self.is_for_any_policy)
    }
}

#[derive(Clone, Default)]
pub struct Rules {
    /// Each scope's policy, and then those before it, newest first. The default scope must have one.
    pub policies: BTreeMap<Scope, Vec<Arc<Deployment>>>,
    /// The filters of one scope are in the order in which they run.
    pub filters: Vec<Rule>,
    pub admission: Option<Admission>,
    /// The filter that runs for a tenant that has a limit.
    pub limits: Option<Arc<Deployment>>,
    pub trial: Option<Arc<Trial>>,
    pub shadows: Vec<Rule>,
}

#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("{}", .0.cause)]
    Start(StartFailure),
    #[error("there is no default policy")]
    NoDefaultPolicy,
    #[error("at most {MAX_SCOPES} models and pools can have a policy of their own")]
    TooManyScopes,
    #[error("there can be at most {MAX_FILTERS} filters")]
    TooManyFilters,
    #[error("at most {MAX_SHADOWS} shadows can run at once")]
    TooManyShadows,
}

#[derive(Clone, Debug)]
pub struct StartFailure {
    pub rule: Rule,
    pub cause: String,
}

impl Rules {
    pub fn with_policy(policy: Arc<Deployment>) -> Self {
        Self { policies: [(Scope::Default, vec![policy])].into(), ..Self::default() }
    }

    /// A filter goes after its scope's others, and a policy replaces its scope's.
    pub fn add(&mut self, scope: Scope, deployment: Arc<Deployment>) {
        match deployment.program.kind() {
            Kind::Filter => self.filters.push(Rule { scope, deployment }),
            Kind::Policy => self.policies.entry(scope).or_default().insert(0, deployment),
        }
    }

    /// The policies and filters that are to be live.
    pub fn live(&self) -> impl Iterator<Item = (&Scope, &Arc<Deployment>)> {
        let policies = self.policies.iter().filter_map(|(scope, history)| Some((scope, history.first()?)));
        policies.chain(self.filters.iter().map(|rule| (&rule.scope, &rule.deployment)))
    }

    /// Fails if the rules have grown past a limit since `before`. Rules that are past one already, as when replicas
    /// have merged theirs, can still be changed and removed.
    pub fn check_limits(&self, before: &Self) -> Result<(), RuleError> {
        if self.policies.len() > before.policies.len().max(MAX_SCOPES + 1) {
            Err(RuleError::TooManyScopes)
        } else if self.filters.len() > before.filters.len().max(MAX_FILTERS) {
            Err(RuleError::TooManyFilters)
        } else if self.shadows.len() > MAX_SHADOWS {
            Err(RuleError::TooManyShadows)
        } else {
            Ok(())
        }
    }
}

/// Rules whose guests have been started, and which are not live yet.
///
/// They can go live with failures. A policy that has failed leaves its scope as it is. A filter stays in its place and
/// refuses its requests, since it must never be skipped. A candidate is left out.
#[derive(Default)]
pub struct Prepared {
    pub(super) rules: Rules,
    pub(super) routes: BTreeMap<Scope, Route>,
    pub(super) admission: Option<Arc<Filter>>,
    pub(super) limits: Option<Arc<Filter>>,
    pub failures: Vec<StartFailure>,
    /// Why what is new in the rules goes live, if that is not a push.
    pub cause: Option<&'static str>,
}

/// Builds the routes for some rules, with the guests of the live ones where they are the same.
pub(super) struct Builder<'a> {
    pub host: &'a Arc<GuestHost>,
    pub live: &'a Prepared,
    pub next: Prepared,
}

impl Builder<'_> {
    /// Blocks while the new guests configure themselves.
    pub fn build(mut self, rules: Rules) -> Prepared {
        for (scope, history) in &rules.policies {
            let Some((deployment, earlier)) = history.split_first() else { continue };
            let policy = match self.policy(&Rule { scope: scope.clone(), deployment: deployment.clone() }) {
                Some(policy) => Some(LivePolicy { earlier: earlier.to_vec(), ..policy }),
                None => self.live.routes.get(scope).and_then(|route| route.policy.clone()),
            };
            self.route(scope).policy = policy;
        }
        for rule in &rules.filters {
            let filter = self.filter(rule);
            self.route(&rule.scope).filters.push(filter);
        }
        for rule in &rules.shadows {
            let shadow = self.shadow(rule);
            self.route(&rule.scope).shadows.extend(shadow);
        }

        if let Some(admission) = &rules.admission {
            let rule = Rule { scope: Scope::Default, deployment: admission.filter.clone() };
            self.next.admission = Some(self.filter(&rule));
        }
        if let Some(limits) = &rules.limits {
            self.next.limits = Some(self.filter(&Rule { scope: Scope::Default, deployment: limits.clone() }));
        }
        if let Some(trial) = &rules.trial {
            self.candidate(&Rule { scope: trial.scope.clone(), deployment: trial.candidate.clone() });
        }
        Prepared { rules, ..self.next }
    }

    fn route(&mut self, scope: &Scope) -> &mut Route {
        let live = self.live.routes.get(scope).filter(|route| route.has_scheduler());
        let signal = || live.map(|route| route.signal.clone()).unwrap_or_default();
        self.next.routes.entry(scope.clone()).or_insert_with(|| Route { signal: signal(), ..Route::default() })
    }

    fn candidate(&mut self, rule: &Rule) {
        if rule.deployment.program.kind() == Kind::Policy {
            let policy = self.policy(rule).map(|policy| LivePolicy { can_stand_aside: false, ..policy });
            self.route(&rule.scope).candidate_policy = policy;
        } else {
            let filter = self.filter(rule);
            self.route(&rule.scope).candidate_filter = filter.guest.has_started().then_some(filter);
        }
    }

    fn policy(&mut self, rule: &Rule) -> Option<LivePolicy> {
        let mut running = self.live.routes.get(&rule.scope).into_iter().flat_map(Route::policies);
        if let Some(same) = running.find(|policy| Arc::ptr_eq(&policy.wanted.deployment, &rule.deployment)) {
            return Some(same.clone());
        }

        let role = if self.host.cluster.settings.on_fault == OnFault::Reject { Role::Gate } else { Role::Policy };
        let signal = self.route(&rule.scope).signal.clone();
        let guest = Guest::new(rule.scope.clone(), rule.deployment.clone(), role, signal, self.host.clone());
        if !self.start(rule, &guest) {
            return None;
        }
        Some(LivePolicy {
            scope: rule.scope.clone(),
            wanted: guest,
            earlier: Vec::new(),
            can_stand_aside: rule.scope != Scope::Default,
            takeover: Arc::default(),
        })
    }

    fn filter(&mut self, rule: &Rule) -> Arc<Filter> {
        let route = self.live.routes.get(&rule.scope).into_iter();
        let running = route.flat_map(|route| route.filters.iter().chain(&route.candidate_filter));
        let mut running =
            running.chain(&self.live.admission).chain(&self.live.limits).filter(|filter| filter.guest.has_started());
        if let Some(same) = running.find(|filter| Arc::ptr_eq(filter.deployment(), &rule.deployment)) {
            return same.clone();
        }
        let guest = self.inline_guest(rule);
        self.start(rule, &guest);
        Arc::new(Filter::new(rule.scope.clone(), guest))
    }

    fn shadow(&mut self, rule: &Rule) -> Option<Arc<Shadow>> {
        let mut running = self.live.routes.get(&rule.scope).into_iter().flat_map(|route| &route.shadows);
        if let Some(same) = running.find(|shadow| Arc::ptr_eq(shadow.deployment(), &rule.deployment)) {
            return Some(same.clone());
        }
        let guest = self.inline_guest(rule);
        guest.is_shadow.store(true, Ordering::Relaxed);
        if !self.start(rule, &guest) {
            return None;
        }
        Some(Shadow::new(rule.scope.clone(), guest))
    }

    fn inline_guest(&self, rule: &Rule) -> Arc<Guest> {
        Guest::new(rule.scope.clone(), rule.deployment.clone(), Role::Inline, Arc::default(), self.host.clone())
    }

    /// Starts the guest, and returns whether that worked. A failure is recorded.
    fn start(&mut self, rule: &Rule, guest: &Arc<Guest>) -> bool {
        let Err(cause) = guest.start() else { return true };
        self.next.failures.push(StartFailure { rule: rule.clone(), cause: cause.to_string() });
        false
    }
}
