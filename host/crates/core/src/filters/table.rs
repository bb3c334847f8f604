//! Which filters each scope has, and the changes that can be undone.

use std::collections::VecDeque;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::chain::Chain;
use super::filter::Filter;
use crate::placement::RouteRequest;
use crate::policy::{Deployment, Kind, Scope, StartError};
use crate::supervisor::Surroundings;

/// Over all scopes. Each has an instance.
const MAX_FILTERS: usize = 256;
/// Each keeps its compiled code in memory.
const MAX_CHANGES: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum FilterError {
    #[error("{0}")]
    Start(StartError),
    #[error("this is a policy and not a filter; give it with --policy or `pointsman policy push`")]
    NotAFilter,
    #[error("{0} has no filter of that name")]
    NoSuchFilter(Scope),
    #[error("there is no change of a filter to undo")]
    NoHistory,
    #[error("there can be at most {MAX_FILTERS} filters")]
    TooMany,
}

/// How one filter was before a change.
struct Change {
    scope: Scope,
    name: Arc<str>,
    /// With its position among all filters.
    before: Option<(usize, Arc<Deployment>)>,
}

pub struct Filters {
    surroundings: Arc<Surroundings>,
    /// By scope, and within one in the order in which they run.
    live: ArcSwap<Vec<Arc<Filter>>>,
    /// Oldest first. It is held through a change.
    changes: Mutex<VecDeque<Change>>,
}

impl Filters {
    pub(crate) fn new(surroundings: Arc<Surroundings>) -> Self {
        Self { surroundings, live: ArcSwap::default(), changes: Mutex::default() }
    }

    pub fn all(&self) -> Arc<Vec<Arc<Filter>>> {
        self.live.load_full()
    }

    pub(crate) fn chain(&self, route: &RouteRequest) -> Chain {
        let covers = |filter: &&Arc<Filter>| match &filter.scope {
            Scope::Default => true,
            Scope::Pool(pool) => *pool == route.pool,
            Scope::Model(name) => route.request.model.known_as.contains(name),
        };
        Chain(self.live.load().iter().filter(covers).cloned().collect())
    }

    /// Says whether anything had finished.
    pub(crate) fn deliver_outcomes(&self) -> bool {
        self.live.load().iter().filter(|filter| filter.deliver_outcomes()).count() > 0
    }

    fn start(&self, scope: &Scope, deployment: Arc<Deployment>) -> Result<Arc<Filter>, FilterError> {
        if deployment.program.kind() != Kind::Filter {
            return Err(FilterError::NotAFilter);
        }
        Filter::start(scope.clone(), deployment, self.surroundings.clone()).map(Arc::new).map_err(FilterError::Start)
    }

    /// Puts `next` in the place of the filter of that name, or else at `position`, or else last in its scope.
    /// Returns how it was.
    fn replace(
        &self,
        scope: &Scope,
        name: &str,
        next: Option<Arc<Filter>>,
        position: usize,
    ) -> Result<Change, FilterError> {
        let mut all = Vec::clone(&self.live.load());
        let found = all.iter().position(|filter| filter.scope == *scope && &*filter.deployment.name == name);
        let before = found.map(|at| (at, all.remove(at).deployment.clone()));
        match next {
            Some(_) if all.len() >= MAX_FILTERS => return Err(FilterError::TooMany),
            Some(next) => {
                tracing::info!(filter = name, sha256 = next.deployment.program.sha256(), %scope, "the filter is live");
                all.insert(found.unwrap_or(position).min(all.len()), next);
            }
            None if before.is_none() => return Err(FilterError::NoSuchFilter(scope.clone())),
            None => tracing::info!(filter = name, %scope, "the filter is removed"),
        }
        all.sort_by(|a, b| a.scope.cmp(&b.scope));
        self.live.store(Arc::new(all));
        Ok(Change { scope: scope.clone(), name: name.into(), before })
    }

    fn change(&self, scope: &Scope, name: &str, next: Option<Arc<Filter>>) -> Result<(), FilterError> {
        let mut changes = self.changes.lock();
        changes.push_back(self.replace(scope, name, next, usize::MAX)?);
        if changes.len() > MAX_CHANGES {
            changes.pop_front();
        }
        Ok(())
    }

    /// Replaces the scope's filter of the same name, or else runs after the others. Blocks while it starts.
    pub fn set(&self, scope: &Scope, deployment: Arc<Deployment>) -> Result<(), FilterError> {
        self.change(scope, &deployment.name.clone(), Some(self.start(scope, deployment)?))
    }

    pub fn remove(&self, scope: &Scope, name: &str) -> Result<(), FilterError> {
        self.change(scope, name, None)
    }

    /// Undoes the scope's last change, or the last to the filter of that name. Blocks while the earlier one starts.
    pub fn roll_back(&self, scope: &Scope, name: Option<&str>) -> Result<(), FilterError> {
        let mut changes = self.changes.lock();
        let is_meant = |change: &Change| change.scope == *scope && name.is_none_or(|name| name == &*change.name);
        let last = changes.iter().rposition(is_meant).ok_or(FilterError::NoHistory)?;
        let Change { name, before, .. } = &changes[last];
        let earlier = before.as_ref().map(|(_, deployment)| self.start(scope, deployment.clone())).transpose()?;
        self.replace(scope, name, earlier, before.as_ref().map_or(0, |(position, _)| *position))?;
        changes.remove(last);
        Ok(())
    }

    /// Puts these filters first in their scopes, in this order. From now on, no rollback takes one of them away.
    pub fn settle(&self, wanted: &[(Scope, Arc<str>)]) {
        let place = |scope: &Scope, name: &Arc<str>| wanted.iter().position(|it| it.0 == *scope && it.1 == *name);
        let mut changes = self.changes.lock();
        changes.retain(|change| change.before.is_some() || place(&change.scope, &change.name).is_none());
        let mut all = Vec::clone(&self.live.load());
        all.sort_by_cached_key(|it| (it.scope.clone(), place(&it.scope, &it.deployment.name).unwrap_or(usize::MAX)));
        self.live.store(Arc::new(all));
    }
}
