//! Puts the operator's policies and filters live, and reloads them when a file changes or a tag in a registry moves.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use pointsman_core::policy::Deployment;
use pointsman_core::types::Clock;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::loader::{Loader, limits, open_spec, place_of, replace_configured};
use super::pulled::Pulled;
use super::record::Place;
use super::store::Store;
use crate::config::plan::PolicySpec;
use crate::config::source::PolicySource;
use crate::metrics::Metrics;
use crate::sources::watch::FileWatch;
use crate::tasks::Tasks;

/// A policy that has been compiled.
pub struct Loaded {
    pub spec: PolicySpec,
    pub deployment: Arc<Deployment>,
    /// The policy's own file and those of its settings, watched since before they were read.
    files: FileWatch,
    pulled: Option<Box<Pulled>>,
}

impl Loader {
    pub async fn load(&self, spec: PolicySpec) -> anyhow::Result<Loaded> {
        // A pipe can be read only once.
        let files = FileWatch::new(spec.settings.files().filter(|path| path.is_file()).chain(spec.source.file()));
        if let PolicySource::Oci(reference) = &spec.source {
            let pulled = Pulled::pull(self, &spec, reference).await.with_context(|| spec.describe())?;
            return Ok(Loaded { spec, deployment: pulled.deployment.clone(), files, pulled: Some(pulled.into()) });
        }
        let runtime = self.runtime.clone();
        spawn_blocking(move || Ok(Loaded { deployment: open_spec(&runtime, &spec)?, spec, files, pulled: None }))
            .await?
    }
}

impl Loaded {
    /// Returns when one of its files has changed, and follows its tag meanwhile.
    async fn changed(&mut self, store: &Arc<Store>, metrics: &Metrics) {
        let Some(pulled) = &mut self.pulled else { return self.files.changed().await };
        tokio::select! {
            () = self.files.changed() => {}
            () = pulled.follow(store, metrics) => {}
        }
        self.deployment = pulled.deployment.clone();
    }

    async fn reload(&mut self, loader: &Loader, store: &Arc<Store>) -> anyhow::Result<()> {
        let new = loader.load(self.spec.clone()).await?;
        // A ConfigMap is replaced whole when any one of its files changes.
        if !new.deployment.is_same_as(&self.deployment) {
            replace_configured(store, &new.spec, new.deployment.clone()).await.with_context(|| new.spec.describe())?;
            *self = new;
        }
        Ok(())
    }
}

pub struct PolicyFiles {
    store: Arc<Store>,
    loader: Loader,
    pub(super) metrics: Arc<Metrics>,
    tasks: Tasks,
    watchers: BTreeMap<Place, AbortOnDropHandle<()>>,
}

impl PolicyFiles {
    pub fn new(store: Arc<Store>, loader: Loader, metrics: Arc<Metrics>, tasks: Tasks) -> Self {
        Self { store, loader, metrics, tasks, watchers: BTreeMap::new() }
    }

    /// Compiles a policy and lets it see its settings, without putting it live.
    pub async fn try_out(&self, spec: PolicySpec) -> anyhow::Result<Loaded> {
        let loaded = self.loader.load(spec).await?;
        let deployment = loaded.deployment.clone();
        let started = spawn_blocking(move || deployment.start(&Clock::real(), 0).map(drop)).await?;
        started.map_err(anyhow::Error::from_boxed).with_context(|| loaded.spec.describe())?;
        Ok(loaded)
    }

    /// Puts these live and takes away what `specs` no longer has, all or not at all.
    pub async fn deploy(&mut self, policies: Vec<Loaded>, specs: &[PolicySpec]) -> anyhow::Result<()> {
        let places: Vec<_> = specs.iter().map(place_of).collect();
        let changed: Vec<_> =
            policies.iter().map(|loaded| (place_of(&loaded.spec), loaded.deployment.clone())).collect();
        let store = self.store.clone();
        let order = places.clone();
        let change = move |rules: &mut Vec<(Place, Arc<Deployment>)>| {
            let mut known: BTreeMap<_, _> = rules.drain(..).chain(changed).collect();
            rules.extend(order.iter().filter_map(|place| known.remove_entry(place)));
        };
        spawn_blocking(move || store.configure(change)).await??;

        self.watchers.retain(|place, _| places.contains(place));
        for loaded in policies {
            self.watch(loaded);
        }
        Ok(())
    }

    pub async fn enforce_limits(&self) -> anyhow::Result<()> {
        let store = self.store.clone();
        spawn_blocking(move || store.enforce_limits(limits)).await?
    }

    /// Follows the files and the tag of a policy that is live already.
    pub fn watch(&mut self, mut loaded: Loaded) {
        let store = self.store.clone();
        let loader = self.loader.clone();
        let metrics = self.metrics.clone();
        let place = place_of(&loaded.spec);
        let follow = async move {
            // The operator sees a refusal for as long as its notice is held.
            let mut _notice;
            loop {
                loaded.changed(&store, &metrics).await;
                _notice = match loaded.reload(&loader, &store).await {
                    Ok(()) => None,
                    Err(cause) => {
                        tracing::warn!(
                            cause = format!("{cause:#}"),
                            "a changed policy file is refused; nothing changes"
                        );
                        Some(metrics.warnings.refused("a rule's file", &cause))
                    }
                };
            }
        };
        self.watchers.insert(place, self.tasks.spawn_job("policy source", follow));
    }
}
