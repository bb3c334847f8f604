//! The one place that says which policy and filters each scope should have.
//!
//! Flags, the config file, watched files, registries and pushes all write here, and nothing else tells the router.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use pointsman_core::filters::{FilterError, Filters};
use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::router::SwapError;
use pointsman_core::supervisor::PolicyStatus;

use crate::config::plan::PolicySpec;
use crate::driver::Driver;

pub enum Change {
    Set(Arc<Deployment>),
    RollBack,
    Remove,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Swap(#[from] SwapError),
    #[error(transparent)]
    Filter(#[from] FilterError),
    #[error("the policy's thread could not be started: {0}")]
    Thread(#[from] std::io::Error),
}

/// What the operator last asked for. The router may run another for now, if this one keeps faulting.
#[derive(Clone)]
struct Revision {
    number: u64,
    deployment: Arc<Deployment>,
}

pub struct PolicyStore {
    driver: Driver,
    /// A scope's own lock is held through a change, which may wait for a slow policy.
    desired: Mutex<BTreeMap<Scope, Arc<Mutex<Option<Revision>>>>>,
    revisions: AtomicU64,
}

impl PolicyStore {
    /// The router's default policy is the first revision.
    pub fn new(driver: Driver) -> Arc<Self> {
        let first = Revision { number: 1, deployment: driver.router().status(&Scope::Default).1 };
        let desired = Mutex::new([(Scope::Default, Arc::new(Mutex::new(Some(first))))].into());
        Arc::new(Self { driver, desired, revisions: AtomicU64::new(2) })
    }

    /// Returns once the change routes, with the policy that now does. On an error nothing has changed.
    /// It runs to its end even if the caller stops waiting.
    pub async fn apply(self: &Arc<Self>, scope: Scope, change: Change) -> Result<PolicyStatus, StoreError> {
        let store = self.clone();
        let apply = move || {
            let desired = store.desired.lock().entry(scope.clone()).or_default().clone();
            let result = store.reconcile(&scope, &mut desired.lock(), change);
            drop(desired);
            store.desired.lock().retain(|_, desired| Arc::strong_count(desired) > 1 || desired.lock().is_some());
            result
        };
        tokio::task::spawn_blocking(apply).await.map_err(std::io::Error::other)?
    }

    fn reconcile(
        &self,
        scope: &Scope,
        desired: &mut Option<Revision>,
        change: Change,
    ) -> Result<PolicyStatus, StoreError> {
        let router = self.driver.router();
        match change {
            Change::Set(deployment) => {
                if let Some(scheduler) = router.install(scope.clone(), deployment)? {
                    self.driver.run(scheduler).inspect_err(|_| _ = router.withdraw(scope))?;
                }
            }
            Change::RollBack => router.roll_back(scope)?,
            Change::Remove => router.withdraw(scope)?,
        }
        let (status, deployment) = router.status(scope);
        let number = self.revisions.fetch_add(1, Ordering::Relaxed);
        let before =
            std::mem::replace(desired, (status.scope == scope.to_string()).then_some(Revision { number, deployment }));
        let [replaces, replaced] =
            [before.as_ref().map(|it| it.number.to_string()), before.map(|it| it.deployment.name.to_string())];
        tracing::debug!(%scope, revision = number, replaces, replaced, "the desired policy has changed");
        Ok(status)
    }

    /// The same for the filter of that name. A rollback without a name is of the scope's last change.
    pub async fn apply_to_filter(&self, scope: Scope, name: Option<String>, change: Change) -> Result<(), StoreError> {
        let router = self.driver.router().clone();
        let apply = move |filters: &Filters| match change {
            Change::Set(deployment) => filters.set(&scope, deployment),
            Change::RollBack => filters.roll_back(&scope, name.as_deref()),
            Change::Remove => filters.remove(&scope, &name.unwrap_or_default()),
        };
        Ok(tokio::task::spawn_blocking(move || router.change_filters(apply)).await.map_err(std::io::Error::other)??)
    }

    /// For whatever has the place of `spec`.
    pub async fn apply_to(self: &Arc<Self>, spec: &PolicySpec, change: Change) -> Result<(), StoreError> {
        match spec.place() {
            (scope, None) => self.apply(scope, change).await.map(drop),
            (scope, name) => self.apply_to_filter(scope, name, change).await,
        }
    }

    /// The filters among `specs` run first in their scopes, in that order.
    pub fn settle_filters(&self, specs: &[PolicySpec]) {
        let filters = specs.iter().filter(|spec| spec.kind == Kind::Filter);
        let wanted: Vec<_> = filters.map(|spec| (spec.scope.clone(), spec.name.as_str().into())).collect();
        self.driver.router().change_filters(|filters| filters.settle(&wanted));
    }

    /// Names need not be unique, so the scope's own policy comes first.
    pub fn live(&self, kind: Kind, name: &str, scope: &Scope) -> Option<Arc<Deployment>> {
        let router = self.driver.router();
        let mut live: Vec<_> = match kind {
            Kind::Policy => router.statuses().into_iter().map(|(status, live)| (status.scope, live)).collect(),
            Kind::Filter => router.filters().iter().map(|it| (it.scope.to_string(), it.deployment.clone())).collect(),
        };
        live.sort_by_key(|(its_scope, _)| *its_scope != scope.to_string());
        live.into_iter().map(|(_, live)| live).find(|live| &*live.name == name)
    }
}
