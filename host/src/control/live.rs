//! Makes the router run a lineup: first starts all that is new, and only then changes anything.

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_core::filters::{Filter, FilterError, MAX_FILTERS};
use pointsman_core::policy::{Deployment, Scope};
use pointsman_core::router::{MAX_SCOPES, Started, SwapError};
use pointsman_core::supervisor::Cause;

use super::lineup::{Lineup, Place};
use crate::driver::Driver;

#[derive(Debug, thiserror::Error)]
pub enum StartFailure {
    #[error(transparent)]
    Policy(#[from] SwapError),
    #[error(transparent)]
    Filter(#[from] FilterError),
}

pub struct Switch {
    policies: Vec<(Scope, Started, Cause)>,
    withdrawn: Vec<Scope>,
    filters: Vec<Arc<Filter>>,
    earlier: Vec<(Scope, Vec<Arc<Deployment>>)>,
    pub changes_anything: bool,
}

impl Switch {
    /// The filters in `first` run before their scope's others, in that order. Blocks while components compile and start.
    pub fn prepare(driver: &Driver, before: &Lineup, after: &Lineup, first: &[Place]) -> Result<Self, StartFailure> {
        let (router, was): (_, BTreeMap<_, _>) = (driver.router(), before.live().collect());
        let is_new = |place: &Place, deployment| !was.get(place).is_some_and(|was| Arc::ptr_eq(was, deployment));
        let (mut filters, policies): (Vec<_>, Vec<_>) = after.live().partition(|(place, _)| place.filter.is_some());
        if policies.len() > MAX_SCOPES + 1 {
            return Err(SwapError::TooManyScopes.into());
        } else if filters.len() > MAX_FILTERS {
            return Err(FilterError::TooMany.into());
        }
        let gone: Vec<_> = was.keys().filter(|place| after.live().all(|(it, _)| it != **place)).collect();
        let mut switch = Self {
            policies: Vec::new(),
            withdrawn: gone.iter().filter(|it| it.filter.is_none()).map(|it| it.scope.clone()).collect(),
            filters: Vec::new(),
            earlier: Vec::new(),
            changes_anything: !gone.is_empty() || after.live().any(|(place, deployment)| is_new(place, deployment)),
        };
        for (place, deployment) in policies {
            let earlier = after.history(place).split_last().map_or(&[][..], |(_, earlier)| earlier);
            let mut earlier: Vec<_> = earlier.iter().filter_map(|entry| entry.deployment.clone()).collect();
            earlier.pop_if(|last| last.is_same_as(deployment));
            if is_new(place, deployment) {
                let mut known = before.history(place).iter().filter_map(|entry| entry.deployment.as_ref());
                let cause = if known.any(|it| Arc::ptr_eq(it, deployment)) { Cause::Rollback } else { Cause::Push };
                switch.policies.push((place.scope.clone(), router.start(deployment.clone())?, cause));
            } else if router.status(&place.scope).0.displaced.is_some() {
                continue;
            }
            switch.earlier.push((place.scope.clone(), earlier));
        }
        filters.sort_by_key(|(place, _)| first.iter().position(|it| it == *place).unwrap_or(usize::MAX));
        let running = router.filters();
        for (place, deployment) in filters {
            let same =
                running.iter().find(|it| it.scope == place.scope && Arc::ptr_eq(&it.deployment, deployment)).cloned();
            switch.filters.push(same.map_or_else(|| router.start_filter(&place.scope, deployment.clone()), Ok)?);
        }
        Ok(switch)
    }

    /// Those that get another policy.
    pub fn scopes(&self) -> Vec<Scope> {
        self.policies.iter().map(|(scope, ..)| scope.clone()).collect()
    }

    /// Each of those scopes' swaps must then be finished.
    pub fn make(self, driver: &Driver) -> std::io::Result<()> {
        let router = driver.router();
        router.change_filters(|filters| filters.replace_all(self.filters));
        for (scope, started, cause) in self.policies {
            if let Some(scheduler) = router.put_live(scope.clone(), started, cause) {
                driver.run(scheduler).inspect_err(|_| _ = router.withdraw(&scope))?;
            }
        }
        self.earlier.iter().for_each(|(scope, earlier)| router.set_earlier(scope, earlier));
        self.withdrawn.iter().for_each(|scope| _ = router.withdraw(scope));
        Ok(())
    }
}
