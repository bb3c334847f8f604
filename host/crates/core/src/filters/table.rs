//! Which filters each scope has.

use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};

use super::chain::Chain;
use super::filter::Filter;
use crate::placement::RouteRequest;
use crate::policy::{Deployment, Kind, ON_FAULT, Scope, StartError};
use crate::supervisor::Surroundings;

/// Over all scopes. Each has an instance.
pub const MAX_FILTERS: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    #[error("{0}")]
    Start(StartError),
    #[error("this is a policy and not a filter; give it with --policy or `pointsman policy push`")]
    NotAFilter,
    #[error("there can be at most {MAX_FILTERS} filters")]
    TooMany,
}

/// The filter that admits sessions. It runs after the operator's, and is none of theirs to remove or roll back.
struct Admission {
    filter: Arc<Filter>,
    /// Otherwise it runs only in front of a policy that wants it.
    is_for_any_policy: bool,
}

pub struct Filters {
    admission: ArcSwapOption<Admission>,
    surroundings: Arc<Surroundings>,
    /// By scope, and within one in the order in which they run.
    live: ArcSwap<Vec<Arc<Filter>>>,
    /// While a trial has it on, it runs in place of its scope's filter of the same name, or after the others.
    pub(crate) candidate: ArcSwapOption<Filter>,
}

impl Filters {
    pub(crate) fn new(surroundings: Arc<Surroundings>) -> Self {
        Self {
            admission: ArcSwapOption::empty(),
            surroundings,
            live: ArcSwap::default(),
            candidate: ArcSwapOption::empty(),
        }
    }

    pub fn all(&self) -> Arc<Vec<Arc<Filter>>> {
        self.live.load_full()
    }

    pub fn admission(&self) -> Option<Arc<Filter>> {
        self.admission.load().as_ref().map(|admission| admission.filter.clone())
    }

    /// A fault of that filter never refuses a request.
    pub fn admit_sessions_with(&self, filter: &Deployment, is_for_any_policy: bool) -> Result<(), FilterError> {
        let settings = filter.settings.clone().into_iter().chain([(ON_FAULT.to_owned(), "skip".into())]).collect();
        let filter = self.start(&Scope::Default, filter.with_settings(settings))?;
        self.admission.store(Some(Admission { filter, is_for_any_policy }.into()));
        Ok(())
    }

    pub fn admit_all_sessions(&self) {
        self.admission.store(None);
    }

    /// `wants_admission` is the policy's wish, or none for a request that admission would pass in any case.
    pub(crate) fn chain(&self, route: &RouteRequest, wants_admission: Option<bool>) -> Chain {
        let mut chain = Chain(self.live.load().iter().filter(|it| route.is_in(&it.scope)).cloned().collect());
        if let Some(candidate) = self.candidate.load().as_ref().filter(|it| route.is_in(&it.scope)) {
            match chain
                .0
                .iter()
                .position(|it| it.scope == candidate.scope && it.deployment.name == candidate.deployment.name)
            {
                Some(at) => chain.0[at] = candidate.clone(),
                None => chain.0.insert(chain.0.partition_point(|it| it.scope <= candidate.scope), candidate.clone()),
            }
        }
        if let Some((is_wanted, admission)) = wants_admission.and_then(|it| Some((it, self.admission.load_full()?))) {
            // The operator may have put it in the chain, with settings of their own.
            let is_it = |filter: &Arc<Filter>| filter.runs_same_program_as(&admission.filter);
            if (is_wanted || admission.is_for_any_policy) && !chain.0.iter().any(is_it) {
                chain.0.push(admission.filter.clone());
            }
        }
        chain
    }

    /// Says whether anything had finished.
    pub(crate) fn deliver_outcomes(&self) -> bool {
        self.live
            .load()
            .iter()
            .chain(&self.admission())
            .chain(&*self.candidate.load())
            .filter(|filter| filter.deliver_outcomes())
            .count()
            > 0
    }

    /// It is not live yet. Blocks while it starts.
    pub(crate) fn start(&self, scope: &Scope, deployment: Arc<Deployment>) -> Result<Arc<Filter>, FilterError> {
        if deployment.program.kind() != Kind::Filter {
            return Err(FilterError::NotAFilter);
        }
        Filter::start(scope.clone(), deployment, self.surroundings.clone()).map(Arc::new).map_err(FilterError::Start)
    }

    /// Makes these the live filters, in this order within each scope.
    pub fn replace_all(&self, mut filters: Vec<Arc<Filter>>) {
        filters.sort_by(|a, b| a.scope.cmp(&b.scope));
        let before = self.live.swap(filters.clone().into());
        let lacks = |all: &[Arc<Filter>], filter: &Arc<Filter>| !all.iter().any(|it| Arc::ptr_eq(it, filter));
        for Filter { scope, deployment, .. } in before.iter().filter(|it| lacks(&filters, it)).map(Arc::as_ref) {
            tracing::info!(filter = &*deployment.name, %scope, "the filter is no longer live");
        }
        for Filter { scope, deployment, .. } in filters.iter().filter(|it| lacks(&before, it)).map(Arc::as_ref) {
            tracing::info!(filter = &*deployment.name, sha256 = deployment.program.sha256(), %scope, "the filter is live");
        }
    }

    /// Adds one after its scope's others. Blocks while it starts.
    pub fn add(&self, scope: &Scope, deployment: Arc<Deployment>) -> Result<(), FilterError> {
        self.replace_all(self.all().iter().cloned().chain([self.start(scope, deployment)?]).collect());
        Ok(())
    }
}
