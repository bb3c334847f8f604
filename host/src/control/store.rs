//! The one place that says which policy and filters each scope should have.
//!
//! Flags, the config file, watched files, registries, pushes and other replicas all write here, and nothing else tells
//! the router. A push is started, then stored, then shared, and only then put live, so a failure changes nothing.

mod sharing;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use parking_lot::Mutex;
use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::supervisor::State as Health;
use pointsman_wasm::{Runtime, StagedFile};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::lineup::{Change, ChangeError, Lineup, Place, fingerprint, stamp_after};
use super::live::{StartFailure, Switch};
use super::record::{Components, Configured, Record, Revision};
use super::state_dir::{Kept, StateDir};
use crate::config::plan::PolicySpec;
use crate::driver::Driver;
use crate::sources::policy_server::PolicyServer;
pub use sharing::Replica;

/// For one push, while other replicas keep getting theirs in first.
const MAX_TRIES: usize = 16;
/// A swap waits for the call in progress. A policy that is stuck in one holds up other changes only so long.
const SWAP_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Change(#[from] ChangeError),
    #[error(transparent)]
    Start(#[from] StartFailure),
    #[error("the policy's thread could not be started: {0}")]
    Thread(#[from] std::io::Error),
    #[error("the change could not be stored, so nothing has changed: {0:#}")]
    Disk(anyhow::Error),
    #[error("the change could not be shared with the other replicas, so it is not made here: {0:#}")]
    Sharing(anyhow::Error),
}

#[derive(Default)]
struct State {
    lineup: Lineup,
    configured: Configured,
    /// The configured filters, in their order.
    first: Vec<Place>,
    /// The places whose configuration has changed since the replicas last agreed.
    unshared: Vec<Place>,
    was_shared: bool,
    /// On the state folder, once this gateway writes there.
    lock: Option<File>,
}

pub struct PolicyStore {
    driver: Driver,
    pub(super) runtime: Arc<Runtime>,
    disk: Option<StateDir>,
    pub(super) server: Option<PolicyServer>,
    /// Held through a change.
    state: tokio::sync::Mutex<State>,
    standing: Mutex<sharing::Standing>,
    /// Counts the changes to what is live.
    generation: AtomicU64,
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    spawn_blocking(work).await.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
}

impl PolicyStore {
    /// The router's default policy counts as configured. Nothing is read or written yet.
    pub fn new(
        driver: Driver,
        runtime: Arc<Runtime>,
        folder: Option<&Path>,
        server: Option<PolicyServer>,
    ) -> Arc<Self> {
        let (mut state, place) = (State::default(), Place { scope: Scope::Default, filter: None });
        state.configured.insert(place.clone(), driver.router().status(&Scope::Default).1);
        state.lineup.configure(&place, state.configured.get(&place));
        let (disk, (standing, generation)) = (folder.map(StateDir::new), Default::default());
        Arc::new(Self { driver, runtime, disk, server, state: state.into(), standing, generation })
    }

    pub fn revision(&self) -> u64 {
        self.standing.lock().revision.number
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    /// What an operator should know of a change that they have just made.
    pub fn notice(&self) -> Option<String> {
        let is_alone = self.server.is_none();
        let only_here = "this changes only this replica; give them all --share-policy to change them together";
        let notices = [
            (is_alone && self.driver.router().cluster().is_shared()).then_some(only_here),
            (is_alone && self.disk.is_none())
                .then_some("a restart will undo this; give the gateway --state-dir to keep it"),
        ];
        Some(notices.into_iter().flatten().collect::<Vec<_>>().join(". Also, ")).filter(|it| !it.is_empty())
    }

    /// Puts the kept pushes live, once all that is configured is. Only a gateway that `serves` takes the folder for itself.
    pub async fn restore(&self, serves: bool) -> anyhow::Result<()> {
        let state = &mut *self.state.lock().await;
        state.unshared.clear();
        let Some(disk) = &self.disk else { return Ok(()) };
        let lock = serves.then(|| disk.lock()).transpose()?;
        if let Some((Kept { record, configured, was_shared }, components)) = disk.read()? {
            let now: Vec<_> = state.configured.iter().map(|(place, it)| (place.clone(), fingerprint(it))).collect();
            let changed = configured.iter().chain(&now).filter(|it| !configured.contains(it) || !now.contains(it));
            (state.unshared, state.was_shared) = (changed.map(|(place, _)| place.clone()).collect(), was_shared);
            let restore = async {
                let lineup = self.resolve(state, &record, components).await?;
                let switch = self.prepare(state, &lineup).await?;
                anyhow::Ok(self.put_live(state, lineup, switch, record.revision).await?)
            };
            restore
                .await
                .with_context(|| format!("what was pushed to {} cannot be started", disk.state_path().display()))?;
        }
        state.lock = lock;
        self.keep(state).await
    }

    /// What the flags, the config file, a watched file or a tag name for these places has changed. On an error nothing has.
    pub async fn configure(
        &self,
        changes: Vec<(Place, Option<Arc<Deployment>>)>,
        specs: Option<&[PolicySpec]>,
    ) -> Result<(), StoreError> {
        let state = &mut *self.state.lock().await;
        let mut lineup = self.with_takeovers(state.lineup.clone(), changes.iter().map(|(place, _)| place));
        changes.iter().for_each(|(place, configured)| lineup.configure(place, configured.as_ref()));
        let first = specs.map_or_else(|| state.first.clone(), |specs| specs.iter().map(Place::of).collect());
        let before = std::mem::replace(&mut state.first, first);
        let switch = self.prepare(state, &lineup).await.inspect_err(|_| state.first = before)?;
        for (place, configured) in changes {
            state.unshared.retain(|it| *it != place);
            state.unshared.push(place.clone());
            match configured {
                Some(configured) => state.configured.insert(place, configured),
                None => state.configured.remove(&place),
            };
        }
        let revision = self.standing.lock().revision;
        self.put_live(state, lineup, switch, revision).await?;
        self.keep_or_warn(state).await;
        Ok(())
    }

    /// Returns the revision once it routes. It runs to its end even if the caller stops waiting.
    pub async fn apply(self: &Arc<Self>, change: Change) -> Result<u64, StoreError> {
        let store = self.clone();
        let apply = async move {
            let mut state = store.state.lock().await;
            for _ in 0..MAX_TRIES {
                if let Some(revision) = store.try_apply(&mut state, &change).await? {
                    drop(state);
                    if let Some(scope) = change.swapped_scope() {
                        store.finish_swap(scope.clone()).await;
                    }
                    return Ok(revision);
                }
            }
            Err(StoreError::Sharing(anyhow::anyhow!("other replicas keep changing the policy")))
        };
        tokio::spawn(apply).await.map_err(std::io::Error::other)?
    }

    /// None if another replica has made a change meanwhile.
    async fn try_apply(&self, state: &mut State, change: &Change) -> Result<Option<u64>, StoreError> {
        let (base, last, on_server) = self.latest(state).await.map_err(StoreError::Sharing)?;
        let policy = change.swapped_scope().map(|scope| Place { scope: scope.clone(), filter: None });
        let mut lineup = self.with_takeovers(base, policy.iter());
        lineup.change(change, |place| state.configured.get(place).map(|it| fingerprint(it)))?;
        let switch = self.prepare(state, &lineup).await?;
        let revision = Revision { number: last.number.saturating_add(1), stamp: stamp_after(last.stamp) };
        let (record, components) = Record::of(&lineup, revision);
        let staged = self.stage(state, record.clone(), components.clone()).await.map_err(StoreError::Disk)?;
        if !self.share(on_server, &record, &components).await.map_err(StoreError::Sharing)? {
            return Ok(None);
        }
        match self.put_in_place(staged, components).await {
            Err(cause) if self.server.is_none() => return Err(StoreError::Disk(cause)),
            // The other replicas have it by now, so this one must too.
            Err(cause) => tracing::error!(cause = format!("{cause:#}"), "the change is shared, but not stored here"),
            Ok(()) => {}
        }
        state.unshared.clear();
        self.put_live(state, lineup, switch, revision).await?;
        Ok(Some(revision.number))
    }

    /// A change starts from the policy that really routes.
    fn with_takeovers<'a>(&self, mut lineup: Lineup, places: impl Iterator<Item = &'a Place>) -> Lineup {
        for Place { scope, .. } in places.filter(|place| place.filter.is_none()) {
            let (status, live) = self.driver.router().status(scope);
            if status.state == Health::FellBack && status.scope == scope.to_string() {
                let stands_aside =
                    *scope != Scope::Default && Arc::ptr_eq(&live, &self.driver.router().status(&Scope::Default).1);
                lineup.follow_takeover(scope, Some(&*live).filter(|_| !stands_aside));
            }
        }
        lineup
    }

    /// With this replica's changes of configuration laid over it.
    async fn resolve(&self, state: &State, record: &Record, components: Components) -> anyhow::Result<Lineup> {
        let (record, configured, known, runtime) =
            (record.clone(), state.configured.clone(), state.lineup.clone(), self.runtime.clone());
        let mut lineup = blocking(move || record.resolve(&components, &configured, &known, &runtime)).await?;
        state.unshared.iter().for_each(|place| lineup.configure(place, state.configured.get(place)));
        Ok(lineup)
    }

    async fn prepare(&self, state: &State, lineup: &Lineup) -> Result<Switch, StartFailure> {
        let (driver, before, after, first) =
            (self.driver.clone(), state.lineup.clone(), lineup.clone(), state.first.clone());
        blocking(move || Switch::prepare(&driver, &before, &after, &first)).await
    }

    async fn put_live(
        &self,
        state: &mut State,
        lineup: Lineup,
        switch: Switch,
        revision: Revision,
    ) -> std::io::Result<()> {
        self.generation.fetch_add(switch.changes_anything.into(), Ordering::AcqRel);
        let driver = self.driver.clone();
        state.lineup = lineup;
        let scopes = switch.scopes();
        let made = blocking(move || switch.make(&driver)).await;
        _ = timeout(SWAP_PATIENCE, join_all(scopes.into_iter().map(|scope| self.finish_swap(scope)))).await;
        let mut standing = self.standing.lock();
        standing.refusal.take_if(|(refused, _)| refused.stamp <= revision.stamp);
        standing.revision = revision;
        self.driver.router().decisions().revision.store(revision.number, Ordering::Relaxed);
        made
    }

    /// It goes on if the future is dropped.
    async fn finish_swap(&self, scope: Scope) {
        let driver = self.driver.clone();
        blocking(move || driver.router().finish_swap(&scope)).await;
    }

    /// None while there is no folder to write to.
    async fn stage(&self, state: &State, record: Record, components: Components) -> anyhow::Result<Option<StagedFile>> {
        let Some(disk) = self.disk.clone().filter(|_| state.lock.is_some()) else { return Ok(None) };
        let configured = state.configured.iter().map(|(place, it)| (place.clone(), fingerprint(it))).collect();
        let kept = Kept { record, configured, was_shared: state.was_shared };
        blocking(move || disk.stage(&kept, &components).map(Some)).await
    }

    async fn put_in_place(&self, staged: Option<StagedFile>, components: Components) -> anyhow::Result<()> {
        let Some((staged, disk)) = staged.zip(self.disk.clone()) else { return Ok(()) };
        blocking(move || {
            staged.put_in_place().with_context(|| format!("cannot write {}", disk.state_path().display()))?;
            disk.tidy(&components);
            Ok(())
        })
        .await
    }

    async fn keep(&self, state: &State) -> anyhow::Result<()> {
        let (record, components) = Record::of(&state.lineup, self.standing.lock().revision);
        self.put_in_place(self.stage(state, record, components.clone()).await?, components).await
    }

    /// For a change that was not this replica's operator's, and so cannot be refused.
    async fn keep_or_warn(&self, state: &State) {
        if let Err(cause) = self.keep(state).await {
            tracing::error!(cause = format!("{cause:#}"), "the change is live, but is not stored");
        }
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

    pub fn driver(&self) -> &Driver {
        &self.driver
    }
}
