//! Puts the operator's policies and filters live, and reloads them when a file changes or a tag in a registry moves.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use pointsman_core::policy::Deployment;
use pointsman_core::types::Clock;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::loader::{Loader, limits, open, place_of, replace_configured};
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
    follow: Follow,
}

enum Follow {
    Nothing,
    /// Watched since before it was read.
    File(FileWatch),
    Registry(Box<Pulled>),
}

impl Loader {
    pub async fn load(&self, spec: PolicySpec) -> anyhow::Result<Loaded> {
        let follow = match &spec.source {
            PolicySource::Builtin(_) => Follow::Nothing,
            PolicySource::File(path) => Follow::File(FileWatch::new([path])),
            PolicySource::Oci(reference) => {
                let pulled = Pulled::pull(self, &spec, reference).await.with_context(|| spec.describe())?;
                return Ok(Loaded {
                    deployment: pulled.deployment.clone(),
                    follow: Follow::Registry(pulled.into()),
                    spec,
                });
            }
        };
        let (runtime, source, settings) = (self.runtime.clone(), spec.source.clone(), spec.settings.clone());
        let deployment = spawn_blocking(move || open(&runtime, &source, settings)).await?;
        Ok(Loaded { deployment: deployment.with_context(|| spec.describe())?.renamed(&spec.name), spec, follow })
    }
}

pub struct PolicyFiles {
    store: Arc<Store>,
    loader: Loader,
    metrics: Arc<Metrics>,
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
        let (store, order) = (self.store.clone(), places.clone());
        let change = move |rules: &mut Vec<(Place, Arc<Deployment>)>| {
            let mut known: BTreeMap<_, _> = rules.drain(..).chain(changed).collect();
            rules.extend(order.iter().filter_map(|place| known.remove_entry(place)));
        };
        spawn_blocking(move || store.configure(change)).await??;
        self.watchers.retain(|place, _| places.contains(place));
        policies.into_iter().for_each(|loaded| self.watch(loaded));
        Ok(())
    }

    pub async fn enforce_limits(&self) -> anyhow::Result<()> {
        let store = self.store.clone();
        spawn_blocking(move || store.enforce_limits(limits)).await?
    }

    /// For a policy that is live already.
    pub fn watch(&mut self, Loaded { spec, deployment, follow }: Loaded) {
        let (store, loader, metrics) = (self.store.clone(), self.loader.clone(), self.metrics.clone());
        let (place, sha256) = (place_of(&spec), deployment.program.sha256().to_owned());
        let follow = async move {
            match follow {
                Follow::Nothing => {}
                Follow::File(watch) => follow_file(&loader, &store, &spec, watch, sha256).await,
                Follow::Registry(pulled) => pulled.follow(&store, &metrics).await,
            }
        };
        self.watchers.insert(place, self.tasks.spawn_job("policy source", follow));
    }
}

async fn follow_file(loader: &Loader, store: &Arc<Store>, spec: &PolicySpec, mut watch: FileWatch, mut sha256: String) {
    loop {
        watch.changed().await;
        let reload = async {
            let deployment = loader.load(spec.clone()).await?.deployment;
            // A ConfigMap is replaced whole when any one of its files changes.
            if deployment.program.sha256() != sha256 {
                replace_configured(store, spec, deployment.clone()).await.with_context(|| spec.describe())?;
                deployment.program.sha256().clone_into(&mut sha256);
            }
            anyhow::Ok(())
        };
        if let Err(cause) = reload.await {
            tracing::warn!(cause = format!("{cause:#}"), "a changed policy file is refused; nothing changes");
        }
    }
}
