//! The one place that says which policy each scope should have.
//!
//! Flags, the config file, watched files, registries and pushes all write here, and nothing else tells the router.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use pointsman_core::policy::{Deployment, Scope};
use pointsman_core::router::SwapError;
use pointsman_core::supervisor::PolicyStatus;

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

    /// Names need not be unique, so the scope's own policy comes first.
    pub fn live_policy(&self, name: &str, scope: &Scope) -> Option<Arc<Deployment>> {
        let router = self.driver.router();
        [router.status(scope)]
            .into_iter()
            .chain(router.statuses())
            .map(|(_, live)| live)
            .find(|live| &*live.name == name)
    }
}
